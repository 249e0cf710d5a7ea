"""The steps of a rollout: an edit starts it, an agent resolves it, and placement completes it.

The old revision serves until the new one can. Only an edit releases new files: a rollback, a
promotion and a change of pool recall files that the adapter has had, and read no source.
"""

import zlib
from collections.abc import Container, Iterable
from dataclasses import replace

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.adapter import AdapterSpec, PastRevision, Source
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.state_stream import AgentInfo, Resolution, RevisionState
from lorakeet_operator.planner.model import (
    NO_TRACK,
    Agents,
    DesiredAdapter,
    Origin,
    Record,
    Revision,
    Rollout,
    Track,
    secret_name,
)

_ENGINE_REFUSALS = ("EngineRefused", "KillsAgents")

History = tuple[PastRevision, ...]


def apply_edit(name: str, desired: DesiredAdapter, record: Record | None, now: float) -> Record:
    """Start a rollout if a source has changed, or drop one if it has changed back."""
    if record is None or record.uid != desired.uid:
        record = Record(created=desired.created or now, file=desired.file, uid=desired.uid)
    if desired.file != record.file:
        record = replace(record, file=desired.file)
    if (spec := desired.spec) is None:
        return record
    is_same = spec is record.spec or spec == record.spec
    if is_same and desired.generation in (None, record.generation):
        return record
    generation = desired.generation or record.generation + 1
    request_id = resolve_request_id(name, generation, desired.uid or repr(now))
    stable = record.stable
    canary = record.canary
    history = record.history
    new_stable = _retarget(stable, spec.pool, spec.source, request_id, canary, history)
    new_stable = _hold_to_version(new_stable, stable.requested, history)
    if spec.canary:
        source = spec.canary.source
        # Beside a stable track that a digest holds, the bare uri means what is there now.
        is_held = any(revision.named_by for revision in stable.revisions)
        other = NO_TRACK if is_held and not source.digest else stable
        canary = _retarget(canary, spec.pool, source, f"{request_id}@canary", other, history)
    record = record.with_stable(new_stable)
    return replace(
        record, spec=spec, generation=generation, canary=canary, is_suspended=spec.suspend
    )


def resolve_request_id(name: str, generation: int, uid: str) -> str:
    # The uid tells this request from one for a deleted adapter of the same name.
    return f"{name}@{generation}@{uid}"


def _retarget(
    track: Track, pool: str, source: Source, request_id: str, other: Track, history: History
) -> Track:
    """Return the track with the rollout that the source calls for, if it calls for one."""
    origin = Origin.of(pool, source)
    rollout = track.rollout
    if track.serving and track.serving.requested == origin:
        return Track(track.serving)
    if not rollout or rollout.origin != origin:
        rollout = Rollout(origin, request_id, recall=_known_files(origin, track, other, history))
        rollout = _inherit_first_read(rollout, track, other)
    past = rollout.recall
    secret = past.secret if past and past.uri != origin.uri else secret_name(source)
    revision = replace(rollout.revision, secret=secret) if rollout.revision else None
    return Track(track.serving, replace(rollout, secret=secret, revision=revision))


def _known_files(
    origin: Origin, track: Track, other: Track, history: History
) -> PastRevision | None:
    """Return the files to recall for a rollback, a change of pool or a promotion, or else None."""
    last = track.rollout
    if last and last.origin.has_source_of(origin) and (last.recall or not last.revision):
        return last.recall
    if origin.digest:
        known = (*(r.as_past() for r in (*track.revisions, *other.revisions)), *history)
        past = next((past for past in known if past.digest == origin.digest), None)
        return None if past and _asks_for_new_files(origin, track.requested, past) else past
    moving = (r for r in track.revisions if r.requested.has_source_of(origin))
    crossing = (r for r in other.revisions if r.origin.has_source_of(origin))
    return next((r.as_past() for r in (*moving, *crossing)), None)


def _asks_for_new_files(origin: Origin, before: Origin | None, named: PastRevision) -> bool:
    # A new version under the same digest is a deploy, which succeeds only if the two agree.
    if before is None or before.digest != origin.digest:
        return False
    return not (origin.has_version_of(before) or origin.has_version_of(named))


def _inherit_first_read(rollout: Rollout, *tracks: Track) -> Rollout:
    """Keep a promotion or a change of pool from serving a later upload after refused files."""
    for last in (track.rollout for track in tracks if track.rollout and not rollout.recall):
        if last.origin.has_source_of(rollout.origin):
            if last.is_final and not last.first_digest:
                return replace(rollout, refusal=last.refusal, is_final=True)
            return replace(rollout, first_digest=last.first_digest)
    return rollout


def _hold_to_version(track: Track, before: Origin | None, history: History) -> Track:
    """Keep a return to an old version, as by a reverted commit, from serving later files."""
    rollout = track.rollout
    if rollout is None or rollout.recall or rollout.origin.digest or not rollout.origin.version:
        return track
    past = next(filter(rollout.origin.has_version_of, history), None)
    if past is None or (before and before.has_version_of(past)):
        return track
    return replace(track, rollout=replace(rollout, first_digest=past.digest))


