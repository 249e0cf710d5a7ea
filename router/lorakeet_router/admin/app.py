"""The admin port's routes. docs/guides/dashboard.md says what each returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.responses import RedirectResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from lorakeet_core.errors import BadRequest, BodyTooLarge, Unauthorized
from lorakeet_core.protocol.catalog import Catalog
from lorakeet_core.quantities import format_size
from lorakeet_core.types import Json
from lorakeet_core.validation import validator
from lorakeet_router.admin import views
from lorakeet_router.admin.auth import AdminAuth
from lorakeet_router.admin.settings import Operator, change_settings, describe_settings
from lorakeet_router.admin.traffic import PEER_PATH, Traffic
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.http.errors import new_app
from lorakeet_router.telemetry.observer import RequestObserver
from lorakeet_router.telemetry.request_history import HistoryQuery, HistoryResult, Listing, Show
from lorakeet_router.telemetry.scrape import render

FOLDER = Path(__file__).parent.with_name("ui")
KEY_HEADER = b"x-lorakeet-api-key"
MAX_BODY_BYTES = 64 * 1024
MAX_LISTED = 200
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
) -> FastAPI:
    guard = replace(guard, requires_keys=lambda: fleet.directory.catalog.access.requires_keys)
    traffic = Traffic(fleet, observer.history, guard.token)
    newest_index = views.AdapterIndex(Catalog())
    app = new_app()
    app.router.dependencies.append(Depends(guard.for_reading))
    _add_pages(app)
    app.add_route("/admin/chat", _Playground(generation, guard), ["POST"])  # type: ignore[arg-type]

    def index() -> views.AdapterIndex:
        nonlocal newest_index
        if fleet.catalog and fleet.catalog is not newest_index.catalog:
            newest_index = views.AdapterIndex(fleet.catalog)
        return newest_index

    def common_state(catalog: Catalog) -> Json:
        return {
            "ready": not_ready_because() is None,
            "agents": [views.describe_agent(a, fleet.live.get(a)) for a in catalog.agents],
            "problems": [vars(problem) for problem in catalog.problems],
        }

    @app.get("/admin/state")
    async def state() -> Response:
        catalog = index().catalog
        adapters = [views.describe_adapter(name, entry) for name, entry in catalog.adapters.items()]
        return _json(common_state(catalog) | {"adapters": adapters})

    @app.get("/admin/fleet")
    async def overview() -> Response:
        catalog = index().catalog
        figures = {
            "notReadyBecause": not_ready_because(),
            "requiresKeys": catalog.access.requires_keys,
            "baseModels": list(catalog.base_models),
            "adapters": index().counts,
            "overrides": sum(len(tiers.overrides) for tiers in catalog.tiers.values()),
        }
        return _json(common_state(catalog) | figures)

    @app.get("/admin/adapters")
    async def list_adapters(request: Request) -> Response:
        headers = {"etag": index().etag, "cache-control": "no-store"}
        if request.headers.get("if-none-match") == index().etag:
            return Response(status_code=304, headers=headers)
        return Response(index().body, headers=headers, media_type="application/json")

    @app.get("/admin/adapters/{name:path}")
    async def get_adapter(name: str) -> Response:
        name = index().require(name)
        entry = index().catalog.adapters[name]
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
            result = observer.history.answer(query)
        except (ValueError, OverflowError):
            raise BadRequest("this route is for other routers") from None
        return Response(validator(HistoryResult).dump_json(result), media_type="application/json")

    @app.get("/admin/settings")
    async def get_settings() -> Response:
        return _json(describe_settings(fleet))

    @app.patch("/admin/settings/{pool}", dependencies=[Depends(guard.for_changing)])
    async def patch_settings(pool: str, request: Request) -> Response:
        await change_settings(pool, await _small_body(request), fleet, operator)
        return _json(describe_settings(fleet))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await render(observer.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/admin/targets")
    async def scrape_targets() -> Response:
        agents = index().catalog.agents
        return _json([{"targets": [a.url.removeprefix("http://") for a in agents if a.url]}])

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


def _json(content: object) -> Response:
    """Encode a reply. FastAPI's encoder takes ten times as long, and holds up every stream."""
    headers = {"cache-control": "no-store"}
    return Response(to_json(content), media_type="application/json", headers=headers)
