"""A running server, for the commands that call one."""

import os
from collections.abc import Mapping
from typing import Any

import httpx2

from schemas.errors import SetupError, first_line

_TIMEOUT_SECONDS = 600


class Client:
    def __init__(self, url: str, key_variable: str | None) -> None:
        key = os.environ.get(key_variable) if key_variable else None
        if key_variable and not key:
            raise SetupError(f"--api-key-env: {key_variable} is not set")
        self._url = url.rstrip("/").removesuffix("/v1")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = httpx2.AsyncClient(headers=headers, timeout=_TIMEOUT_SECONDS)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def call(self, method: str, route: str, body: Mapping[str, Any] | None = None) -> Any:
        url = f"{self._url}/v1/{route}"
        try:
            response = await self._http.request(method, url, json=body)
            if response.is_success:
                return response.json()
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            raise SetupError(f"{url} failed: {first_line(error)}") from error
        detail = " ".join(response.text.split())[:300]
        raise SetupError(f"{url} answered {response.status_code}: {detail}")
