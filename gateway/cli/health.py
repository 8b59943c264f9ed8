"""The image's health check, run as `python -m gateway.cli.health`.

The check is a process of its own, which sees neither the server's flags nor its config file. So
the server records its URL in the file that LOGITGATE_URL_FILE names, and the check reads it there.
"""

import os
import sys
from http.client import HTTPException
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from schemas.errors import SetupError

_VARIABLE = "LOGITGATE_URL_FILE"


def record_url(url: str) -> None:
    """Writes the server's URL to the file that LOGITGATE_URL_FILE names, if it is set."""
    if path := os.environ.get(_VARIABLE):
        try:
            Path(path).write_text(url)
        except OSError as error:
            raise SetupError(f"{_VARIABLE}: can't write {path}: {error.strerror}") from error


def find_fault() -> str | None:
    """The reason why the recorded server is not healthy, or None if it is healthy."""
    if not (path := os.environ.get(_VARIABLE)):
        return f"{_VARIABLE} is not set"
    try:
        url = f"{Path(path).read_text()}/health"
    except OSError as error:
        return f"{_VARIABLE}: can't read {path}: {error.strerror}"
    # A container's HTTP_PROXY is for downloads, and can't reach the container's own loopback.
    opener = build_opener(ProxyHandler({}))
    try:
        opener.open(url).close()
    except (OSError, HTTPException, ValueError) as error:
        return f"{url}: {error}"
    return None


if __name__ == "__main__":
    sys.exit(find_fault())  # A message means status 1, and Docker keeps it in the health log.
