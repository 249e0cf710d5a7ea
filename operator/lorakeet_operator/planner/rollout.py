"""From a changed source to a switch of revision. The old one serves until the new one can."""
# MERGED What an edit of an Adapter asks for: to read a source, or to recall a revision it has had.

import zlib
from collections.abc import Container, Iterable
from dataclasses import replace

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.adapter import AdapterSpec, PastRevision, Source
from lorakeet_core.protocol.state_stream import Resolution, RevisionState
from lorakeet_operator.planner.history import as_past
from lorakeet_operator.planner.model import (
    NO_TRACK,
    Agents,
    DesiredAdapter,
    Origin,
    Placement,
    Record,
    Revision,
    Rollout,
    Track,
    revision_id,
    secret_name,
)
from lorakeet_operator.planner.policy import NamespacePolicy

_ENGINE_REFUSALS = ("EngineRefused", "KillsAgents")


def follow_resolution(
    name: str,
    track: Track,
    spec: AdapterSpec,
    source: Source,
    agents: Agents,
    holders: Container[str],
    rules: NamespacePolicy,
) -> Track:
    """Have one agent get and check the files, and note what it found."""
    if (rollout := track.rollout) is None:
        return track
    if track.candidate is None and agents:
        resolver = _resolver(name, rollout, agents, holders)
        if resolver != rollout.resolver:
            rollout = replace(rollout, resolver=resolver)
        reports = agents[resolver].resolutions
        fallback = rollout.fallback(source)
        if fallback and (found := reports.get(fallback.order)) and found.digest:
            rollout = fallback
        if found := reports.get(rollout.order):
            rollout = _take_resolution(rollout, found)
    if rollout.revision:
        refusal = rules.bar_revision(rollout.revision) or tokenizer_refusal(rollout.revision, spec)
        rollout = rollout if refusal == rollout.refusal else replace(rollout, refusal=refusal)
    return track if rollout == track.rollout else replace(track, rollout=rollout)


def _resolver(name: str, rollout: Rollout, agents: Agents, holders: Container[str]) -> str:
    if rollout.resolver and rollout.resolver in agents:
        return rollout.resolver
    digest = rollout.recall.digest if rollout.recall else ""
    able = [agent for agent, state in agents.items() if state.copies.get(digest)] or list(agents)
    # On any other agent the first copy would be a spare one, which may go before it is passed on.
    choice = [agent for agent in able if agent in holders] or able
    return choice[zlib.crc32(name.encode()) % len(choice)]


def _take_resolution(rollout: Rollout, found: Resolution) -> Rollout:
    refusal = found.failure
    # The agent checks this too, but only the operator may release weights.
    if found.digest and rollout.first_digest not in (None, found.digest):
        refusal = Failure("SourceChanged", "its files are not those that this version first had")
    if refusal and refusal.code == "SourceChanged" and (rollout.is_final or rollout.revision):
        return rollout  # What was wrong with the first files is still the cause.
    first_digest = rollout.first_digest or found.first_digest
    rollout = replace(rollout, first_digest=first_digest, is_final=found.is_final)
    if refusal or not found.digest:
        return replace(rollout, revision=None, refusal=refusal)
    wish = rollout.origin
    past = rollout.recall
    read = past or wish
    revision = Revision(
        found.digest,
        Origin(wish.pool, read.uri, read.version),
        found.own_tokenizer,
        found.tokenizer_failure,
        found.base_model,
        named_by=wish if wish.digest else None,
        secret=rollout.secret,
    )
    return replace(rollout, revision=revision, refusal=None)


def halt_rollout(track: Track) -> Track:
    """Back to its start, where it stays for as long as the source may not be read."""
    if (rollout := track.rollout) is None:
        return track
    refusal = rollout.refusal if rollout.is_final else None
    return replace(track, rollout=replace(rollout, resolver=None, revision=None, refusal=refusal))


def warmers(
    name: str, record: Record, candidate: Revision, agents: Agents, engine: str
) -> tuple[str, ...]:
    """The agents that load a candidate into a slot before it takes traffic."""
    placement = record.placement(candidate)
    pins = placement.pins if candidate is record.candidate else ()
    if engine != "vllm" or not record.serving:
        return pins
    # vLLM judges an adapter only when it loads it, so one agent must try before a switch.
    key = revision_id(name, candidate)
    holdings = {agent: agents[agent].holding(key) for agent in placement.holders}
    able = [agent for agent, held in holdings.items() if not held.failure or engine_refusal([held])]
    return pins if any(agent in able for agent in pins) else (*pins, *able[:1])


def is_placed(
    name: str,
    candidate: Revision,
    placement: Placement,
    agents: Agents,
    history: Iterable[str],
    warming: Container[str],
) -> bool:
    """Each holder has had its try, at the history too, and each that is to load it has done so."""
    stored = False
    for agent in placement.holders:
        holding = agents[agent].holding(revision_id(name, candidate))
        if engine_refusal([holding]):
            return False
        if holding.failure:
            continue
        if holding.level == "absent" or (agent in warming and not holding.warmed):
            return False
        if not all(digest in agents[agent].copies for digest in history):
            return False
        stored = True
    return stored


def engine_refusal(holdings: Iterable[RevisionState]) -> Failure | None:
    """It shows only in a slot, so a copy on another agent's disk is no sign of a sound revision."""
    failures = (holding.failure for holding in holdings if holding.failure)
    return next((failure for failure in failures if failure.code in _ENGINE_REFUSALS), None)


