"""The revisions that an adapter has served, the present one first."""

from dataclasses import replace

from lorakeet_core.adapter import PastRevision
from lorakeet_core.digests import short_digest
from lorakeet_core.errors import Failure, quoted
from lorakeet_operator.planner.model import Record, Revision, Rollout


def as_past(revision: Revision, time: float = 0.0) -> PastRevision:
    origin = revision.origin
    return PastRevision(revision.digest, origin.uri, origin.version, revision.secret, time)


def keep_history(record: Record, limit: int, now: float) -> Record:
    serving, history = record.serving, record.history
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
