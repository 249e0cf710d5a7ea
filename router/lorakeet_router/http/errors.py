"""Turns errors into responses of OpenAI's shape."""

import math
from collections.abc import Callable

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from lorakeet_core import errors
from lorakeet_core.errors import BadRequest, NotFound, RequestError, quoted
from lorakeet_core.types import Json


def error_body(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    if isinstance(error, errors.RateLimited):
        kind = "rate_limit_error"
    body: Json = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    if isinstance(error, errors.BadSettings):
        body["fields"] = error.fields
    return {"error": body}


def error_headers(error: RequestError) -> dict[str, str]:
    if isinstance(error, errors.SuspectRequest):
        return {"x-should-retry": "false"}  # OpenAI's clients honour this header.
    if error.status in (429, 503):
        return {"retry-after": str(max(math.ceil(error.retry_after), 1))}
    return {"www-authenticate": "Bearer"} if error.status == 401 else {}


def new_app(
    body_at: Callable[[str, RequestError], Json] = lambda _, error: error_body(error),
) -> FastAPI:
    """Return a FastAPI app whose every error has the shape that `body_at` gives for its path."""
    app = FastAPI(openapi_url=None)

    @app.exception_handler(RequestError)
    async def request_error(request: Request, error: RequestError) -> JSONResponse:
        body = body_at(request.scope["path"], error)
        return JSONResponse(body, error.status, error_headers(error))

    @app.exception_handler(RequestValidationError)
    async def bad_query(request: Request, error: RequestValidationError) -> JSONResponse:
        fault = error.errors()[0]
        name = str(fault["loc"][-1])
        return await request_error(request, BadRequest(f"{name}: {fault['msg']}", param=name))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> JSONResponse:
        kind = NotFound if error.status_code == NotFound.status else BadRequest
        message = f"{error.detail}: {request.method} {quoted(request.scope['path'])}"
        body = body_at(request.scope["path"], kind(message))
        return JSONResponse(body, error.status_code, error.headers)

    return app
