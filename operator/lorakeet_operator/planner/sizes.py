"""What revisions take of a device. Only agents can tell, and the record keeps what they last said.

So a size is known while agents restart, and to the next operator.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from lorakeet_core.protocol.footprint import ONE_SLOT, Footprint
from lorakeet_core.quantities import format_size
from lorakeet_operator.planner.model import Agents, Record, Revision, Track

_Report = tuple[Footprint, bool, str | None]
"""A revision's `footprint`, `is_activated` and `sized_by`."""


class SizeReports:
    """What the live agents of each pool report of the files that they have checked."""

    def __init__(self, pools: Mapping[str, Agents]) -> None:
        self._epochs = {state.epoch for agents in pools.values() for state in agents.values()}
        self._reports = defaultdict(dict, {pool: _gather(own) for pool, own in pools.items()})

    def apply(self, record: Record) -> Record:
        """Return the record with the size of each revision that an agent reports."""
        for revision in record.revisions:
            if self._sized(revision) is not revision:
                record = record.with_stable(self._sized_track(record.stable))
                if record.has_canary:
                    return replace(record, canary=self._sized_track(record.canary))
                break
        return record

    def _sized_track(self, track: Track) -> Track:
        rollout = track.rollout
        if rollout and track.candidate:
            rollout = replace(rollout, revision=self._sized(track.candidate))
        return Track(self._sized(track.serving) if track.serving else None, rollout)

    def _sized(self, revision: Revision) -> Revision:
        known = revision.footprint
        report = self._reports[revision.origin.pool].get(revision.digest)
        if report is None or report == (known, revision.is_activated, revision.sized_by):
            return revision
        footprint, is_activated, sized_by = report
        # If the larger size went with that agent's copy, a pin would move there and back for ever.
        if known and footprint <= known and revision.sized_by in self._epochs:
            return revision
        return replace(revision, footprint=footprint, is_activated=is_activated, sized_by=sized_by)


def _gather(agents: Agents) -> dict[str, _Report]:
    """Return a report for each digest. Where agents disagree, the largest size counts."""
    reports: dict[str, _Report] = {}
    reporters: dict[str, str] = {}
    for state in agents.values():
        # The size of a fixed slot says nothing of the adapter, and changes with `maxRank`.
        counts_sizes = state.info.counts_sizes
        for held in state.holdings.values():
            if held.vocab_size is None:
                continue
            digest = held.id.digest
            size = held.footprint if counts_sizes else ONE_SLOT
            other = reports.get(digest)
            if other is None or size > other[0]:
                reports[digest] = size, bool(held.invocation), state.epoch if other else None
                reporters[digest] = state.epoch
            elif size < other[0]:
                reports[digest] = other[0], other[1], reporters[digest]
    return reports


def why_too_large(need: Footprint, pin_room: Footprint) -> str:
    """Say what an adapter takes, what pins may take, and which setting gives them more."""
    if pin_room.extras_bytes < min(need.extras_bytes, pin_room.bytes):
        return (
            f"its trained embeddings and other extras take {format_size(need.extras_bytes)}, and "
            f"those of an agent's pins may take {format_size(pin_room.extras_bytes)}. Raise the "
            "pool's adapters.deviceSize on a CPU, or lower its kv.device.size on a GPU"
        )
    return (
        f"it takes {format_size(need.bytes)}, and an agent's pins may take "
        f"{format_size(pin_room.usable_bytes(need))}. Raise the pool's adapters.deviceSize"
    )
