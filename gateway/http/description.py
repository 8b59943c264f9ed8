"""What /openapi.json says beyond the routes' own signatures."""

from typing import Any

from fastapi import FastAPI

from gateway.http.access import OPEN_PATHS
from gateway.http.examples import EXAMPLES

_BEARER = {"type": "http", "scheme": "bearer", "description": "Only if the server has a key."}


class DescribedApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        description = super().openapi()
        # Relative to the description itself, so it holds behind a proxy's path prefix.
        description["servers"] = [{"url": ".", "description": "This server"}]
        # The guard checks the key before any route is chosen, so no signature mentions it.
        description["components"]["securitySchemes"] = {"key": _BEARER}
        for path, operations in description["paths"].items():
            for operation in operations.values():
                operation["security"] = [] if path in OPEN_PATHS else [{"key": []}]
        for path, bodies in EXAMPLES.items():
            content = description["paths"][path]["post"]["requestBody"]["content"]
            examples = {title: {"value": body} for title, body in bodies.items()}
            content["application/json"]["examples"] = examples
        return description
