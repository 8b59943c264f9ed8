"""Every failure leaves as OpenAI's error body."""

import logging
from http import HTTPStatus
from typing import cast

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic_core import ErrorDetails
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.http.records import Record, record_of
from schemas.errors import InvalidRequestError, LogitgateError, without_message
from schemas.wire import explain

logger = logging.getLogger(__name__)


def reported(error: Exception, record: Record) -> LogitgateError:
    """The error as a client may see it. The record takes note."""
    if isinstance(error, LogitgateError):
        known = error
    elif isinstance(error, RequestValidationError):
        # Each location starts with "body".
        details = [cast(ErrorDetails, {**each, "loc": each["loc"][1:]}) for each in error.errors()]
        param, reason = explain(details)
        subject = f"`{param}`" if param else "The request body"
        known = InvalidRequestError(f"{subject}: {reason}", param=param)
    else:
        logger.error("%s failed with %s", record.id, without_message(error))
        known = LogitgateError(f"The server failed. Its log has the cause, under {record.id}.")
    record.fail(known)
    return known


def error_response(error: Exception, record: Record) -> JSONResponse:
    known = reported(error, record)
    return JSONResponse(known.body(), known.status, known.headers)


class ErrorBodies:
    """For what FastAPI's handlers don't see: the guard's refusals, and unexpected exceptions."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            response = error_response(error, record := record_of(scope))
            if not record.has_sent_headers:
                await response(scope, receive, send)


async def _respond(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path}: {error.detail}"
        if error.status_code == HTTPStatus.NOT_FOUND and not request.url.path.startswith("/v1/"):
            message += ". An OpenAI client's base URL ends in /v1."
        return JSONResponse(InvalidRequestError(message).body(), error.status_code, error.headers)
    return error_response(error, record_of(request.scope))


def handle_errors(app: FastAPI) -> None:
    for kind in (LogitgateError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _respond)
