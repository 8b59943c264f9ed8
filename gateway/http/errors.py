"""Every failure leaves as OpenAI's error body."""

from typing import cast

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic_core import ErrorDetails
from starlette.exceptions import HTTPException

from schemas.errors import InvalidRequestError, LogitgateError
from schemas.wire import explain


def as_logitgate_error(error: Exception) -> LogitgateError:
    if isinstance(error, LogitgateError):
        return error
    if isinstance(error, RequestValidationError):
        # Each location starts with "body".
        details = [cast(ErrorDetails, {**each, "loc": each["loc"][1:]}) for each in error.errors()]
        param, reason = explain(details)
        subject = f"`{param}`" if param else "The request body"
        return InvalidRequestError(f"{subject}: {reason}", param=param)
    return LogitgateError("The server failed. Its log has the cause.")


async def _respond(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        body = InvalidRequestError(f"{request.method} {request.url.path}: {error.detail}").body()
        return JSONResponse(body, error.status_code, error.headers)
    known = as_logitgate_error(error)
    # uvicorn drops the connection after an unexpected exception, so the client mustn't reuse it.
    is_expected = isinstance(error, LogitgateError | RequestValidationError)
    headers = known.headers if is_expected else {"Connection": "close"}
    return JSONResponse(known.body(), known.status, headers)


def handle_errors(app: FastAPI) -> None:
    for kind in (LogitgateError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _respond)
