"""Works out an adapter's status, from what agents report and not from what they were told."""

from collections.abc import Mapping
from dataclasses import dataclass

from lorakeet_core.config.base_models import NO_EFFECT
from lorakeet_core.errors import Failure
from lorakeet_core.protocol.adapter import SUSPENDED, AdapterSpec, AdapterStatus, Condition, Source
from lorakeet_core.protocol.digests import short_digest
from lorakeet_core.protocol.state_stream import RevisionState
from lorakeet_operator.planner.history import digest_warning, explain_refusal
from lorakeet_operator.planner.model import Agents, Record, Revision, Snapshot, Track
from lorakeet_operator.planner.policy import NamespacePolicy
from lorakeet_operator.planner.rollout import engine_refusal

# These reasons of `Ready` pass by themselves.
PENDING = {"NoAgents", "Resolving", "Placing", "Pinning", "Publishing"}
# These reasons of `Pinned` say why a pin was not granted.
PIN_SHORTFALLS = (
    "PinFailed",
    "Outranked",
    "TooLargeToPin",
    "NamespaceCap",
    "TooFewAgents",
    "NoAgents",
    "PinsDisabled",
)
_READY = Condition(True, "Ready")
_NOT_REQUESTED = Condition(False, "NotRequested")
_SUSPENDED = Condition(False, SUSPENDED, "it is suspended: remove spec.suspend to resume it")
_CANARY_IS_STABLE = Failure(
    "CanaryIsStable", "the canary has the stable side's files: a new version reads its source again"
)

Holdings = Mapping[str, RevisionState]
"""What each agent of a placement reports of one revision."""


@dataclass(slots=True)
class StatusBuilder:
    """Builds one adapter's status in one pass of the planner."""

    name: str
    record: Record
    pools: Mapping[str, Agents]
    policy: NamespacePolicy
    snapshot: Snapshot

    def build(self, refused_aliases: list[Failure]) -> AdapterStatus:
        record = self.record
        serving = record.serving
        spec = record.spec
        holdings = self._holdings(serving)
        stored_on = tuple([agent for agent, held in holdings.items() if held.level != "absent"])
        pinned_on = tuple([agent for agent, held in holdings.items() if held.pinned])
        denial = self.policy.revision_denial(serving) if serving else None
        answers = self._serving(denial, is_stored=bool(stored_on))
        blocker = self._blocker(denial, holdings)
        ready = _READY
        if record.is_suspended:
            ready = _ready_while_suspended(blocker)
        elif blocker:
            still = f"; {answers.message} meanwhile" if answers.holds else ""
            ready = Condition(False, blocker.code, blocker.message + still)
        elif warnings := self._warnings() + refused_aliases + _lone_copy(holdings):
            ready = Condition(True, warnings[0].code, "; ".join(w.message for w in warnings))
        return AdapterStatus(
            ready=ready,
            serving=answers,
            pinned=_pinned(record, None if denial else serving, holdings),
            observed_generation=self.snapshot.adapters[self.name].generation or record.generation,
            revision=serving.digest if serving and not denial else None,
            agents=stored_on,
            # A pin that is moving is on two agents for a moment.
            pinned_replicas=min(len(pinned_on), spec.replicas if spec else 1),
            settled=blocker is None or blocker.code not in PENDING,
            priority=self.policy.priority(spec),
            pinned_agents=pinned_on,
            canary_revision=self._live_canary() if record.has_canary else None,
            history_copies=self._history_copies(),
            device_bytes=(serving.footprint.bytes or None)
            if serving and serving.footprint
            else None,
            activated=serving is not None and serving.is_activated,
        )

    def _serving(self, denial: Failure | None, *, is_stored: bool) -> Condition:
        serving = self.record.serving
        if self.record.is_suspended:
            return _SUSPENDED
        if denial:
            return Condition(False, denial.code, denial.message)
        if serving and is_stored:
            return Condition(True, "Serving", f"revision {short_digest(serving.digest)} answers")
        if serving and not self.pools.get(serving.origin.pool):
            waiting = f"its requests wait for an agent of pool {serving.origin.pool}"
            return Condition(False, "NoAgents", waiting)
        return Condition(False, "NoRevision", "no agent has a revision of it")

    def _blocker(self, denial: Failure | None, holdings: Holdings) -> Failure | None:
        """Return what keeps the adapter from being Ready, or None if nothing does."""
        record = self.record
        desired = self.snapshot.adapters[self.name]
        if desired.spec is None or (spec := record.spec) is None:
            return Failure("InvalidSpec", desired.problem)
        if record.rollout:
            denial = self.policy.source_denial(spec.pool, spec.source.uri)
        blocker = denial or self._track_blocker(spec, record.stable, holdings)
        if spec.canary and not blocker:
            blocker = self._canary_blocker(spec, spec.canary.source)
        if blocker and blocker.code == "Placing" and (record.candidate or record.canary.candidate):
            return self.snapshot.save_failure or blocker
        return blocker

    def _canary_blocker(self, spec: AdapterSpec, source: Source) -> Failure | None:
        track = self.record.canary
        if track.rollout or not track.serving:
            denial = self.policy.source_denial(spec.pool, source.uri)
        else:
            denial = self.policy.revision_denial(track.serving)
        blocker = denial or self._track_blocker(spec, track, self._holdings(track.serving))
        return _of_canary(blocker) if blocker else None

    def _track_blocker(self, spec: AdapterSpec, track: Track, serving: Holdings) -> Failure | None:
        record = self.record
        if track.rollout and track.rollout.refusal:
            return explain_refusal(track.rollout.refusal, track.rollout, record)
        if not self.pools[spec.pool]:
            down = f"no agent of pool {spec.pool} is up"
            cause = self.snapshot.start_failures.get(spec.pool)
            return Failure("NoAgents", f"{down}: {cause}" if cause else down)
        if track.candidate:
            holdings = self._holdings(track.candidate)
            refusal = engine_refusal(holdings.values()) or _too_few_copies(holdings, spec)
            return refusal or Failure("Placing", "agents are loading it")
        if track.rollout or not track.serving:
            return Failure("Resolving", "an agent is reading its source")
        if refusal := track.serving.tokenizer_refusal(spec):
            return refusal
        if track.serving.tokenizer == "adapter":
            # The pool's model may have changed since the source was read.
            for holding in serving.values():
                if holding.tokenizer_failure:
                    return holding.tokenizer_failure
        # Once it has been Ready, an adapter stays so while replicas and pins move.
        was_ready = record.ready_generation == record.generation
        if was_ready and any(holding.level != "absent" for holding in serving.values()):
            return None
        if shortage := _too_few_copies(serving, spec):
            return shortage
        pins = () if track is record.canary else record.placement(track.serving).pins
        if not all(serving[agent].pinned or serving[agent].failure for agent in pins):
            return Failure("Pinning", "agents are loading it into a slot")
        return None

    def _warnings(self) -> list[Failure]:
        """Return what the owner of a Ready adapter should know."""
        spec = self.record.spec
        serving = self.record.serving
        assert spec and serving  # An adapter that lacks either has a blocker.
        history = self.record.history
        base_warning = self.policy.base_warning(serving)
        warnings = [digest_warning("source", serving, history)] if serving.named_by else []
        if serving.has_no_effect:
            warnings.append(NO_EFFECT)
        if canary := self.record.canary.serving:
            warnings.append(digest_warning("canary.source", canary, history))
            if canary.digest == serving.digest:
                warnings.append(_CANARY_IS_STABLE)
            elif canary.has_no_effect:
                warnings.append(_of_canary(NO_EFFECT))
            if (warning := self.policy.base_warning(canary)) and warning != base_warning:
                warnings.append(_of_canary(warning))
        if (priority := self.policy.priority(spec)) < spec.priority:
            capped = f"its priority of {spec.priority} counts as {priority}, the namespace's cap"
            warnings.append(Failure("PriorityCapped", capped))
        return list(filter(None, (*warnings, base_warning)))

    def _history_copies(self) -> tuple[int, ...]:
        stores = [
            self.pools[pool][agent].copies
            for pool, placement in self.record.placements.items()
            for agent in placement.agents
        ]
        return tuple([sum([s.get(past.digest, 0) for s in stores]) for past in self.record.history])

    def _live_canary(self) -> str | None:
        """Return the canary's digest. One that is denied or lost gives up its share of traffic."""
        canary = self.record.canary.serving
        if not canary or not self.record.serving or self.policy.revision_denial(canary):
            return None
        holdings = self._holdings(canary).values()
        return canary.digest if any(not holding.failure for holding in holdings) else None

    def _holdings(self, revision: Revision | None) -> Holdings:
        if revision is None:
            return {}
        agents = self.pools.get(revision.origin.pool, {})
        key = revision.id(self.name)
        return {name: agents[name].holding(key) for name in self.record.placement(revision).agents}


