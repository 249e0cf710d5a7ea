"""Agents, as the admin port shows them."""

from pydantic.alias_generators import to_camel

from lorakeet_core.agent_state import AgentState
from lorakeet_core.catalog import AgentAddress
from lorakeet_core.wire import DEVICE, TIERS, Gauges, TierStats
from lorakeet_router.openai_api.replies import Json


def describe_agent(agent: AgentAddress, state: AgentState | None) -> Json:
    gauges = state.gauges if state else Gauges()
    resident = [state.holdings[revision] for revision in state.resident] if state else []
    return {
        "name": agent.name,
        "pool": agent.pool,
        "ready": state is not None,
        "leaving": gauges.leaving,
        "pid": state.info.pid if state else None,
        "slots": state.info.slots if state else 0,
        "maxPinned": state.info.max_pinned if state else 0,
        "maxSeqs": state.info.max_seqs if state else 0,
        "resident": sorted(holding.id.name for holding in resident),
        "pinned": sorted(holding.id.name for holding in resident if holding.pinned),
        "inUse": sorted(gauges.in_use),
        "spareSlots": gauges.spare_slots,
        "running": gauges.running,
        "waiting": gauges.waiting,
        "stepTokens": state.info.step_tokens if state else 0,
        "rates": {to_camel(name): seconds for name, seconds in vars(gauges.rates).items()},
        "tiers": {tier: _tier(tier, gauges) for tier in TIERS},
    }


def _tier(name: str, gauges: Gauges) -> Json:
    stats = gauges.tiers.get(name, TierStats())
    return {
        "bytes": stats.bytes,
        "hitTokens": stats.hit_tokens,
        "savedSeconds": _saved_seconds(name, stats, gauges.rates.prefill_token),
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


def _saved_seconds(name: str, stats: TierStats, prefill_token: float) -> float:
    """Below 0 for a tier that costs time."""
    if name == DEVICE or stats.restore_seconds is not None:
        return stats.hit_tokens * prefill_token - (stats.restore_seconds or 0.0)
    # An older agent tells only its present rate, and only of a tier that it would read.
    rate = stats.restore_token
    return 0.0 if rate is None else stats.hit_tokens * (prefill_token - rate)
