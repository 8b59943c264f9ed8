"""The settings and clients of a class that posts JSON to one of the server's routes."""

import asyncio
from functools import cached_property
from typing import Annotated, Any

from openai import DEFAULT_MAX_RETRIES, AsyncOpenAI, DefaultAsyncHttpxClient, OpenAI
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr, SecretStr

from langchain_logitgate._connection import resolve_key, resolve_url, without_openai_account

Json = dict[str, Any]


class Endpoint(BaseModel):
    # A misspelt argument is refused, as the server refuses a misspelt field.
    model_config = ConfigDict(extra="forbid", validate_default=True)

    base_url: Annotated[str | None, AfterValidator(resolve_url)] = None
    """With or without `/v1`. By default `LOGITGATE_BASE_URL`, else port 8000 of this machine."""
    api_key: Annotated[SecretStr | None, AfterValidator(resolve_key)] = None
    """By default the first key in `LOGITGATE_API_KEY`, if that is set."""
    model: str | None = None
    """None leaves the choice to the server."""
    timeout: float | None = Field(default=None, gt=0)
    """Seconds. None leaves the deadline to the server."""
    max_retries: int = Field(default=DEFAULT_MAX_RETRIES, ge=0)
    default_headers: dict[str, str] | None = None
    extra_body: Json | None = None
    """More fields for each request."""

    _last_used: tuple[asyncio.AbstractEventLoop, AsyncOpenAI] | None = PrivateAttr(default=None)

    @cached_property
    def client(self) -> OpenAI:
        return without_openai_account(OpenAI(**self._client_options), self.default_headers)

    @property
    def async_client(self) -> AsyncOpenAI:
        """The running loop's: a pooled connection fails in any other, as after `asyncio.run`."""
        loop, last_used = asyncio.get_running_loop(), self._last_used
        if last_used and last_used[0] is loop:
            return last_used[1]
        # The SDK's own HTTP client, once dropped, would close itself in the wrong loop.
        client = AsyncOpenAI(http_client=DefaultAsyncHttpxClient(), **self._client_options)
        self._last_used = loop, without_openai_account(client, self.default_headers)
        return client

    @property
    def _client_options(self) -> dict[str, Any]:
        key = resolve_key(self.api_key).get_secret_value()
        return self.model_dump(include={"base_url", "timeout", "max_retries"}) | {"api_key": key}

    def _body(self, **fields: Any) -> Json:
        """A field that is None leaves `extra_body`'s value, or the server's default, in place."""
        fields = {"model": self.model} | fields
        given = {name: value for name, value in fields.items() if value is not None}
        return (self.extra_body or {}) | given
