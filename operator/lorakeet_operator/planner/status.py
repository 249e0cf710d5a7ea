"""An adapter's status. It says what agents report, not what they were told."""

from collections.abc import Mapping

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.adapter import AdapterSpec, AdapterStatus, Condition, Source
from lorakeet_core.protocol.digests import short_digest
from lorakeet_core.protocol.state_stream import RevisionState
from lorakeet_operator.planner.history import explain_refusal, override_notice
from lorakeet_operator.planner.model import (
    Agents,
    DesiredAdapter,
    Record,
    Revision,
    Track,
    revision_id,
)
from lorakeet_operator.planner.policy import NamespacePolicy
from lorakeet_operator.planner.rollout import engine_refusal, tokenizer_refusal

# The reasons that pass by themselves.
PENDING = {"NoAgents", "Resolving", "Placing", "Pinning", "Publishing"}
_READY = Condition(True, "Ready")
_NOT_REQUESTED = Condition(False, "NotRequested")


def describe(
    name: str,
    wish: DesiredAdapter,
    record: Record,
    pools: Mapping[str, Agents],
    rules: NamespacePolicy,
    lost_aliases: list[Failure],
    save_failure: Failure | None,
) -> AdapterStatus:
    serving = record.serving
    spec = record.spec
    holdings = _holdings(name, record, serving, pools) if serving else {}
    stored_on = tuple([agent for agent, holding in holdings.items() if holding.level != "absent"])
    pinned_on = tuple([agent for agent, holding in holdings.items() if holding.pinned])
    barred = rules.bar_revision(serving) if serving else None
    if barred:
        answers = Condition(False, barred.code, barred.message)
    elif stored_on and serving:
        answers = Condition(True, "Serving", f"revision {short_digest(serving.digest)} answers")
    else:
        answers = Condition(False, "NoRevision", "no agent has a revision of it")
    if wish.spec is None or spec is None:
        obstacle: Failure | None = Failure("InvalidSpec", wish.problem)
    else:
        obstacle = rules.bar(spec.pool, spec.source.uri) if record.rollout else barred
        obstacle = obstacle or _obstacle(name, spec, record, record.stable, pools, holdings)
        if spec.canary and not obstacle:
            obstacle = _canary_obstacle(name, spec, spec.canary.source, record, pools, rules)
    if obstacle and obstacle.code == "Placing" and (record.candidate or record.canary.candidate):
        obstacle = save_failure or obstacle
    priority = rules.priority(spec)
    ready = _READY
    if obstacle:
        still = f"; {answers.message} meanwhile" if answers.holds else ""
        ready = Condition(False, obstacle.code, obstacle.message + still)
    elif (
        spec
        and serving
        and (
            caveats := _caveats(spec, record, serving, rules) + lost_aliases + _lone_copy(holdings)
        )
    ):
        ready = Condition(True, caveats[0].code, "; ".join(caveat.message for caveat in caveats))
    return AdapterStatus(
        ready=ready,
        serving=answers,
        pinned=_pinned(record, None if barred else serving, holdings),
        observed_generation=wish.generation or record.generation,
        revision=serving.digest if serving and not barred else None,
        agents=stored_on,
        # A pin that is moving is on two agents for a moment.
        pinned_replicas=min(len(pinned_on), spec.replicas if spec else 1),
        settled=ready.reason not in PENDING,
        priority=priority,
        pinned_agents=pinned_on,
        canary_revision=_live_canary(name, record, pools, rules) if record.has_canary else None,
        history_copies=_history_copies(record, pools),
    )


def _caveats(
    spec: AdapterSpec, record: Record, serving: Revision, rules: NamespacePolicy
) -> list[Failure]:
    caveats = []
    if serving.named_by and (notice := override_notice("source", serving, record.history)):
        caveats.append(notice)
    if canary := record.canary.serving:
        if notice := override_notice("canary.source", canary, record.history):
            caveats.append(notice)
        if canary.digest == serving.digest:
            same = "the canary has the stable side's files: a new version reads its source again"
            caveats.append(Failure("CanaryIsStable", same))
        if (warning := rules.base_warning(canary)) and warning != rules.base_warning(serving):
            caveats.append(_of_canary(warning))
    if (priority := rules.priority(spec)) < spec.priority:
        capped = f"its priority of {spec.priority} counts as {priority}, the namespace's cap"
        caveats.append(Failure("PriorityCapped", capped))
    if warning := rules.base_warning(serving):
        caveats.append(warning)
    return caveats


def _lone_copy(holdings: Mapping[str, RevisionState]) -> list[Failure]:
    failed = [(agent, held.failure) for agent, held in holdings.items() if held.failure]
    if not failed or len(holdings) - len(failed) > 1:
        return []
    agent, failure = failed[0]
    return [Failure(_READY.reason, f"only one agent keeps it: on {agent}, {failure.message}")]


