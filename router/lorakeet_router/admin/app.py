"""The admin port's routes. docs/guides/dashboard.md says what each returns."""

import mimetypes
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated
from weakref import WeakKeyDictionary

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.responses import RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from lorakeet_core.errors import BadRequest, BodyTooLarge, Unauthorized
from lorakeet_core.protocol.catalog import AgentAddress, Catalog
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.batches import batches
from lorakeet_core.types import Json
from lorakeet_core.validation import validator
from lorakeet_router.admin import views
from lorakeet_router.admin.adapter_index import AdapterIndex
from lorakeet_router.admin.auth import AdminAuth
from lorakeet_router.admin.purges import PurgeRoutes
from lorakeet_router.admin.settings import Operator, change_settings, describe_settings
from lorakeet_router.admin.traffic import PEER_PATH, Traffic, lines_for_peer
from lorakeet_router.fleet.directory import Directory
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.http.errors import new_app
from lorakeet_router.http.large_json import PiecesResponse, encode_each, object_pieces
from lorakeet_router.telemetry.observer import RequestObserver
from lorakeet_router.telemetry.request_history import HistoryQuery, Listing, Show

FOLDER = Path(__file__).parent.with_name("ui")
KEY_HEADER = b"x-lorakeet-api-key"
MAX_BODY_BYTES = 64 * 1024
MAX_LISTED = 200
_NO_STORE = {"cache-control": "no-store"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    # Otherwise an upgrade would leave a browser with files of two releases.
    "cache-control": "no-cache",
}


