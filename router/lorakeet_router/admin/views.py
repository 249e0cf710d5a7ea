"""Describes adapters and agents as the admin port's JSON."""

import difflib
from collections import defaultdict
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cached_property

from pydantic.alias_generators import to_camel
from pydantic_core import to_json

from lorakeet_core.config.settings import MAX_COUNT
from lorakeet_core.errors import NotFound, quoted
from lorakeet_core.names import DEFAULT_NAMESPACE
from lorakeet_core.protocol.adapter import PastRevision
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress, Catalog, CatalogEntry
from lorakeet_core.protocol.common import TIERS
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.state_stream import Gauges, RevisionState, TierStats
from lorakeet_core.types import Json
from lorakeet_router.fleet.directory import CANARY, STABLE
from lorakeet_router.fleet.fleet import Fleet

# Comparing a misspelt name with more adapters than this would hold up every stream.
MAX_COMPARED = 200


class AdapterIndex:
    """What the admin port derives from one catalog. It is cached, since a dashboard polls it."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.etag = f'"{catalog.stamp.term}-{catalog.stamp.sequence}"'

    @cached_property
    def body(self) -> bytes:
        return to_json({"adapters": [_row(*each) for each in self.catalog.adapters.items()]})

    @cached_property
    def counts(self) -> Json:
        entries = self.catalog.adapters.values()
        return {
            "total": len(entries),
            "ready": sum(entry.status.ready.holds for entry in entries),
            "pinsUnmet": sum(entry.status.pin_state == "unmet" for entry in entries),
            "canaries": sum(entry.canary is not None for entry in entries),
        }

    @cached_property
    def _meanings(self) -> dict[str, dict[str, str]]:
        """Map each short name or alias, and then each namespace, to an adapter's full name."""
        meanings: dict[str, dict[str, str]] = defaultdict(dict)
        for name, entry in self.catalog.adapters.items():
            namespace, _, short = name.partition("/")
            for each in (short, *entry.aliases):
                meanings[each][namespace] = name
        return meanings

    def resolve(self, name: str) -> str | None:
        """Return the adapter for a name, a `namespace/alias`, or an alias in the default one."""
        if name in self.catalog.adapters:
            return name
        namespace, _, short = name.partition("/")
        own = self._meanings.get(short, {}).get(namespace)
        return own or self._meanings.get(name, {}).get(DEFAULT_NAMESPACE)

    def require(self, name: str) -> str:
        if found := self.resolve(name):
            return found
        hint = f" (did you mean {near!r}?)" if (near := self._nearest(name)) else ""
        raise NotFound(f"there is no adapter {quoted(name)}{hint}")

    def _nearest(self, name: str) -> str | None:
        """Find a similar name, ignoring the namespace, which makes all short names look alike."""
        namespace, _, short = name.partition("/")
        close = [each for each in (short, name) if each in self._meanings]
        if not close and len(self.catalog.adapters) <= MAX_COMPARED:
            close = difflib.get_close_matches((short or name)[:100], self._meanings, 1, 0.65)
        if not close:
            return None
        meanings = self._meanings[close[0]]
        return meanings.get(namespace) or min(meanings.values())


def describe_adapter(name: str, entry: CatalogEntry) -> Json:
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
    status = entry.status
    canary = entry.canary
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
        "deviceBytes": status.device_bytes,
        "activated": status.activated,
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


def describe_agent(agent: AgentAddress, state: AgentState | None) -> Json:
    gauges = state.gauges if state else Gauges()
    resident = [state.holdings[revision] for revision in state.resident] if state else []
    resident.sort(key=lambda holding: (holding.id.name, not holding.pinned))
    counts_sizes = state is not None and state.info.counts_sizes
    return {
        "name": agent.name,
        "pool": agent.pool,
        "ready": state is not None,
        "leaving": gauges.leaving,
        "pid": state.info.pid if state else None,
        "slots": state.info.slots if state else 0,
        "maxPinned": state.info.max_pinned if state else 0,
        "maxSeqs": state.info.max_seqs if state else 0,
        "fixedSlots": not (state and counts_sizes and state.info.slots >= MAX_COUNT),
        "adapterMemory": _adapter_memory(state, resident) if state and counts_sizes else None,
        "resident": [holding.id.name for holding in resident],
        "residentBytes": [held.footprint.bytes if counts_sizes else None for held in resident],
        "pinned": [holding.id.name for holding in resident if holding.pinned],
        "activated": [holding.id.name for holding in resident if holding.invocation],
        "inUse": sorted(gauges.in_use),
        "spareSlots": gauges.spare_slots,
        "running": gauges.running,
        "waiting": gauges.waiting,
        "stepTokens": state.info.step_tokens if state else 0,
        "rates": {to_camel(name): seconds for name, seconds in asdict(gauges.rates).items()},
        "noTiersBecause": state.info.no_tiers_because if state else None,
        "tiers": {tier: _tier(tier, gauges) for tier in TIERS},
    }


def _adapter_memory(state: AgentState, resident: list[RevisionState]) -> Json:
    names_in_use = set(state.gauges.in_use)
    taken = Footprint.total(held.footprint for held in resident)
    pinned = Footprint.total(held.footprint for held in resident if held.pinned)
    in_use = sum(h.footprint.bytes for h in resident if h.id.name in names_in_use and not h.pinned)
    size = state.info.room_for_adapters.usable_bytes(taken)
    return {
        "size": size,
        "pinSize": state.info.room_for_pins.usable_bytes(pinned) if state.info.max_pinned else 0,
        "pinned": pinned.bytes,
        "inUse": in_use,
        "idle": taken.bytes - pinned.bytes - in_use,
        "free": size - taken.bytes,
    }


def _tier(name: str, gauges: Gauges) -> Json:
    stats = gauges.tiers.get(name, TierStats())
    return {
        "bytes": stats.bytes,
        "hitTokens": stats.hit_tokens,
        "savedSeconds": _saved_seconds(stats, gauges.rates.prefill_token),
        "writtenBytes": stats.written_bytes,
        "budgetLeft": stats.budget_left,
        "dropped": stats.dropped,
        "size": stats.size,
        "spills": stats.spills,
        "readBytes": stats.read_bytes,
        "drops": stats.drops,
        "faults": stats.faults,
        "failing": stats.failing,
        "heldBytes": stats.held_bytes,
        "restoreToken": stats.restore_token,
        "blockBytes": stats.block_bytes,
    }


def _saved_seconds(stats: TierStats, prefill_token: float) -> float:
    """Return the prefill time that a tier has saved, which is negative if it cost more."""
    return stats.hit_tokens * prefill_token - (stats.restore_seconds or 0.0)
