"""Keeps the records of Adapters that have left the YAML files, in case that was an accident."""

from collections.abc import Iterable, Mapping

from lorakeet_operator.planner.model import DesiredAdapter, Origin, Record, Snapshot, Tombstone

TOMBSTONE_SECONDS = 24 * 3600.0


def resume(deleted: Record, desired: DesiredAdapter, record: Record | None, now: float) -> Record:
    """Return the record of an Adapter that is back. With another source, only its history is."""
    if _has_same_source(deleted, desired):
        return deleted
    return record or Record(created=now, history=deleted.history)


def next_tombstones(
    snapshot: Snapshot, records: Mapping[str, Record], gone: Iterable[str], now: float
) -> dict[str, Tombstone]:
    """Return the tombstones after a pass. `gone` names at least the Adapters that it has lost."""
    if snapshot.tombstones is None:
        return {}
    kept = {n: t for n, t in snapshot.tombstones.items() if now - t.since < TOMBSTONE_SECONDS}
    for name in kept.keys() & records.keys():
        if records[name].serving or _has_same_source(kept[name].record, snapshot.adapters[name]):
            del kept[name]
    deleted = {n: Tombstone(snapshot.records[n], now) for n in gone if n in snapshot.records}
    # A later Adapter of the same name does not replace the tombstone of one that served.
    return deleted | {n: t for n, t in kept.items() if t.record.serving or n not in deleted}


def tombstone_digests(tombstones: Mapping[str, Tombstone]) -> tuple[str, ...]:
    digests: set[str] = set()
    for tombstone in tombstones.values():
        digests.update(tombstone.record.kept_digests)
        digests.update(revision.digest for revision in tombstone.record.revisions)
    return tuple(sorted(digests))


def _has_same_source(deleted: Record, desired: DesiredAdapter) -> bool:
    if desired.spec is None:
        return False
    origin = Origin.of(desired.spec.pool, desired.spec.source)
    known = (deleted.stable.requested, deleted.serving.requested if deleted.serving else None)
    return any(each and each.has_source_of(origin) for each in known)
