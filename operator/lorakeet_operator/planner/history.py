"""The revisions that an adapter has served, the present one first."""

from dataclasses import replace

from lorakeet_core.adapter import PastRevision
from lorakeet_core.digests import short_digest
from lorakeet_core.errors import Failure, quoted
from lorakeet_operator.planner.model import Record, Revision


def as_past(revision: Revision, time: float = 0.0) -> PastRevision:
    origin = revision.origin
    return PastRevision(revision.digest, origin.uri, origin.version, revision.secret, time)


def keep_history(record: Record, limit: int, now: float) -> Record:
    serving, history = record.serving, record.history
    if serving is None or (not limit and not history):
        return record
    if history and len(history) <= limit:
        head = history[0]
        if _is_entry_of(head, serving) and head.secret == serving.secret:
            return record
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
    if (wish.uri, wish.version) == (origin.uri, origin.version):
        own = next((past for past in history if past.digest == revision.digest), None)
        later = (past for past in history if own and past.time > own.time)
        if not any((past.uri, past.version) == (wish.uri, wish.version) for past in later):
            return None
    version = f" at version {quoted(origin.version)}" if origin.version else ""
    return Failure(
        "DigestOverrides",
        f"{field}.digest overrides a newer uri or version: revision "
        f"{short_digest(revision.digest)} answers, as read from {quoted(origin.uri, 300)}"
        f"{version}. Remove the digest to read {field}.uri",
    )


def _is_entry_of(past: PastRevision, revision: Revision) -> bool:
    origin = revision.origin
    return (past.digest, past.uri, past.version) == (revision.digest, origin.uri, origin.version)
