"""The playground and /docs: static files, which may load nothing from anywhere else."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.staticfiles import StaticFiles

_PLAYGROUND = Path(__file__).with_name("playground")
_SWAGGER_UI = Path(str(files("fastapi_offline"))) / "static"

# Each path is named, so the guard can open these and no path that a client makes up.
FILES = {
    "/": _PLAYGROUND / "index.html",
    "/docs": _PLAYGROUND / "docs.html",
    "/docs/swagger-ui.css": _SWAGGER_UI / "swagger-ui.css",
    "/docs/swagger-ui-bundle.js": _SWAGGER_UI / "swagger-ui-bundle.js",
    **{
        f"/playground/{file.name}": file
        for file in _PLAYGROUND.iterdir()
        if file.suffix in (".css", ".js", ".svg")
    },
}

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    # A browser asks each time, so it never mixes the modules of two releases.
    "Cache-Control": "no-cache",
}


async def _send_file(request: Request) -> Response:
    file = FILES[request.scope["path"]]
    response = await StaticFiles(directory=file.parent).get_response(file.name, request.scope)
    response.headers.update(_HEADERS)
    return response


router = APIRouter(include_in_schema=False)
for _path in FILES:
    router.add_api_route(_path, _send_file, methods=["GET", "HEAD"])
