"""The one error tree. The HTTP layer and the command line each translate it once."""

from typing import ClassVar

from typing_extensions import TypedDict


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


class UnavailableError(LogitgateError):
    status = 503


class InvalidRequestError(LogitgateError):
    status = 400
    kind = "invalid_request_error"


class ModelNotFoundError(InvalidRequestError):
    status = 404
    code = "model_not_found"


class TooLargeError(InvalidRequestError):
    status = 413
    code = "request_too_large"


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