def sync_serving(track: Track, spec: AdapterSpec, source: Source) -> Track:
    """Give the serving revision the spec's tokenizer and Secret, if the spec still asks for it."""
    serving = track.serving
    secret = secret_name(source)
    if not serving or (serving.tokenizer, serving.secret) == (spec.tokenizer, secret):
        return track
    if serving.requested != (origin := Origin.of(spec.pool, source)):
        return track
    synced = replace(
        serving,
        tokenizer=serving.tokenizer if serving.tokenizer_refusal(spec) else spec.tokenizer,
        secret=secret if origin.uri == serving.origin.uri else serving.secret,
    )
    return track if synced == serving else replace(track, serving=synced)


def sync_canary(record: Record) -> Record:
    """Give the canary the spec's share of traffic, or end it if the spec has none."""
    canary = record.canary
    if (spec := record.spec) is None:
        return record
    if spec.canary:
        percent = spec.canary.percent
        if canary.rollout:  # A higher share is meant for the new canary, not for the last.
            percent = min(percent, record.canary_percent)
        if percent == record.canary_percent:
            return record
        return replace(record, canary_percent=percent)
    # A canary that is being promoted keeps its conversations until the switch.
    rollout = record.rollout
    promoted = rollout.wanted_digest if rollout and not rollout.refusal else None
    if canary.serving and canary.serving.digest == promoted:
        return replace(record, canary=Track(canary.serving)) if canary.rollout else record
    return replace(record, canary=NO_TRACK, canary_percent=0)


def halt(rollout: Rollout) -> Rollout:
    """Put a rollout back to its start, where it stays for as long as its source is denied."""
    refusal = rollout.refusal if rollout.is_final else None
    return replace(rollout, resolver=None, revision=None, refusal=refusal)


def resolve(
    name: str, rollout: Rollout, source: Source, agents: Agents, holders: Container[str]
) -> Rollout:
    """Choose the agent that gets and checks the files, and take in what it has reported."""
    resolver = rollout.resolver
    if resolver is None or resolver not in agents:
        resolver = _choose_resolver(name, rollout, agents, holders)
        rollout = replace(rollout, resolver=resolver)
    reports = agents[resolver].resolutions
    fallback = rollout.fallback(source)
    if fallback and (found := reports.get(fallback.order)) and found.digest:
        rollout = fallback
    found = reports.get(rollout.order)
    return _apply_resolution(rollout, found) if found else rollout


def _choose_resolver(name: str, rollout: Rollout, agents: Agents, holders: Container[str]) -> str:
    # An agent that has answered the last leader need not read again.
    if answered := [agent for agent, state in agents.items() if rollout.order in state.resolutions]:
        return answered[0]
    digest = rollout.recall.digest if rollout.recall else ""
    able = [agent for agent, state in agents.items() if state.copies.get(digest)] or list(agents)
    # On any other agent the first copy would be a spare one, which may go before it is passed on.
    choice = [agent for agent in able if agent in holders] or able
    return _spread(name, choice)


def _spread(name: str, agents: list[str]) -> str:
    """Choose the same agent for an adapter in every pass, and other agents for other adapters."""
    return agents[zlib.crc32(name.encode()) % len(agents)]


def _apply_resolution(rollout: Rollout, found: Resolution) -> Rollout:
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
    requested = rollout.origin
    read = rollout.recall or requested
    revision = Revision(
        found.digest,
        Origin(requested.pool, read.uri, read.version),
        found.own_tokenizer,
        found.tokenizer_failure,
        found.base_model,
        named_by=requested if requested.digest else None,
        secret=rollout.secret,
        has_no_effect=found.has_no_effect,
    )
    return replace(rollout, revision=revision, refusal=None)


def agents_to_warm(
    name: str, record: Record, candidate: Revision, agents: Agents, engine: str
) -> tuple[str, ...]:
    """Return the agents that load a candidate into a slot before it takes traffic."""
    pins = pins_to_take_over(record, candidate)
    if size := candidate.footprint:
        # One that may never fit beside the pins is loaded after the switch, as a pin.
        pins = tuple(agent for agent in pins if size.fits_in(_unpinned_room(agents[agent].info)))
    if engine != "vllm":
        return pins
    # vLLM judges an adapter only when it loads it, so one agent must try before a switch.
    holders = record.placement(candidate).holders
    holdings = {agent: agents[agent].holding(candidate.id(name)) for agent in holders}
    able = [agent for agent, held in holdings.items() if not held.failure or engine_refusal([held])]
    if not able or any(agent in able for agent in pins):
        return pins
    tried = [a for a in able if holdings[a].warmed or holdings[a].failure]
    # A resolver has the files already, so it can try them while the others are copying.
    resolvers = [rollout.resolver for rollout in record.rollouts if rollout.revision is candidate]
    return *pins, _spread(name, tried or [agent for agent in able if agent in resolvers] or able)


def _unpinned_room(info: AgentInfo) -> Footprint:
    return info.room_for_adapters.minus(info.room_for_pins)


def pins_to_take_over(record: Record, candidate: Revision) -> tuple[str, ...]:
    return record.placement(candidate).pins if candidate is record.candidate else ()


def is_placed(
    name: str, record: Record, candidate: Revision, agents: Agents, engine: str, history: list[str]
) -> bool:
    """Return whether each holder has tried to store a candidate and `history`, and to warm it."""
    warming = agents_to_warm(name, record, candidate, agents, engine)
    stored = False
    for agent in record.placement(candidate).holders:
        holding = agents[agent].holding(candidate.id(name))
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
    """Return any failure that shows only in a slot, which a copy on a disk does not disprove."""
    failures = (holding.failure for holding in holdings if holding.failure)
    return next((failure for failure in failures if failure.code in _ENGINE_REFUSALS), None)
