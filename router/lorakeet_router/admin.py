"""The admin port: what the fleet holds, and metrics."""

import hmac
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from lorakeet_core.adapter import PastRevision
from lorakeet_core.catalog import AgentAddress, Catalog, CatalogEntry
from lorakeet_core.errors import Unauthorized
from lorakeet_core.wire import TIERS, Gauges, TierStats
from lorakeet_router.fleet import Fleet
from lorakeet_router.metrics import Metrics
from lorakeet_router.tenants.callers import bearer_of
from lorakeet_router.web import new_app


def admin_app(
    fleet: Fleet, metrics: Metrics, not_ready_because: Callable[[], str | None], token: str | None
) -> FastAPI:
    async def guard(request: Request) -> None:
        offered = bearer_of(dict(request.scope["headers"]).get(b"authorization"))
        if token is not None and not hmac.compare_digest(offered, token.encode()):
            raise Unauthorized("the admin port needs its token, as `Authorization: Bearer TOKEN`")

    app = new_app()
    app.router.dependencies.append(Depends(guard))

    @app.get("/admin/state")
    async def state() -> JSONResponse:
        catalog = fleet.catalog or Catalog()
        # FastAPI's own encoder takes ten times as long, and holds up every stream meanwhile.
        return JSONResponse(
            {
                "ready": not_ready_because() is None,
                "adapters": [_adapter(name, entry) for name, entry in catalog.adapters.items()],
                "agents": [_agent(agent, fleet) for agent in catalog.agents],
                "problems": [vars(problem) for problem in catalog.problems],
            }
        )

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _adapter(name: str, entry: CatalogEntry) -> dict[str, Any]:
    status = entry.status
    conditions = {"Ready": status.ready, "Serving": status.serving, "Pinned": status.pinned}
    return {
        "name": name,
        "pool": entry.pool,
        "priority": entry.priority,
        "revision": status.revision,
        "ready": status.ready.holds,
        "agents": status.agents,
        "pinnedReplicas": status.pinned_replicas,
        "message": status.notes,
        "canary": entry.canary
        and {"revision": entry.canary.revision, "percent": entry.canary.percent},
        "history": list(map(_past, entry.history, status.history_copies)),
        "conditions": [
            {"type": kind, "status": str(c.holds), "reason": c.reason, "message": c.message}
            for kind, c in conditions.items()
        ],
    }


def _past(past: PastRevision, copies: int) -> dict[str, Any]:
    return {
        "digest": past.digest,
        "uri": past.uri,
        "version": past.version,
        "time": datetime.fromtimestamp(past.time, UTC).isoformat(),
        "copies": copies,
    }


def _agent(agent: AgentAddress, fleet: Fleet) -> dict[str, Any]:
    state = fleet.live.get(agent)
    gauges = state.gauges if state else Gauges()
    resident = [state.holdings[revision] for revision in state.resident] if state else []
    return {
        "name": agent.name,
        "pool": agent.pool,
        "ready": state is not None,
        "pid": state.info.pid if state else None,
        "slots": state.info.slots if state else 0,
        "resident": sorted(holding.id.name for holding in resident),
        "pinned": sorted(holding.id.name for holding in resident if holding.pinned),
        "spareSlots": gauges.spare_slots,
        "running": gauges.running,
        "waiting": gauges.waiting,
        "tiers": {tier: _tier(gauges.tiers.get(tier, TierStats())) for tier in TIERS},
    }


def _tier(stats: TierStats) -> dict[str, Any]:
    return {
        "bytes": stats.bytes,
        "hitTokens": stats.hit_tokens,
        "writtenBytes": stats.written_bytes,
        "dropped": stats.dropped,
        "size": stats.size,
        "spills": stats.spills,
        "readBytes": stats.read_bytes,
        "drops": stats.drops,
        "faults": stats.faults,
        "failing": stats.failing,
        "heldBytes": stats.held_bytes,
    }
