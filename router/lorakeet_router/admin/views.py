"""Describes adapters and agents as the admin port's JSON."""

from dataclasses import fields
from datetime import UTC, datetime

from pydantic.alias_generators import to_camel

from lorakeet_core.config.settings import MAX_COUNT
from lorakeet_core.protocol.adapter import PastRevision
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress, CatalogEntry
from lorakeet_core.protocol.common import TIERS
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.state_stream import Gauges, Rates, RevisionState, TierStats
from lorakeet_core.types import Json
from lorakeet_router.fleet.directory import CANARY, STABLE
from lorakeet_router.fleet.fleet import Fleet

_RATES = {to_camel(rate.name): rate.name for rate in fields(Rates)}


def describe_adapter(name: str, entry: CatalogEntry) -> Json:
    status = entry.status
    return adapter_row(name, entry) | {
        "agents": status.agents,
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


def adapter_row(name: str, entry: CatalogEntry) -> Json:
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
        "aliases": entry.aliases,
        "pin": status.pin_state,
        "pinReason": status.pinned.reason,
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
    resident = [held for held in state.holdings.values() if held.level == "slot"] if state else []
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
        "rates": {key: getattr(gauges.rates, name) for key, name in _RATES.items()},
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
