"""The log, on standard error: plain lines, or one JSON object a line."""

import json
import logging
from datetime import UTC, datetime


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if (fields := getattr(record, "fields", None)) is None:
            return super().format(record)
        return " ".join(
            [
                _time(record),
                record.getMessage(),
                *map("{}={}".format, fields, fields.values(), strict=True),
            ]
        )


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": _time(record), "level": record.levelname.lower()}
        return json.dumps(
            entry | {"message": super().format(record)} | getattr(record, "fields", {})
        )


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


_HANDLER = logging.StreamHandler()


def start_logging(*, as_json: bool = False) -> None:
    """It may be called again, to change the format."""
    _HANDLER.setFormatter(_Json() if as_json else _Text())
    logging.basicConfig(handlers=[_HANDLER], level=logging.WARNING)
    for package in ("gateway", "backends"):
        logging.getLogger(package).setLevel(logging.INFO)
