"""The revisions that an adapter has served, the present one first."""
# MERGED Keeps the records of Adapters that have left the YAML files, in case that was an accident.

from collections.abc import Mapping
from dataclasses import replace

from lorakeet_core.errors import Failure, quoted
from lorakeet_core.protocol.adapter import PastRevision
from lorakeet_core.protocol.digests import short_digest
from lorakeet_operator.planner.model import (
    DesiredAdapter,
    Origin,
    Record,
    Revision,
    Rollout,
    Shelved,
)

SHELF_SECONDS = 24 * 3600.0


def as_past(revision: Revision, time: float = 0.0) -> PastRevision:
    origin = revision.origin
    return PastRevision(revision.digest, origin.uri, origin.version, revision.secret, time)


def keep_history(record: Record, limit: int, now: float) -> Record:
    serving = record.serving
    history = record.history
    if serving is None or (not limit and not history):
        return record
    if history and history[0].digest == serving.digest:
        if _is_entry_of(history[0], serving) and history[0].secret == serving.secret:
            return record
        # Only a new revision shortens it, since a lower limit may be a slip in the settings.
        limit = len(history)
    time = next((past.time for past in history if _is_entry_of(past, serving)), now)
    others = (past for past in history if past.digest != serving.digest)
    return replace(record, history=(as_past(serving, time), *others)[:limit])


def override_notice(
    field: str, revision: Revision, history: tuple[PastRevision, ...]
) -> Failure | None:
    """Said while a digest keeps newer files from being served."""
    if (wish := revision.named_by) is None:
        return None
    origin = revision.origin
    if wish.has_version_of(origin):
        own = next((past for past in history if past.digest == revision.digest), None)
        later = (past for past in history if own and past.time > own.time)
        if not any(wish.has_version_of(past) for past in later):
            return None
    version = f" at version {quoted(origin.version)}" if origin.version else ""
    return Failure(
        "DigestOverrides",
        f"{field}.digest overrides a newer uri or version: revision "
        f"{short_digest(revision.digest)} answers, as read from {quoted(origin.uri, 300)}"
        f"{version}. Remove the digest to read {field}.uri",
    )


def explain_refusal(refusal: Failure, rollout: Rollout, record: Record) -> Failure:
    """An agent knows only that the files are not those of its order, and not why that matters."""
    known = {past.digest for past in record.history} | {each.digest for each in record.revisions}
    origin = rollout.origin
    if refusal.code == "DigestMismatch" and origin.digest and origin.digest in known:
        return Failure(
            "DigestOverrides",
            f"the new uri or version is not deployed, since its digest still names revision "
            f"{short_digest(origin.digest)}. Remove the digest, or set that of the new files",
        )
    if refusal.code == "SourceChanged" and rollout.first_digest in known:
        return Failure(
            "VersionReused",
            f"version {quoted(origin.version)} has served other files than its uri has now. Set "
            f"the digest {rollout.first_digest} to roll back, or a new version for the new files",
        )
    return refusal


def _is_entry_of(past: PastRevision, revision: Revision) -> bool:
    origin = revision.origin
    return (past.digest, past.uri, past.version) == (revision.digest, origin.uri, origin.version)


def resume(shelved: Shelved, wish: DesiredAdapter, record: Record | None, now: float) -> Record:
    """The record to go on from. With another source, the Adapter gets only its history back."""
    if _has_returned(shelved, wish):
        return shelved.record
    return record or Record(created=now, history=shelved.record.history)


def next_shelf(
    shelf: Mapping[str, Shelved],
    before: Mapping[str, Record],
    records: Mapping[str, Record],
    wishes: Mapping[str, DesiredAdapter],
    now: float,
) -> dict[str, Shelved]:
    kept = {name: each for name, each in shelf.items() if now - each.since < SHELF_SECONDS}
    for name in kept.keys() & records.keys():
        if records[name].serving or _has_returned(kept[name], wishes[name]):
            del kept[name]
    departed = {name: Shelved(before[name], now) for name in before.keys() - records.keys()}
    # A namesake that never served does not take the place of one that did.
    return departed | {
        n: each for n, each in kept.items() if each.record.serving or n not in departed
    }


def shelved_digests(shelf: Mapping[str, Shelved]) -> tuple[str, ...]:
    digests: set[str] = set()
    for shelved in shelf.values():
        digests.update(shelved.record.kept_digests)
        digests.update(revision.digest for revision in shelved.record.revisions)
    return tuple(sorted(digests))


def _has_returned(shelved: Shelved, wish: DesiredAdapter) -> bool:
    if wish.spec is None:
        return False
    origin = Origin.of(wish.spec.pool, wish.spec.source)
    record = shelved.record
    known = (record.stable.wish, record.serving.wish if record.serving else None)
    return any(each and each.has_source_of(origin) for each in known)
