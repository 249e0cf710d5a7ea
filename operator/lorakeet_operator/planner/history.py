"""The revisions that an adapter has served, and what its status says of a rollback."""

from dataclasses import replace

from lorakeet_core.errors import Failure, quoted
from lorakeet_core.protocol.adapter import PastRevision
from lorakeet_core.protocol.digests import short_digest
from lorakeet_operator.planner.model import Record, Revision, Rollout


def update_history(record: Record, limit: int, now: float) -> Record:
    """Return the record with its serving revision first in its history."""
    serving = record.serving
    history = record.history
    if serving is None or (not limit and not history):
        return record
    if history and history[0].digest == serving.digest:
        if _is_entry_of(history[0], serving) and history[0].secret == serving.secret:
            return record
        # Only a new revision shortens a history, since a lower limit may be a mistake.
        limit = len(history)
    time = next((past.time for past in history if _is_entry_of(past, serving)), now)
    others = (past for past in history if past.digest != serving.digest)
    return replace(record, history=(serving.as_past(time), *others)[:limit])


def _is_entry_of(past: PastRevision, revision: Revision) -> bool:
    return past.digest == revision.digest and revision.origin.has_version_of(past)


def digest_warning(
    field: str, revision: Revision, history: tuple[PastRevision, ...]
) -> Failure | None:
    """Return a warning if the digest in the spec's `field` keeps newer files from being served."""
    if (requested := revision.named_by) is None:
        return None
    origin = revision.origin
    if requested.has_version_of(origin):
        own = next((past for past in history if past.digest == revision.digest), None)
        later = (past for past in history if own and past.time > own.time)
        if not any(requested.has_version_of(past) for past in later):
            return None
    version = f" at version {quoted(origin.version)}" if origin.version else ""
    return Failure(
        "DigestOverrides",
        f"{field}.digest overrides a newer uri or version: revision "
        f"{short_digest(revision.digest)} answers, as read from {quoted(origin.uri, 300)}"
        f"{version}. Remove the digest to read {field}.uri",
    )


def explain_refusal(refusal: Failure, rollout: Rollout, record: Record) -> Failure:
    """Reword an agent's refusal of unexpected files with what only the history can tell."""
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
