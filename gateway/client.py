"""A running server, for the commands that call one."""

import os
from collections.abc import Mapping
from typing import Any

import httpx2

from schemas.errors import SetupError, first_line

_TIMEOUT_SECONDS = 600
# Most servers close an idle connection after 5 s.
_KEEP_ALIVE_SECONDS = 3


class Client:
    def __init__(self, url: str, key_variable: str | None) -> None:
        key = os.environ.get(key_variable) if key_variable else None
        if key_variable and not key:
            raise SetupError(f"--api-key-env: {key_variable} is not set")
        self.url = url.rstrip("/").removesuffix("/v1")
        try:
            self.http = httpx2.AsyncClient(
                base_url=self.url,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=_TIMEOUT_SECONDS,
                limits=httpx2.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS),
            )
        except httpx2.InvalidURL as error:
            raise SetupError(f"{url} failed: {first_line(error)}") from error

    async def aclose(self) -> None:
        await self.http.aclose()

    async def call(self, method: str, route: str, body: Mapping[str, Any] | None = None) -> Any:
        try:
            return (await self.send(method, f"/v1/{route}", body)).json()
        except ValueError as error:
            raise SetupError(f"{self.url}/v1/{route} failed: {first_line(error)}") from error

    async def send(
        self, method: str, path: str, body: Mapping[str, Any] | None = None
    ) -> httpx2.Response:
        try:
            response = await self.http.request(method, path, json=body)
        except httpx2.HTTPError as error:
            raise SetupError(f"{self.url}{path} failed: {first_line(error)}") from error
        if not response.is_success:
            detail = " ".join(response.text.split())[:300]
            raise SetupError(f"{self.url}{path} answered {response.status_code}: {detail}")
        return response
