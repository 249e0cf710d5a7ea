"""A FastAPI app whose every error has OpenAI's shape."""
# MERGED Errors, in OpenAI's shape.

import math

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from lorakeet_core.errors import (
    BadRequest,
    BadSettings,
    NotFound,
    RateLimited,
    RequestError,
    SuspectRequest,
    quoted,
)
from lorakeet_core.types import Json


def error_body(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    kind = "rate_limit_error" if isinstance(error, RateLimited) else kind
    body: Json = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    return {"error": body | {"fields": error.fields} if isinstance(error, BadSettings) else body}


def error_headers(error: RequestError) -> dict[str, str]:
    if isinstance(error, SuspectRequest):
        return {"x-should-retry": "false"}  # OpenAI's clients obey it.
    if error.status in (429, 503):
        return {"retry-after": str(max(math.ceil(error.retry_after), 1))}
    return {"www-authenticate": "Bearer"} if error.status == 401 else {}


def new_app() -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.exception_handler(RequestError)
    async def ours(_: Request, error: RequestError) -> JSONResponse:
        return JSONResponse(error_body(error), error.status, error_headers(error))

    @app.exception_handler(RequestValidationError)
    async def bad_query(request: Request, error: RequestValidationError) -> JSONResponse:
        fault = error.errors()[0]
        name = str(fault["loc"][-1])
        return await ours(request, BadRequest(f"{name}: {fault['msg']}", param=name))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> JSONResponse:
        kind = NotFound if error.status_code == NotFound.status else BadRequest
        message = f"{error.detail}: {request.method} {quoted(request.scope['path'])}"
        return JSONResponse(error_body(kind(message)), error.status_code, error.headers)

    return app
