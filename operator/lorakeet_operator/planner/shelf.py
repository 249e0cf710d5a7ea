"""Keeps the records of Adapters that have left the YAML files, in case that was an accident."""

from collections.abc import Mapping

from lorakeet_operator.planner.model import Origin, Record, Shelved, Wish

SHELF_SECONDS = 24 * 3600.0


def resume(shelved: Shelved, wish: Wish, record: Record | None, now: float) -> Record:
    """The record to go on from. With another source, the Adapter gets only its history back."""
    if _has_returned(shelved, wish):
        return shelved.record
    return record or Record(created=now, history=shelved.record.history)


def next_shelf(
    shelf: Mapping[str, Shelved],
    before: Mapping[str, Record],
    records: Mapping[str, Record],
    wishes: Mapping[str, Wish],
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


def _has_returned(shelved: Shelved, wish: Wish) -> bool:
    if wish.spec is None:
        return False
    origin = Origin.of(wish.spec.pool, wish.spec.source)
    record = shelved.record
    known = (record.stable.wish, record.serving.wish if record.serving else None)
    return any(each and each.has_source_of(origin) for each in known)