def _history_copies(record: Record, pools: Mapping[str, Agents]) -> tuple[int, ...]:
    stores = [
        pools[pool][agent].copies
        for pool, placement in record.placements.items()
        for agent in placement.agents
    ]
    return tuple([sum([store.get(p.digest, 0) for store in stores]) for p in record.history])


def _live_canary(
    name: str, record: Record, pools: Mapping[str, Agents], rules: NamespacePolicy
) -> str | None:
    """One that is barred or lost leaves its share to the stable revision."""
    if not (canary := record.canary.serving) or not record.serving or rules.bar_revision(canary):
        return None
    holdings = _holdings(name, record, canary, pools).values()
    return canary.digest if any(not holding.failure for holding in holdings) else None


def _canary_obstacle(
    name: str,
    spec: AdapterSpec,
    source: Source,
    record: Record,
    pools: Mapping[str, Agents],
    rules: NamespacePolicy,
) -> Failure | None:
    track = record.canary
    holdings = _holdings(name, record, track.serving, pools) if track.serving else {}
    if track.rollout or not track.serving:
        obstacle = rules.bar(spec.pool, source.uri)
    else:
        obstacle = rules.bar_revision(track.serving)
    obstacle = obstacle or _obstacle(name, spec, record, track, pools, holdings)
    return obstacle and _of_canary(obstacle)


def _of_canary(failure: Failure) -> Failure:
    return Failure(failure.code, f"canary: {failure.message}")


def _holdings(
    name: str, record: Record, revision: Revision, pools: Mapping[str, Agents]
) -> dict[str, RevisionState]:
    agents = pools.get(revision.origin.pool, {})
    wanted = revision_id(name, revision)
    return {agent: agents[agent].holding(wanted) for agent in record.placement(revision).agents}


def _obstacle(
    name: str,
    spec: AdapterSpec,
    record: Record,
    track: Track,
    pools: Mapping[str, Agents],
    serving: Mapping[str, RevisionState],
) -> Failure | None:
    """What keeps an allowed spec from being Ready."""
    if track.rollout and track.rollout.refusal:
        return explain_refusal(track.rollout.refusal, track.rollout, record)
    if not pools[spec.pool]:
        return Failure("NoAgents", f"no agent of pool {spec.pool} is up")
    if track.candidate:
        holdings = _holdings(name, record, track.candidate, pools)
        refusal = engine_refusal(holdings.values()) or _shortage(holdings, spec)
        return refusal or Failure("Placing", "agents are loading it")
    if track.rollout or not track.serving:
        return Failure("Resolving", "an agent is reading its source")
    # Once it has been Ready, an adapter stays so while replicas and pins move.
    was_ready = record.ready_generation == record.generation
    if refusal := tokenizer_refusal(track.serving, spec):
        return refusal
    if track.serving.tokenizer == "adapter":
        # The pool's model may have changed since the source was read.
        for holding in serving.values():
            if holding.tokenizer_failure:
                return holding.tokenizer_failure
    if was_ready and any(holding.level != "absent" for holding in serving.values()):
        return None
    if shortage := _shortage(serving, spec):
        return shortage
    if track is record.canary:
        return None
    pins = (serving[agent] for agent in record.placement(track.serving).pins)
    if not all(holding.pinned or holding.failure for holding in pins):
        return Failure("Pinning", "agents are loading it into a slot")
    return None


def _shortage(holdings: Mapping[str, RevisionState], spec: AdapterSpec) -> Failure | None:
    if not holdings:
        return Failure("NoAgents", f"every agent of pool {spec.pool} is stopping")
    absent = [holding for holding in holdings.values() if holding.level == "absent"]
    if len(holdings) - len(absent) >= min(spec.replicas, len(holdings)):
        return None
    if all(holding.failure for holding in absent):
        return absent[0].failure
    return Failure("Placing", "agents are copying its files")


def _pinned(
    record: Record, serving: Revision | None, holdings: Mapping[str, RevisionState]
) -> Condition:
    if record.spec is None or not record.spec.pinned:
        return _NOT_REQUESTED
    if serving is None:
        return Condition(False, "NoRevision", "there is no revision to pin")
    placement = record.placement(serving)
    if placement.shortfall:
        return Condition(False, placement.shortfall.code, placement.shortfall.message)
    pins = sum(holding.pinned for holding in holdings.values())
    if pins >= record.spec.replicas:
        return Condition(True, "Pinned")
    progress = f"{pins} of {record.spec.replicas} replicas are pinned"
    for agent in placement.holders:
        if not placement.pins and (failure := holdings[agent].failure):
            return Condition(False, "PinFailed", f"{progress}: on {agent}, {failure.message}")
    return Condition(False, "Pinning", progress)