def admin_app(
    fleet: Fleet,
    observer: RequestObserver,
    generation: ASGIApp,
    operator: Operator,
    not_ready_because: Callable[[], str | None],
    guard: AdminAuth,
    purges: PurgeRoutes,
) -> FastAPI:
    guard = replace(guard, requires_keys=lambda: fleet.directory.catalog.access.requires_keys)
    traffic = Traffic(fleet, observer.history, guard.token)
    indexes: WeakKeyDictionary[Directory, AdapterIndex] = WeakKeyDictionary()
    app = new_app()
    app.router.dependencies.append(Depends(guard.for_reading))
    _add_pages(app)
    purges.add_to(app, guard)
    app.add_route("/admin/chat", _Playground(generation, guard), ["POST"])  # type: ignore[arg-type]

    def index() -> AdapterIndex:
        directory = fleet.directory if fleet.catalog else Directory(Catalog())
        if directory not in indexes:
            indexes[directory] = AdapterIndex(directory)
        return indexes[directory]

    def describe_agent(agent: AgentAddress) -> Json:
        return views.describe_agent(agent, fleet.live.get(agent))

    async def common_state(catalog: Catalog) -> Json:
        return {
            "ready": not_ready_because() is None,
            "agents": await encode_each(batches(catalog.agents, 1), describe_agent),
            "problems": await encode_each(batches(catalog.problems, 100), vars),
        }

    @app.get("/admin/state")
    async def state() -> Response:
        now = index()
        return _json(await common_state(now.catalog) | {"adapters": await now.descriptions})

    @app.get("/admin/fleet")
    async def overview() -> Response:
        now = index()
        catalog = now.catalog
        figures = {
            "notReadyBecause": not_ready_because(),
            "requiresKeys": catalog.access.requires_keys,
            "baseModels": list(catalog.base_models),
            "overrides": sum(len(tiers.overrides) for tiers in catalog.tiers.values()),
        }
        return _json(await common_state(catalog) | figures | {"adapters": await now.counts})

    @app.get("/admin/adapters")
    async def list_adapters(request: Request) -> Response:
        now = index()
        headers = _NO_STORE | {"etag": now.etag}
        if request.headers.get("if-none-match") == now.etag:
            return Response(status_code=304, headers=headers)
        return PiecesResponse(object_pieces({"adapters": await now.rows}), headers)

    @app.get("/admin/adapters/{name:path}")
    async def get_adapter(name: str) -> Response:
        now = index()
        name = await now.require(name)
        entry = now.catalog.adapters[name]
        sides = views.sides_of(name, entry)
        held = {"holdings": views.holdings(sides, fleet)}
        return _json(views.describe_adapter(name, entry) | held | await traffic.by_side(sides))

    @app.get("/admin/traffic")
    async def over_time(since: Annotated[float, Query(allow_inf_nan=False)] = 0) -> Response:
        return _json(await traffic.over_time(since))

    @app.get("/admin/requests")
    async def list_requests(
        show: Show = "recent",
        model: str | None = None,
        limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 50,
    ) -> Response:
        # An unknown name is kept, since a deleted adapter's requests are still remembered.
        name = (index().resolve(model) or model) if model else None
        return _json(await traffic.requests(Listing(show, name, limit)))

    @app.get("/admin/requests/{request_id:path}")
    async def explain_request(request_id: str) -> Response:
        return _json(await traffic.explain(request_id))

    @app.post(PEER_PATH)
    async def answer_peer(request: Request) -> Response:
        try:
            query = validator(HistoryQuery).validate_json(await _small_body(request))
            result = await observer.history.answer(query)
        except (ValueError, OverflowError):
            raise BadRequest("this route is for other routers") from None
        return PiecesResponse(await lines_for_peer(result), media_type="application/x-ndjson")

    @app.get("/admin/settings")
    async def get_settings() -> Response:
        return _json(describe_settings(fleet))

    @app.patch("/admin/settings/{pool}", dependencies=[Depends(guard.for_changing)])
    async def patch_settings(pool: str, request: Request) -> Response:
        await change_settings(pool, await _small_body(request), fleet, operator)
        return _json(describe_settings(fleet))

    @app.get("/metrics")
    async def metrics() -> Response:
        return PiecesResponse(await observer.scrape(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/admin/targets")
    async def scrape_targets() -> Response:
        agents = index().catalog.agents
        targets = [agent.url.removeprefix("http://") for agent in agents if agent.url]
        return PiecesResponse([to_json([{"targets": targets}])], _NO_STORE)

    return app


def _add_pages(app: FastAPI) -> None:
    """Serve the dashboard's files. They hold no data, so they need no token."""
    files = StaticFiles(directory=FOLDER, check_dir=False)

    async def page(request: Request) -> Response:
        name = request.path_params.get("name") or "index.html"
        response = await files.get_response(name, request.scope)
        response.headers.update(_PAGE_HEADERS)
        return response

    app.add_route("/", lambda _: RedirectResponse("/ui"))
    app.add_route("/ui", page)
    app.add_route("/ui/{name:path}", page)


async def prepare_pages() -> None:
    """Load the media types and Starlette's thread pool, which the first page would wait for."""
    await run_in_threadpool(mimetypes.init)


class _AdminTokenNeeded(Unauthorized):
    """Tells the playground to ask for the admin token, and not for an API key."""

    code = "admin_token_needed"


@dataclass
class _Playground:
    """Serves a chat on the admin port, which is all that the dashboard's page can reach."""

    generation: ASGIApp
    guard: AdminAuth

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.guard.for_reading(Request(scope))
        except Unauthorized as error:
            raise _AdminTokenNeeded(str(error)) from None
        # Prometheus has the admin token too, so that gives no right to call a tenant's adapter.
        headers = dict(scope["headers"])
        headers[b"authorization"] = b"Bearer " + headers.pop(KEY_HEADER, b"")
        chat = {**scope, "path": "/v1/chat/completions", "headers": list(headers.items())}
        await self.generation(chat, receive, send)


async def _small_body(request: Request) -> bytes:
    body = b""
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise BodyTooLarge(f"the body is larger than {format_size(MAX_BODY_BYTES)}")
    return body


def _json(content: Json) -> Response:
    """Encode a reply. FastAPI's encoder takes ten times as long, and holds up every stream."""
    return PiecesResponse(object_pieces(content), _NO_STORE)
