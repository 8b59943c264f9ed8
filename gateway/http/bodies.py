"""A request's body as JSON: bounded, decompressed, and with any uploaded files inlined."""

import asyncio
import base64
import gzip
import zlib
from collections.abc import AsyncGenerator, Callable
from compression import zstd
from functools import partial
from io import BytesIO
from typing import Any

from fastapi import Request
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from gateway.http.admission import Admission
from gateway.http.records import record_of
from gateway.http.value_limits import MAX_VALUES, check_values
from schemas.errors import InvalidRequestError, TooLargeError, first_line
from schemas.images import MAX_IMAGES
from schemas.wire import parse_json

MAX_BODY_BYTES = 16 * 2**20
MAX_BYTES_WITH_IMAGES = 64 * 2**20


async def read_json(request: Request) -> Any:
    admission: Admission = request.app.state.admission
    limit, hold = admission.max_body_bytes, partial(admission.hold_body, record_of(request.scope))
    body = await _receive(request, limit, hold)
    if (encoding := request.headers.get("content-encoding", "").lower()) not in ("", "identity"):
        body = await asyncio.to_thread(_decompress, body, encoding, limit)
        hold(len(body))
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return await _parse(body, "The body")

    async def stream() -> AsyncGenerator[bytes]:
        yield body

    # Room for a few too many images, so that their own limit is the one that speaks.
    parts = {"max_files": 4 * MAX_IMAGES, "max_fields": 4 * MAX_IMAGES, "max_part_size": limit}
    parser = MultiPartParser(request.headers, stream(), **parts)
    parser.spool_max_size = limit  # Nothing goes to disk.
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise InvalidRequestError(f"The multipart body can't be read: {error.message}") from error
    try:
        return await _with_assets(form)
    finally:
        await form.close()


async def _parse(data: bytes, subject: str) -> Any:
    if len(data) > MAX_VALUES:  # No value is shorter than a byte.
        await asyncio.to_thread(check_values, data)
    # The last of two equal keys would win, and could drop a constraint unseen.
    return parse_json(data, subject, unique_keys=True)


async def _receive(request: Request, limit: int, hold: Callable[[int], None]) -> bytes:
    if (excess := int(request.headers.get("content-length", 0)) - limit) > 0:
        raise TooLargeError(f"The body is larger than {limit} bytes, by {excess}.")
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise TooLargeError(f"The body is larger than {limit} bytes.")
        hold(len(body))
    return bytes(body)


def _decompress(body: bytes, encoding: str, limit: int) -> bytes:
    try:
        if encoding == "zstd":
            plain = zstd.ZstdFile(BytesIO(body)).read(limit + 1)
        elif encoding == "gzip":
            plain = gzip.GzipFile(fileobj=BytesIO(body)).read(limit + 1)
        else:
            raise InvalidRequestError("Content-Encoding must be zstd or gzip.")
    except (EOFError, OSError, zlib.error, zstd.ZstdError) as error:
        raise InvalidRequestError(
            f"The body is not valid {encoding}: {first_line(error)}"
        ) from error
    if len(plain) > limit:
        raise TooLargeError(f"The body is larger than {limit} bytes once decompressed.")
    return plain


async def _with_assets(form: FormData) -> Any:
    """The part named `request`, in which each asset's `part` becomes that part's data."""
    parts: dict[str, bytes] = {}
    for key, part in form.multi_items():
        if key in parts:
            raise InvalidRequestError(f"Two parts are named `{key[:64]}`.")
        parts[key] = part.encode() if isinstance(part, str) else await part.read()
    if "request" not in parts:
        raise InvalidRequestError("A multipart body needs its JSON in a part named `request`.")
    body = await _parse(parts.pop("request"), "The part `request`")
    assets = body.get("assets") if isinstance(body, dict) else None
    for asset in assets.values() if isinstance(assets, dict) else ():
        if isinstance(asset, dict) and isinstance(name := asset.get("part"), str):
            if name not in parts:
                message = f"The part `{name[:64]}` is missing, or claimed by two assets."
                raise InvalidRequestError(message, param="assets")
            asset |= {"part": None, "data_base64": base64.b64encode(parts.pop(name)).decode()}
    if parts:
        raise InvalidRequestError(f"No asset claims the part `{min(parts)[:64]}`.", param="assets")
    return body
