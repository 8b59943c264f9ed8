"""The one error tree. The HTTP layer and the command line each translate it once."""

import traceback
from collections.abc import Mapping
from typing import ClassVar, TypedDict


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(TypedDict):
    error: ErrorDetail


class LogitgateError(Exception):
    """A failure whose message is written for the user."""

    status: ClassVar[int] = 500
    kind: ClassVar[str] = "server_error"
    code: ClassVar[str | None] = None
    headers: Mapping[str, str] = {}

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param

    def body(self) -> ErrorBody:
        detail = ErrorDetail(message=str(self), type=self.kind, param=self.param, code=self.code)
        return {"error": detail}


class SetupError(LogitgateError):
    """A setting, a checkpoint or the machine keeps a command from starting."""


class BackendError(LogitgateError):
    """A backend failed while it worked on a valid request."""


class DeviceMemoryError(BackendError):
    """A forward pass needed more memory than the device had left."""


class UpstreamError(BackendError):
    status = 502
    code = "upstream_error"


class ReplicaLostError(UpstreamError):
    """One replica can't be reached, or says that it can't serve. Another may."""


class BrokenOffError(UpstreamError):
    """A replica failed in mid-reply. If the client has seen none of that, it can be redone."""


class NotHonouredError(UpstreamError):
    """A relayed reply breaks its request. It has been paid for, so it isn't asked for again."""

    def __init__(self, param: str, evidence: str) -> None:
        super().__init__(f"The upstream did not honour `{param}`: {evidence}.", param=param)
        self.headers = {"x-should-retry": "false"}


class OverloadedError(LogitgateError):
    status = 429
    kind = "rate_limit_error"
    code = "rate_limit_exceeded"

    def __init__(self, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.headers = {"Retry-After": str(retry_after)}


class UnavailableError(LogitgateError):
    status = 503


class DeadlineError(LogitgateError):
    status = 504
    code = "deadline_exceeded"
    headers = {"x-should-retry": "false"}

    def __init__(self, seconds: float) -> None:
        super().__init__(f"The request took more than the server's limit of {seconds:g} s.")


class InvalidRequestError(LogitgateError):
    status = 400
    kind = "invalid_request_error"


class AuthenticationError(InvalidRequestError):
    status = 401
    code = "invalid_api_key"
    headers = {"WWW-Authenticate": "Bearer"}


class ForbiddenError(InvalidRequestError):
    status = 403
    code = "forbidden"


class ModelNotFoundError(InvalidRequestError):
    status = 404
    code = "model_not_found"


class TooLargeError(InvalidRequestError):
    status = 413
    code = "request_too_large"


class UnsatisfiedError(InvalidRequestError):
    """The model kept writing values that its schema rules out."""

    status = 422


class ContextLengthError(InvalidRequestError):
    code = "context_length_exceeded"

    def __init__(self, cause: str, context_length: int, *, param: str | None) -> None:
        self.cause, self.limit = cause, context_length
        # LangChain recognises an overflow by the code in the message, not by the code field.
        super().__init__(
            f"This model's maximum context length is {context_length} tokens, but {cause} "
            f"({self.code}).",
            param=param,
        )


class DecisionLengthError(ContextLengthError):
    """The same fault, as clients of the decision routes know it."""

    status = 413
    code = "max_tokens_exceeded"


def require_at_most(limit: int, count: int, things: str, param: str) -> None:
    if count > limit:
        message = f"There are {count} {things}, which is {count - limit} over the limit of {limit}."
        raise TooLargeError(message, param=param)


def first_line(error: BaseException) -> str:
    """What a library's exception says, without the advice that often follows."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def without_message(error: BaseException) -> str:
    """For the log: its class and its frames. An exception's message may quote a prompt."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"
