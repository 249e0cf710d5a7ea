"""What an edit of an Adapter asks for: to read a source, or to recall a revision it has had."""

from dataclasses import replace

from lorakeet_core.adapter import PastRevision, Source
from lorakeet_operator.planner.history import as_past
from lorakeet_operator.planner.model import (
    NO_TRACK,
    Origin,
    Record,
    Rollout,
    Track,
    Wish,
    secret_name,
)


def take_wish(name: str, wish: Wish, record: Record | None, now: float) -> Record:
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
    stable, canary, history = record.stable, record.canary, record.history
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
    canary, spec = record.canary, record.spec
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
    origin, rollout = Origin.of(pool, source), track.rollout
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
