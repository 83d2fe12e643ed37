"""Answer every failure in the shape of OpenAI's errors."""

from typing import Any

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from headrace_protocol.errors import (
    HeadraceError,
    IdConflictError,
    InvalidRequestError,
    PoisonRequestError,
    QueueFullError,
    UnavailableError,
    UnknownRequestError,
)


class UnknownModelError(InvalidRequestError):
    code = "model_not_found"


class BodyTooLargeError(InvalidRequestError):
    code = "request_too_large"


class UnauthorizedError(InvalidRequestError):
    code = "invalid_api_key"


class ForbiddenError(InvalidRequestError):
    code = "permission_denied"


class NotStoredError(InvalidRequestError):
    code = "not_found"


class StorageFullError(InvalidRequestError):
    code = "storage_full"


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    error: ErrorDetail


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorReply, "description": "The request is refused"},
    500: {"model": ErrorReply, "description": "Replicas failed to run the request"},
    503: {"model": ErrorReply, "description": "Redis or the model is unavailable"},
}
_STATUSES = {
    InvalidRequestError.code: 400,
    UnauthorizedError.code: 401,
    ForbiddenError.code: 403,
    NotStoredError.code: 404,
    UnknownModelError.code: 404,
    UnknownRequestError.code: 404,
    IdConflictError.code: 409,
    BodyTooLargeError.code: 413,
    StorageFullError.code: 413,
    QueueFullError.code: 429,
    UnavailableError.code: 503,
}
_RETRY_AFTER = {"Retry-After": "1"}
_HEADERS = {
    UnauthorizedError.code: {"WWW-Authenticate": "Bearer"},
    QueueFullError.code: _RETRY_AFTER,
    UnavailableError.code: _RETRY_AFTER,
    PoisonRequestError.code: {"x-should-retry": "false"},  # OpenAI's clients retry any other 500
}
_HUNG_UP = 499  # nobody receives it, but the metrics count it
ANSWERED = HeadraceError, ClientDisconnect  # what a route may raise, and `error_reply` takes


def add_handlers(app: FastAPI) -> None:
    async def explain(_: HttpRequest, error: HeadraceError | ClientDisconnect) -> Response:
        return error_reply(error)

    for kind in ANSWERED:
        app.exception_handler(kind)(explain)

    @app.exception_handler(HTTPException)
    async def explain_routing(_: HttpRequest, error: HTTPException) -> Response:
        message = f"{error.detail}: /openapi.json lists the routes and their methods."
        body = _body(error.status_code, message, "unknown_route")
        return _reply(error.status_code, body, dict(error.headers or {}))


def error_reply(error: HeadraceError | ClientDisconnect) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_HUNG_UP)
    return _reply(_status(error), describe(error), _HEADERS.get(error.code))


def describe(error: HeadraceError) -> ErrorReply:
    return _body(_status(error), str(error), error.code, error.field)


def _status(error: HeadraceError) -> int:
    return _STATUSES.get(error.code, 500)


def _body(status: int, message: str, code: str, field: str | None = None) -> ErrorReply:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if status == 429 else kind
    return ErrorReply(error=ErrorDetail(message=message, type=kind, param=field, code=code))


def _reply(status: int, body: ErrorReply, headers: dict[str, str] | None) -> Response:
    return Response(body.model_dump_json(), status, headers, media_type="application/json")
