"""Adapters, as the admin port shows them."""

from datetime import UTC, datetime
from functools import cached_property

from pydantic_core import to_json

from lorakeet_core.adapter import PastRevision
from lorakeet_core.block_keys import RevisionId
from lorakeet_core.catalog import Catalog, CatalogEntry
from lorakeet_router.admin.names import AdapterNames
from lorakeet_router.fleet import Fleet
from lorakeet_router.openai_api.replies import Json
from lorakeet_router.sides import CANARY, STABLE


class AdapterList:
    """One catalog's. A dashboard asks again and again, and there may be thousands."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.etag = f'"{catalog.stamp.term}-{catalog.stamp.sequence}"'

    @cached_property
    def body(self) -> bytes:
        return to_json({"adapters": [_row(*each) for each in self.catalog.adapters.items()]})

    @cached_property
    def names(self) -> AdapterNames:
        return AdapterNames(self.catalog)

    @cached_property
    def counts(self) -> Json:
        entries = self.catalog.adapters.values()
        return {
            "total": len(entries),
            "ready": sum(entry.status.ready.holds for entry in entries),
            "pinsUnmet": sum(entry.status.pin_state == "unmet" for entry in entries),
            "canaries": sum(entry.canary is not None for entry in entries),
        }


def in_full(name: str, entry: CatalogEntry) -> Json:
    status = entry.status
    return _row(name, entry) | {
        "agents": status.agents,
        "aliases": entry.aliases,
        "sharedWith": entry.shared_with,
        "history": list(map(_past, entry.history, status.history_copies)),
        "conditions": [
            {"type": kind, "status": str(c.holds), "reason": c.reason, "message": c.message}
            for kind, c in status.conditions.items()
        ],
    }


def sides_of(name: str, entry: CatalogEntry) -> dict[str, RevisionId]:
    digests = {STABLE: entry.status.revision, CANARY: entry.canary and entry.canary.revision}
    return {side: RevisionId(name, digest) for side, digest in digests.items() if digest}


def holdings(sides: dict[str, RevisionId], fleet: Fleet) -> list[Json]:
    return [
        {
            "agent": agent.name,
            "side": side,
            "level": held.level,
            "pinned": held.pinned,
            "inUse": held.level == "slot" and revision.name in state.gauges.in_use,
            "failure": held.failure and held.failure.message,
        }
        for side, revision in sides.items()
        for agent, state in sorted(fleet.live.items(), key=lambda each: each[0].name)
        if (held := state.holdings.get(revision))
    ]


def _row(name: str, entry: CatalogEntry) -> Json:
    status, canary = entry.status, entry.canary
    return {
        "name": name,
        "pool": entry.pool,
        "priority": entry.priority,
        "revision": status.revision,
        "ready": status.ready.holds,
        "reason": status.ready.reason,
        "message": status.notes,
        "pin": status.pin_state,
        "pinnedReplicas": status.pinned_replicas,
        "canary": canary and {"revision": canary.revision, "percent": canary.percent},
    }


def _past(past: PastRevision, copies: int) -> Json:
    return {
        "digest": past.digest,
        "uri": past.uri,
        "version": past.version,
        "time": datetime.fromtimestamp(past.time, UTC).isoformat(),
        "copies": copies,
    }
