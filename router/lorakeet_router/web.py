"""A FastAPI app whose every error has OpenAI's shape."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from lorakeet_core.errors import BadRequest, NotFound, RequestError, quoted
from lorakeet_router.openai_api.replies import error_body, error_headers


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
