"""An adapter's status. It says what agents report, not what they were told."""

from collections.abc import Mapping

from lorakeet_core.adapter import AdapterSpec, AdapterStatus, Condition
from lorakeet_core.digests import short_digest
from lorakeet_core.errors import Failure
from lorakeet_core.wire import Holding
from lorakeet_operator.planner.model import Agents, Record, Revision, Wish, revision_id
from lorakeet_operator.planner.rollout import tokenizer_refusal

# The reasons that pass by themselves.
_PENDING = {"NoAgents", "Resolving", "Placing", "Pinning"}


def describe(name: str, wish: Wish, record: Record, pools: Mapping[str, Agents]) -> AdapterStatus:
    serving = record.serving
    holdings = _holdings(name, record, serving, pools) if serving else {}
    stored_on = tuple(agent for agent, holding in holdings.items() if holding.level != "absent")
    pins = sum(holding.pinned for holding in holdings.values())
    obstacle = _obstacle(name, wish, record, pools, holdings)
    if stored_on and serving:
        answers = Condition(True, "Serving", f"revision {short_digest(serving.digest)} answers")
    else:
        answers = Condition(False, "NoRevision", "no agent has a revision of it")
    ready = Condition(True, "Ready")
    if obstacle:
        still = f"; {answers.message} meanwhile" if answers.holds else ""
        ready = Condition(False, obstacle.code, obstacle.message + still)
    return AdapterStatus(
        ready=ready,
        serving=answers,
        pinned=_pinned(record, pins),
        observed_generation=record.generation,
        revision=serving.digest if serving else None,
        agents=stored_on,
        pinned_replicas=pins,
        settled=ready.reason not in _PENDING,
    )


def _holdings(
    name: str, record: Record, revision: Revision, pools: Mapping[str, Agents]
) -> dict[str, Holding]:
    agents, wanted = pools.get(revision.origin.pool, {}), revision_id(name, revision)
    return {agent: agents[agent].holding(wanted) for agent in record.placement(revision).holders}


def _obstacle(
    name: str,
    wish: Wish,
    record: Record,
    pools: Mapping[str, Agents],
    serving: Mapping[str, Holding],
) -> Failure | None:
    """What keeps the current spec from being Ready."""
    spec = record.spec
    if wish.spec is None or spec is None:
        return Failure("InvalidSpec", wish.problem)
    if spec.pool not in pools:
        return Failure("UnknownPool", f"there is no pool {spec.pool}; pools: {', '.join(pools)}")
    if record.rollout and record.rollout.refusal:
        return record.rollout.refusal
    if not pools[spec.pool]:
        return Failure("NoAgents", f"no agent of pool {spec.pool} is up")
    if record.candidate:
        holdings = _holdings(name, record, record.candidate, pools)
        return _shortage(holdings, spec) or Failure("Placing", "agents are loading it")
    if record.rollout or not record.serving:
        return Failure("Resolving", "an agent is reading its source")
    # Once it has been Ready, an adapter stays so while replicas and pins move.
    was_ready = record.ready_generation == record.generation
    if refusal := tokenizer_refusal(record.serving, spec):
        return refusal
    if was_ready and any(holding.level != "absent" for holding in serving.values()):
        return None
    if shortage := _shortage(serving, spec):
        return shortage
    pins = (serving[agent] for agent in record.placement(record.serving).pins)
    if not all(holding.pinned or holding.failure for holding in pins):
        return Failure("Pinning", "agents are loading it into a slot")
    return None


def _shortage(holdings: Mapping[str, Holding], spec: AdapterSpec) -> Failure | None:
    absent = [holding for holding in holdings.values() if holding.level == "absent"]
    if len(holdings) - len(absent) >= min(spec.replicas, len(holdings)):
        return None
    if all(holding.failure for holding in absent):
        return absent[0].failure
    return Failure("Placing", "agents are copying its files")


def _pinned(record: Record, pins: int) -> Condition:
    if record.spec is None or not record.spec.pinned:
        return Condition(False, "NotRequested")
    if record.serving is None:
        return Condition(False, "NoRevision", "there is no revision to pin")
    if shortfall := record.placement(record.serving).shortfall:
        return Condition(False, shortfall.code, shortfall.message)
    if pins < record.spec.replicas:
        return Condition(False, "Pinning", f"{pins} of {record.spec.replicas} replicas are pinned")
    return Condition(True, "Pinned")
