"""The routes of the client port. A chat takes this path from its socket to an agent and back:

1. `api/handler.py` checks the key and the limits, parses the body and resolves the model.
2. The body, of whichever dialect, makes the `GenerationRequest` of `api/bodies/request.py`.
3. `api/convert.py` makes an `InferenceJob`: token ids, block keys and sampling parameters.
4. `inference/dispatcher.py` has `routing/pool.py` pick an agent, calls it, and fails over.
5. `api/reply.py` has `replies/decoder.py` read the tokens, and the dialect's encoder write them.
"""

from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import to_json
from starlette.types import ASGIApp, Receive, Scope, Send

from lorakeet_core.errors import NotFound, Unavailable
from lorakeet_core.types import Json
from lorakeet_router.api.bodies.fields import NO_STATE
from lorakeet_router.api.handler import GenerationHandler
from lorakeet_router.api.openapi import document
from lorakeet_router.api.routes import ROUTES, error_body_at
from lorakeet_router.fleet.directory import ModelCard
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.http.errors import new_app
from lorakeet_router.http.large_json import PiecesResponse, encode_each, object_pieces
from lorakeet_router.tenants.auth import Caller, identify


def client_app(
    fleet: Fleet, handler: GenerationHandler, not_ready_because: Callable[[], str | None]
) -> ASGIApp:
    app = new_app(error_body_at)
    for path in ROUTES:
        # These never serve a POST, but they let FastAPI answer another method with a 405.
        app.add_route(path, handler, ["POST"])  # type: ignore[arg-type]

    def caller_of(request: Request) -> Caller:
        return identify(fleet.directory.catalog.access, dict(request.scope["headers"]))

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        listed = await encode_each(fleet.directory.models(caller_of(request)), _model)
        return PiecesResponse(object_pieces({"object": "list", "data": listed}))

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> JSONResponse:
        return JSONResponse(_model(fleet.directory.describe(name, caller_of(request))))

    @app.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
    async def stored_response() -> None:
        raise NotFound(f"only POST /v1/responses is supported ({NO_STATE})")

    # This takes tens of milliseconds, so it is done before there is any stream to hold up.
    described = to_json(document())

    @app.get("/openapi.json")
    async def description() -> Response:
        return Response(described, media_type="application/json")

    @app.get("/health")  # This is vLLM's path.
    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    async def readiness() -> dict[str, str]:
        if cause := not_ready_because():
            raise Unavailable(cause)
        return {"status": "ready"}

    def route(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Send generation requests straight to the handler, past FastAPI's middleware."""
        is_generation = scope.get("method") == "POST" and scope["path"] in ROUTES
        return (handler if is_generation else app)(scope, receive, send)

    return route


def _model(card: ModelCard) -> Json:
    name, root, created, owner = card
    return {"id": name, "object": "model", "created": int(created), "owned_by": owner, "root": root}
