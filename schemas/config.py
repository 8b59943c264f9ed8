"""The server's settings. Flags override `LOGITGATE_*` variables, which override the TOML file."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator
from pydantic_core import PydanticCustomError

from schemas.decisions import ReadoutName
from schemas.rerank import ChunkSize
from schemas.wire import Wire, field_error, lower_case

DEFAULT_MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "cross-encoder/ms-marco-MiniLM-L6-v2")
KEY_PATTERN = r"^[!-~]+$"

_VLLM_DTYPES = {"half": "float16", "float": "float32"}


def _device_name(value: Any) -> Any:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name := str(value).lower()):
        raise PydanticCustomError("device", "must be auto, cpu, cuda or cuda:N")
    return name


def _dtype_name(value: Any) -> Any:
    return _VLLM_DTYPES.get(name := str(value).lower(), name)


def _split_commas(value: Any) -> Any:
    return re.findall(r"[^,\s](?:[^,]*[^,\s])?", value) if isinstance(value, str) else value


def _upstream_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise PydanticCustomError("url", "must be a URL that starts with http:// or https://")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise PydanticCustomError("url", "can't hold a password or a query; see upstream_key_env")
    return parts.geturl()


def _origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^\s/*?#@]+", origin):
        raise PydanticCustomError("origin", "must be like https://example.com:8443, or *")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)  # As browsers send it.


def _host_name(text: str) -> str:
    if not re.fullmatch(r"[\w.*-]+", text):
        raise PydanticCustomError("host", "must be a name, with no scheme or port")
    return text.lower()


EngineKind = Literal["vllm", "sglang", "llama.cpp", "openai"]
Url = Annotated[str, AfterValidator(_upstream_url)]
Key = Annotated[str, Field(pattern=KEY_PATTERN)]
Origin = Annotated[str, AfterValidator(_origin)]
HostName = Annotated[str, AfterValidator(_host_name)]
Device = Annotated[str, BeforeValidator(_device_name)]
Dtype = Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(_dtype_name)]
Name = Annotated[str, Field(min_length=1)]


class ModelOptions(Wire):
    """What can be set for the whole server, or for one model in its `[[models]]` table."""

    device: Device = "auto"
    dtype: Dtype = "auto"
    trust_remote_code: bool = False
    max_model_len: int | None = Field(None, ge=2)
    cache_tokens: PositiveInt | None = None
    chat_template: Name | None = None
    tokenizer: Name | None = None
    jump_forward: bool = True
    prompt_lookup: bool = True
    gpu_memory_utilization: float = Field(0.8, gt=0, lt=1)
    reasoning_start: Name | None = None
    reasoning_end: Name | None = None
    reasoning_closing: Name | None = None
    reasoning_grace: float = Field(0.1, ge=0, le=10)
    readout: Annotated[ReadoutName | Literal["auto"], BeforeValidator(lower_case)] = "auto"
    as_reranker: bool = False
    encoder_chunk_size: ChunkSize | None = None
    served_model_name: Annotated[list[Name], BeforeValidator(_split_commas)] = []
    upstream: Annotated[list[Url], BeforeValidator(_split_commas)] = []
    upstream_kind: Annotated[EngineKind | Literal["auto"], BeforeValidator(lower_case)] = "auto"
    upstream_model: Name | None = None
    upstream_key_env: Name | None = None
    backend: Name | None = None
    backend_options: dict[str, Any] = {}


class ModelSettings(ModelOptions):
    model: Name

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_enough(cls, data: Any) -> Any:
        return {"model": data} if isinstance(data, str) else data

    @property
    def names(self) -> list[str]:
        return self.served_model_name or [self.model]


class ServerOptions(Wire):
    host: Name = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    api_key: Annotated[list[Key], BeforeValidator(_split_commas)] = Field([], repr=False)
    api_key_file: Name | None = None
    allow_no_key: bool = False
    allowed_origins: Annotated[list[Origin], BeforeValidator(_split_commas)] = []
    allowed_hosts: Annotated[list[HostName], BeforeValidator(_split_commas)] = []
    max_queue: PositiveInt = 2048
    rate_limit: PositiveInt | None = None
    request_timeout: float = Field(3600, gt=0, le=10**7)
    shutdown_grace: float = Field(30, ge=0, le=10**7)
    log_format: Annotated[Literal["text", "json"], BeforeValidator(lower_case)] = "text"

    @property
    def has_tenants(self) -> bool:
        return len(set(self.api_key)) > 1


class Settings(ModelOptions, ServerOptions):
    models: Annotated[list[ModelSettings], BeforeValidator(_split_commas)] = Field(
        [ModelSettings(model=model) for model in DEFAULT_MODELS], min_length=1
    )
    decision_model: Name | None = None
    calibration: Annotated[list[Name], BeforeValidator(_split_commas)] = []

    def named_models(self) -> list[ModelSettings]:
        """The models, with `served_model_name` dealt out: all to one model, or one to each."""
        names = self.served_model_name
        if not names:
            return self.models
        shares = [names] if len(self.models) == 1 else [[name] for name in names]
        return [
            model.model_copy(update={"served_model_name": share})
            for model, share in zip(self.models, shares, strict=True)
        ]

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        count = len(self.models)
        # The flag takes any number of names, so it would swallow a MODEL that follows it.
        if self.served_model_name and "models" not in self.model_fields_set:
            raise field_error("served_model_name", "name the models too, before this flag")
        for field in ("upstream", "backend"):
            if getattr(self, field) and "models" not in self.model_fields_set:
                raise field_error(field, "name the MODEL that it serves")
        if count > 1 and len(self.served_model_name) not in (0, count):
            raise field_error("served_model_name", f"needs one name for each of {count} models")
        names = [name for model in self.named_models() for name in model.names]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise field_error("models", f"two models are named {repeated!r}")
        if self.decision_model not in (None, *names):
            raise field_error("decision_model", f"must be one of: {', '.join(names)}")
        return self
