"""JSON Lines in and out. Input is checked whole before any work, and never held in memory."""

import codecs
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from pydantic import ValidationError

from schemas.errors import InvalidRequestError, SetupError
from schemas.wire import explain, parse_json

STANDARD_STREAM = "-"


class Rows[Row]:
    """Can be read again and again. Yields each row with its place, as `file:line`."""

    def __init__(self, file: IO[bytes], name: str, read: Callable[[Any], Row]) -> None:
        self._file, self._name, self._read = file, name, read
        self.count = sum(1 for _ in self)

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                with blaming(place := f"{self._name}:{number}"):
                    row = self._read(_parse(line))
                yield place, row


def _parse(line: bytes) -> Any:
    try:
        return parse_json(line.rstrip(), "the line")
    except InvalidRequestError as error:
        # The parser sees one line at a time, so its own line number would mislead.
        reason = str(error).replace("line 1 column", "column").rstrip(".")
        raise InvalidRequestError(f"{reason}. Each line must be one whole JSON object.") from error


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        field, reason = explain(error.errors())
        subject = f"`{field}`" if field else "the row"
        raise SetupError(f"{place}: {subject}: {reason}") from error
    except InvalidRequestError as error:
        raise SetupError(f"{place}: {error}") from error


@contextmanager
def reading[Row](path: str, read: Callable[[Any], Row]) -> Iterator[Rows[Row]]:
    with ExitStack() as files:
        with _explaining(path):
            is_standard = path == STANDARD_STREAM
            file: IO[bytes] = (
                sys.stdin.buffer
                if is_standard
                else files.enter_context(Path(path).expanduser().open("rb"))
            )
            if is_standard or not file.seekable():
                source, file = file, files.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(source, file)
        yield Rows(file, "<stdin>" if is_standard else path, read)


def is_stream(path: str) -> bool:
    """Standard output, a device or a pipe: it can't be replaced, and nothing lies beside it."""
    target = Path(path).expanduser()
    with _explaining(path):
        return path == STANDARD_STREAM or (target.exists() and not target.is_file())


@contextmanager
def writing(path: str) -> Iterator[IO[bytes]]:
    """A file is touched only once the block has succeeded, but a wrong path fails at once."""
    if path == STANDARD_STREAM:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    target = Path(path).expanduser()
    with _explaining(path), ExitStack() as files:
        if is_stream(path):
            yield files.enter_context(target.open("wb"))
            return
        target = target.resolve()
        # It has no name, so a run that is killed leaves nothing behind.
        draft = files.enter_context(tempfile.TemporaryFile(dir=target.parent))
        yield draft
        draft.seek(0)
        named = target.with_name(f".{target.name}.{os.getpid()}")
        files.callback(named.unlink, missing_ok=True)
        with named.open("xb") as file:
            if target.exists():
                shutil.copymode(target, named)
            shutil.copyfileobj(draft, file)
        named.replace(target)


@contextmanager
def _explaining(path: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from error
