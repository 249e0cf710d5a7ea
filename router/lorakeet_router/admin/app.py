"""The admin port's routes. docs/guides/dashboard.md says what each returns."""
# MERGED The dashboard's files. They hold no data, so they need no token.
# MERGED A chat by way of the admin port, which is all that the dashboard's page can reach.

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.responses import RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry
from pydantic_core import to_json
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from lorakeet_core.errors import BadRequest, BodyTooLarge, Unauthorized
from lorakeet_core.protocol.catalog import Catalog
from lorakeet_core.quantities import format_size
from lorakeet_core.types import Json
from lorakeet_core.validation import validator
from lorakeet_router.admin import traffic, views
from lorakeet_router.admin.auth import Guard
from lorakeet_router.admin.settings import Operator, change_settings, describe_settings
from lorakeet_router.admin.traffic import PEER_PATH, Peers
from lorakeet_router.admin.views import describe_agent
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.http.errors import new_app
from lorakeet_router.telemetry.request_history import (
    Findings,
    Inquiry,
    Listing,
    RequestHistory,
    Show,
)
from lorakeet_router.telemetry.request_metrics import render

FOLDER = Path(__file__).parent.with_name("ui")
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    # Or an upgrade would leave a browser with files of two releases.
    "cache-control": "no-cache",
}

KEY_HEADER = b"x-lorakeet-api-key"

MAX_BODY_BYTES = 64 * 1024
MAX_LISTED = 200


def add_pages(app: FastAPI) -> None:
    files = StaticFiles(directory=FOLDER, check_dir=False)

    async def page(request: Request) -> Response:
        name = request.path_params.get("name") or "index.html"
        response = await files.get_response(name, request.scope)
        response.headers.update(_HEADERS)
        return response

    app.add_route("/", lambda _: RedirectResponse("/ui"))
    app.add_route("/ui", page)
    app.add_route("/ui/{name:path}", page)


class _AdminTokenNeeded(Unauthorized):
    """Here the page must know which of two credentials to ask for."""

    code = "admin_token_needed"


class Playground:
    def __init__(self, generation: ASGIApp, guard: Guard) -> None:
        self._generation = generation
        self._guard = guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._guard.for_reading(Request(scope))
        except Unauthorized as error:
            raise _AdminTokenNeeded(str(error)) from None
        # Prometheus has the admin token too, so that gives no right to call a tenant's adapter.
        headers = dict(scope["headers"])
        headers[b"authorization"] = b"Bearer " + headers.pop(KEY_HEADER, b"")
        chat = {**scope, "path": "/v1/chat/completions", "headers": list(headers.items())}
        await self._generation(chat, receive, send)