def _ready_while_suspended(blocker: Failure | None) -> Condition:
    """Also say what would keep it from being Ready, since it may be mended while suspended."""
    if blocker is None:
        return _SUSPENDED
    if blocker.code == "InvalidSpec":  # The edit that was meant to resume it may be the bad one.
        return Condition(False, blocker.code, f"{blocker.message}; it stays suspended meanwhile")
    return Condition(False, SUSPENDED, f"{_SUSPENDED.message}. Besides, {blocker.message}")


def _of_canary(failure: Failure) -> Failure:
    return Failure(failure.code, f"canary: {failure.message}")


def _lone_copy(holdings: Holdings) -> list[Failure]:
    failed = [(agent, held.failure) for agent, held in holdings.items() if held.failure]
    if not failed or len(holdings) - len(failed) > 1:
        return []
    agent, failure = failed[0]
    return [Failure(_READY.reason, f"only one agent keeps it: on {agent}, {failure.message}")]


def _too_few_copies(holdings: Holdings, spec: AdapterSpec) -> Failure | None:
    if not holdings:
        return Failure("NoAgents", f"every agent of pool {spec.pool} is stopping")
    absent = [holding for holding in holdings.values() if holding.level == "absent"]
    if len(holdings) - len(absent) >= min(spec.replicas, len(holdings)):
        return None
    if all(holding.failure for holding in absent):
        return absent[0].failure
    return Failure("Placing", "agents are copying its files")


def _pinned(record: Record, serving: Revision | None, holdings: Holdings) -> Condition:
    if record.spec is None or not record.spec.pinned:
        return _NOT_REQUESTED
    if record.is_suspended:
        return _SUSPENDED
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
