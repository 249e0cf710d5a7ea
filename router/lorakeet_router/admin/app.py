"""The admin port's routes. docs/guides/dashboard.md says what each returns."""

import mimetypes
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated
from weakref import WeakKeyDictionary

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.responses import RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from lorakeet_core.errors import BadRequest, BodyTooLarge
from lorakeet_core.protocol.catalog import Access, AgentAddress, Catalog
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.batches import batches
from lorakeet_core.transport.tls import Tls
from lorakeet_core.types import Json
from lorakeet_core.validation import validator
from lorakeet_router.admin import tenant_view, views
from lorakeet_router.admin.adapter_index import AdapterIndex
from lorakeet_router.admin.auth import (
    AdminAuth,
    Admitted,
    TenantReads,
    Viewer,
    readers_may_call,
    tenants_may_call,
)
from lorakeet_router.admin.playground import Playground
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
MAX_BODY_BYTES = 64 * 1024
MAX_LISTED = 200
PROBLEMS_ON_EVERY_PAGE = 3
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
    tls: Tls | None = None,
) -> FastAPI:
    def access() -> Access:
        if fleet.catalog is None and not guard.reads_are_open:
            return Access()
        # With no catalog yet this raises, so a port that keys would close is never open.
        return fleet.directory.catalog.access

    guard = replace(guard, access=access)
    playground = Playground(generation, guard)
    traffic = Traffic(fleet, observer.history, guard.token, tls)
    indexes: WeakKeyDictionary[Directory, AdapterIndex] = WeakKeyDictionary()
    app = new_app()
    app.router.dependencies += [Depends(guard.admit), Depends(TenantReads().count)]
    _add_pages(app)
    purges.add_to(app)
    app.add_route("/admin/chat", playground, ["POST"])  # type: ignore[arg-type]

    def index() -> AdapterIndex:
        directory = fleet.directory if fleet.catalog else Directory(Catalog())
        if directory not in indexes:
            indexes[directory] = AdapterIndex(directory)
        return indexes[directory]

    async def index_for(viewer: Viewer) -> AdapterIndex:
        return await index().of_tenant(viewer.tenant) if viewer.tenant else index()

    def describe_agent(agent: AgentAddress) -> Json:
        return views.describe_agent(agent, fleet.live.get(agent))

    async def common_state(catalog: Catalog) -> Json:
        return {
            "ready": not_ready_because() is None,
            "agents": await encode_each(batches(catalog.agents, 1), describe_agent),
            "problems": await encode_each(batches(catalog.problems, 100), vars),
        }

    @app.get("/admin/viewer")
    @tenants_may_call
    async def describe_viewer(viewer: Admitted) -> Response:
        """Tell every page whose view it is, and what is wrong that would show on no other."""
        catalog = index().catalog
        problems = () if viewer.tenant else catalog.problems
        return _json(
            {
                "role": viewer.role,
                "tenant": viewer.tenant,
                "requiresKeys": catalog.access.requires_keys,
                "problems": problems[:PROBLEMS_ON_EVERY_PAGE],
                "problemCount": len(problems),
            }
        )

    @app.get("/admin/models")
    @tenants_may_call
    async def list_models(request: Request) -> Response:
        return _json(await playground.models(request, fleet.directory))

    @app.get("/admin/state")
    @tenants_may_call
    async def state(viewer: Admitted) -> Response:
        now = await index_for(viewer)
        common = {} if viewer.tenant else await common_state(now.catalog)
        return _json(common | {"adapters": await now.descriptions})

    @app.get("/admin/fleet")
    @readers_may_call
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
    @tenants_may_call
    async def list_adapters(viewer: Admitted, request: Request) -> Response:
        now = await index_for(viewer)
        headers = _NO_STORE | {"etag": await now.etag}
        if request.headers.get("if-none-match") == headers["etag"]:
            return Response(status_code=304, headers=headers)
        return PiecesResponse(object_pieces({"adapters": await now.rows}), headers)

    @app.get("/admin/adapters/{name:path}")
    @tenants_may_call
    async def get_adapter(viewer: Admitted, name: str) -> Response:
        now = await index_for(viewer)
        name = await now.require(name)
        entry = now.catalog.adapters[name]
        sides = views.sides_of(name, entry)
        held = {"holdings": views.holdings(sides, fleet)}
        counted = await traffic.by_side(sides, viewer.tenant)
        whole = views.describe_adapter(name, entry) | held | counted
        return _json_for(viewer, whole, tenant_view.ADAPTER)

    @app.get("/admin/traffic")
    @tenants_may_call
    async def over_time(
        viewer: Admitted, since: Annotated[float, Query(allow_inf_nan=False)] = 0
    ) -> Response:
        return _json_for(viewer, await traffic.over_time(since, viewer.tenant), tenant_view.TRAFFIC)

    @app.get("/admin/usage")
    @tenants_may_call
    async def by_adapter(viewer: Admitted) -> Response:
        return _json_for(viewer, await traffic.by_adapter(viewer.tenant), tenant_view.USAGE)

    @app.get("/admin/requests")
    @tenants_may_call
    async def list_requests(
        viewer: Admitted,
        show: Show = "recent",
        model: str | None = None,
        limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 50,
    ) -> Response:
        # An unknown name is kept, since a deleted adapter's requests are still remembered.
        name = ((await index_for(viewer)).resolve(model) or model) if model else None
        whole = await traffic.requests(Listing(show, name, limit), viewer.tenant)
        return _json_for(viewer, whole, tenant_view.REQUESTS)

    @app.get("/admin/requests/{request_id:path}")
    @tenants_may_call
    async def explain_request(viewer: Admitted, request_id: str) -> Response:
        whole = await traffic.explain(request_id, viewer.tenant)
        return _json(tenant_view.explanation(whole) if viewer.tenant else whole)

    @app.post(PEER_PATH)
    @readers_may_call
    async def answer_peer(request: Request) -> Response:
        try:
            query = validator(HistoryQuery).validate_json(await _small_body(request))
            # Other routers ask for one more than they list, to tell whether there are more.
            if query.listing and not 0 < query.listing.limit <= MAX_LISTED + 1:
                raise ValueError("no router asks for this many")
            result = await observer.history.answer(query)
        except (ValueError, OverflowError):
            raise BadRequest("this route is for other routers") from None
        return PiecesResponse(await lines_for_peer(result), media_type="application/x-ndjson")

    @app.get("/admin/settings")
    @readers_may_call
    async def get_settings() -> Response:
        return _json(describe_settings(fleet))

    @app.patch("/admin/settings/{pool}", dependencies=[Depends(guard.for_changing)])
    async def patch_settings(pool: str, request: Request) -> Response:
        await change_settings(pool, await _small_body(request), fleet, operator)
        return _json(describe_settings(fleet))

    @app.get("/metrics")
    @readers_may_call
    async def metrics() -> Response:
        return PiecesResponse(await observer.scrape(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/admin/targets")
    @readers_may_call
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


async def _small_body(request: Request) -> bytes:
    body = b""
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise BodyTooLarge(f"the body is larger than {format_size(MAX_BODY_BYTES)}")
    return body


def _json_for(viewer: Viewer, whole: Json, for_tenants: tenant_view.Fields) -> Response:
    return _json(tenant_view.keep(whole, for_tenants) if viewer.tenant else whole)


def _json(content: Json) -> Response:
    """Encode a reply. FastAPI's encoder takes ten times as long, and holds up every stream."""
    return PiecesResponse(object_pieces(content), _NO_STORE)