def admin_app(
    fleet: Fleet,
    journal: RequestHistory,
    registry: CollectorRegistry,
    generation: ASGIApp,
    operator: Operator,
    not_ready_because: Callable[[], str | None],
    guard: Guard,
) -> FastAPI:
    guard = replace(guard, requires_keys=lambda: fleet.directory.catalog.access.requires_keys)
    app = new_app()
    peers = Peers(fleet, journal, guard.token)
    app.router.dependencies.append(Depends(guard.for_reading))
    add_pages(app)
    app.add_route("/admin/chat", Playground(generation, guard), ["POST"])  # type: ignore[arg-type]
    listing = _newest_listing(fleet)
    _add_state(app, fleet, peers, listing, not_ready_because)
    _add_requests(app, peers, listing)

    @app.get("/admin/settings")
    async def settings() -> Response:
        return _json(describe_settings(fleet))

    @app.patch("/admin/settings/{pool}", dependencies=[Depends(guard.for_changing)])
    async def change(pool: str, request: Request) -> Response:
        await change_settings(pool, await _small_body(request), fleet, operator)
        return _json(describe_settings(fleet))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await render(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/admin/targets")
    async def targets() -> Response:
        agents = fleet.catalog.agents if fleet.catalog else ()
        return _json([{"targets": [a.url.removeprefix("http://") for a in agents if a.url]}])

    return app


def _newest_listing(fleet: Fleet) -> Callable[[], views.AdapterList]:
    newest = views.AdapterList(Catalog())

    def listing() -> views.AdapterList:
        nonlocal newest
        if fleet.catalog and fleet.catalog is not newest.catalog:
            newest = views.AdapterList(fleet.catalog)
        return newest

    return listing


def _add_state(
    app: FastAPI,
    fleet: Fleet,
    peers: Peers,
    listing: Callable[[], views.AdapterList],
    not_ready_because: Callable[[], str | None],
) -> None:
    def common(catalog: Catalog) -> Json:
        return {
            "ready": not_ready_because() is None,
            "agents": [describe_agent(agent, fleet.live.get(agent)) for agent in catalog.agents],
            "problems": [vars(problem) for problem in catalog.problems],
        }

    @app.get("/admin/state")
    async def state() -> Response:
        catalog = listing().catalog
        in_full = [views.in_full(name, entry) for name, entry in catalog.adapters.items()]
        return _json(common(catalog) | {"adapters": in_full})

    @app.get("/admin/fleet")
    async def overview() -> Response:
        catalog = listing().catalog
        figures = {
            "notReadyBecause": not_ready_because(),
            "requiresKeys": catalog.access.requires_keys,
            "baseModels": list(catalog.base_models),
            "adapters": listing().counts,
            "overrides": sum(len(tiers.overrides) for tiers in catalog.tiers.values()),
        }
        return _json(common(catalog) | figures)

    @app.get("/admin/adapters")
    async def every_adapter(request: Request) -> Response:
        headers = {"etag": listing().etag, "cache-control": "no-store"}
        if request.headers.get("if-none-match") == listing().etag:
            return Response(status_code=304, headers=headers)
        return Response(listing().body, headers=headers, media_type="application/json")

    @app.get("/admin/adapters/{name:path}")
    async def one_adapter(name: str) -> Response:
        name = listing().names.require(name)
        entry = listing().catalog.adapters[name]
        sides = views.sides_of(name, entry)
        held = {"holdings": views.holdings(sides, fleet)}
        return _json(views.in_full(name, entry) | held | await traffic.by_side(peers, sides))


def _add_requests(app: FastAPI, peers: Peers, listing: Callable[[], views.AdapterList]) -> None:
    @app.get("/admin/traffic")
    async def over_time(since: Annotated[float, Query(allow_inf_nan=False)] = 0) -> Response:
        return _json(await traffic.over_time(peers, since))

    @app.get("/admin/requests")
    async def requests(
        show: Show = "recent",
        model: str | None = None,
        limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 50,
    ) -> Response:
        # An unknown name stands, since a deleted adapter's requests are still remembered.
        name = (listing().names.resolve(model) or model) if model else None
        return _json(await traffic.listed(peers, Listing(show, name, limit)))

    @app.get("/admin/requests/{request_id:path}")
    async def one_request(request_id: str) -> Response:
        return _json(await traffic.explained(peers, request_id))

    @app.post(PEER_PATH)
    async def own_share(request: Request) -> Response:
        try:
            found = peers.journal.answer(
                validator(Inquiry).validate_json(await _small_body(request))
            )
        except (ValueError, OverflowError):
            raise BadRequest("this route is for other routers") from None
        return Response(validator(Findings).dump_json(found), media_type="application/json")


async def _small_body(request: Request) -> bytes:
    body = b""
    async for part in request.stream():
        if len(body := body + part) > MAX_BODY_BYTES:
            raise BodyTooLarge(f"the body is larger than {format_size(MAX_BODY_BYTES)}")
    return body


def _json(content: object) -> Response:
    """FastAPI's own encoder takes ten times as long, and holds up every stream meanwhile."""
    return Response(
        to_json(content), media_type="application/json", headers={"cache-control": "no-store"}
    )