def follow_spec(track: Track, spec: AdapterSpec, source: Source) -> Track:
    """A spec for a new source leaves the old revision with the tokenizer and Secret that it had."""
    serving = track.serving
    secret = secret_name(source)
    if not serving or (serving.tokenizer, serving.secret) == (spec.tokenizer, secret):
        return track
    if serving.wish != (origin := Origin.of(spec.pool, source)):
        return track
    followed = replace(
        serving,
        tokenizer=serving.tokenizer if tokenizer_refusal(serving, spec) else spec.tokenizer,
        secret=secret if origin.uri == serving.origin.uri else serving.secret,
    )
    return track if followed == serving else replace(track, serving=followed)


def tokenizer_refusal(revision: Revision, spec: AdapterSpec) -> Failure | None:
    return revision.tokenizer_failure if spec.tokenizer == "adapter" else None


def take_wish(name: str, wish: DesiredAdapter, record: Record | None, now: float) -> Record:
    """Start a rollout if a source has changed, or drop one if it has changed back."""
    if record is None or record.uid != wish.uid:
        record = Record(created=wish.created or now, file=wish.file, uid=wish.uid)
    if wish.file != record.file:
        record = replace(record, file=wish.file)
    if (spec := wish.spec) is None:
        return record
    is_same = spec is record.spec or spec == record.spec
    if is_same and wish.generation in (None, record.generation):
        return record
    generation = wish.generation or record.generation + 1
    order = order_id(name, generation, wish.uid or repr(now))
    stable = record.stable
    canary = record.canary
    history = record.history
    new_stable = _aim(stable, spec.pool, spec.source, order, canary, history)
    new_stable = _hold_to_version(new_stable, stable.wish, history)
    if spec.canary:
        source = spec.canary.source
        # Beside a stable side that a digest holds, the bare uri means what is there now.
        other = (
            NO_TRACK if any(r.named_by for r in stable.revisions) and not source.digest else stable
        )
        canary = _aim(canary, spec.pool, source, f"{order}@canary", other, history)
    return replace(record.with_stable(new_stable), spec=spec, generation=generation, canary=canary)


def order_id(name: str, generation: int, uid: str) -> str:
    """The uid tells this order from one for a deleted adapter of the same name."""
    return f"{name}@{generation}@{uid}"


def follow_canary(record: Record) -> Record:
    """Set its share, or end it."""
    canary = record.canary
    spec = record.spec
    if spec is None:
        return record
    if spec.canary:
        percent = spec.canary.percent
        if canary.rollout:  # A higher share is meant for the new canary, not for the last.
            percent = min(percent, record.canary_percent)
        return (
            record if percent == record.canary_percent else replace(record, canary_percent=percent)
        )
    # One that is being promoted keeps its conversations until the switch.
    rollout = record.rollout
    promoted = rollout.wanted_digest if rollout and not rollout.refusal else None
    if canary.serving and canary.serving.digest == promoted:
        return replace(record, canary=Track(canary.serving)) if canary.rollout else record
    return replace(record, canary=NO_TRACK, canary_percent=0)


def _aim(
    track: Track,
    pool: str,
    source: Source,
    order: str,
    other: Track,
    history: tuple[PastRevision, ...],
) -> Track:
    origin = Origin.of(pool, source)
    rollout = track.rollout
    if track.serving and track.serving.wish == origin:
        return Track(track.serving)
    if not rollout or rollout.origin != origin:
        rollout = Rollout(origin, order, recall=_known_files(origin, track, other, history))
        rollout = _inherit_first_read(rollout, track, other)
    past = rollout.recall
    secret = past.secret if past and past.uri != origin.uri else secret_name(source)
    revision = rollout.revision and replace(rollout.revision, secret=secret)
    return Track(track.serving, replace(rollout, secret=secret, revision=revision))


def _known_files(
    origin: Origin, track: Track, other: Track, history: tuple[PastRevision, ...]
) -> PastRevision | None:
    """A rollback, a change of pool and a promotion all keep files whose source may have changed."""
    last = track.rollout
    if last and last.origin.has_source_of(origin) and (last.recall or not last.revision):
        return last.recall
    if origin.digest:
        known = (*map(as_past, (*track.revisions, *other.revisions)), *history)
        past = next((past for past in known if past.digest == origin.digest), None)
        return None if past and _asks_for_new_files(origin, track.wish, past) else past
    moving = (r for r in track.revisions if r.wish.has_source_of(origin))
    crossing = (r for r in other.revisions if r.origin.has_source_of(origin))
    return next(map(as_past, (*moving, *crossing)), None)


def _asks_for_new_files(origin: Origin, before: Origin | None, named: PastRevision) -> bool:
    """A new version under the same digest is a deploy, which succeeds only if the two agree."""
    if before is None or before.digest != origin.digest:
        return False
    return not (origin.has_version_of(before) or origin.has_version_of(named))


def _inherit_first_read(rollout: Rollout, *tracks: Track) -> Rollout:
    """Neither a change of pool nor a promotion puts a later upload in place of a refused one."""
    for last in (track.rollout for track in tracks if track.rollout and not rollout.recall):
        if last.origin.has_source_of(rollout.origin):
            if last.is_final and not last.first_digest:
                return replace(rollout, refusal=last.refusal, is_final=True)
            return replace(rollout, first_digest=last.first_digest)
    return rollout


def _hold_to_version(
    track: Track, before: Origin | None, history: tuple[PastRevision, ...]
) -> Track:
    """Going back to a version, as a reverted commit does, must not serve a later one's files."""
    rollout = track.rollout
    if rollout is None or rollout.recall or rollout.origin.digest or not rollout.origin.version:
        return track
    past = next(filter(rollout.origin.has_version_of, history), None)
    if past is None or (before and before.has_version_of(past)):
        return track
    return replace(track, rollout=replace(rollout, first_digest=past.digest))
