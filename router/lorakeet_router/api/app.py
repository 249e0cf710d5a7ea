"""The client port."""

from collections.abc import Callable

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from lorakeet_core.errors import Unavailable
from lorakeet_core.types import Json
from lorakeet_router.api.openai.handler import BODIES, Generation
from lorakeet_router.api.openai.openapi import document
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.http.errors import new_app
from lorakeet_router.tenants.auth import identify


def client_app(
    fleet: Fleet, generation: Generation, not_ready_because: Callable[[], str | None]
) -> ASGIApp:
    app = new_app()
    for path in BODIES:
        app.add_route(path, generation, ["POST"])  # type: ignore[arg-type]

    @app.get("/v1/models")
    async def models(request: Request) -> JSONResponse:
        directory = fleet.directory
        headers = dict(request.scope["headers"])
        caller = identify(directory.catalog.access, headers.get(b"authorization"))
        listed = [_model(*model) for model in directory.models(caller)]
        return JSONResponse({"object": "list", "data": listed})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> JSONResponse:
        directory = fleet.directory
        headers = dict(request.scope["headers"])
        caller = identify(directory.catalog.access, headers.get(b"authorization"))
        return JSONResponse(_model(name, *directory.describe(name, caller)))

    @app.get("/openapi.json")
    async def description() -> JSONResponse:
        return JSONResponse(document())

    @app.get("/health")  # As vLLM has it.
    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    async def readiness() -> dict[str, str]:
        if cause := not_ready_because():
            raise Unavailable(cause)
        return {"status": "ready"}

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        """Generation skips FastAPI's middleware, which knows its paths only to refuse a GET."""
        is_generation = scope.get("method") == "POST" and scope["path"] in BODIES
        await (generation if is_generation else app)(scope, receive, send)

    return route


def _model(name: str, created: float, owner: str) -> Json:
    return {"id": name, "object": "model", "created": int(created), "owned_by": owner}
