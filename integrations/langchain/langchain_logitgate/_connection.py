"""Where the server is and what it is told about the caller: the same rules for every class."""

import os
from collections.abc import Mapping
from urllib.parse import urlsplit

from openai import AsyncOpenAI, OpenAI
from pydantic import SecretStr

KEY_VARIABLE = "LOGITGATE_API_KEY"
_URL_VARIABLE = "LOGITGATE_BASE_URL"
_DEFAULT_URL = "http://127.0.0.1:8000"
# Given no key, the openai SDK would send OPENAI_API_KEY. A server with no keys takes any.
_NO_KEY = "unused"


def resolve_url(given: str | None) -> str:
    """The API's root, which ends in `/v1`."""
    url = given or os.environ.get(_URL_VARIABLE) or _DEFAULT_URL
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        raise ValueError(f"the base URL must look like {_DEFAULT_URL}, with no query")
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/v1") + "/v1").geturl()


def resolve_key(given: SecretStr | None) -> SecretStr:
    """The server reads the same variable as a list of keys, so a client takes the first."""
    listed = os.environ.get(KEY_VARIABLE, "")
    # LangChain's `load` passes the whole variable as the key.
    if given and given.get_secret_value() != listed:
        return given
    keys = filter(None, map(str.strip, listed.split(",")))
    return SecretStr(next(keys, _NO_KEY))


def without_openai_account[Client: (OpenAI, AsyncOpenAI)](
    client: Client, headers: Mapping[str, str] | None
) -> Client:
    """Undoes what the SDK read from `OPENAI_*` variables, which it has no switch to skip."""
    client.organization = client.project = client.admin_api_key = None
    client._custom_headers = dict(headers or {})
    return client
