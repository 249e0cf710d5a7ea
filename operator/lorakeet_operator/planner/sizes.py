"""What revisions take of a device. Only agents can tell, and the record keeps what they last said.

So a size is known while agents restart, and to the next operator.
"""

from collections import defaultdict
from collections.abc import Collection, Container
from dataclasses import replace
from typing import NamedTuple

from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.footprint import ONE_SLOT, Footprint
from lorakeet_core.protocol.state_stream import RevisionState
from lorakeet_core.quantities import format_size
from lorakeet_operator.planner.model import Record, Revision, Track

_Report = tuple[Footprint, bool, str | None]
"""A revision's `footprint`, `is_activated` and `sized_by`."""
_Files = tuple[str, str]
"""A pool and a digest."""


class _Measure(NamedTuple):
    agent: str
    epoch: str
    footprint: Footprint
    is_activated: bool


class SizeReports:
    """What the live agents of each pool report of the files that they have checked."""

    def __init__(self, epochs: Container[str]) -> None:
        self._epochs = epochs
        # Adapters may share files, so an agent may report one measure many times.
        self._measures: dict[_Files, dict[_Measure, int]] = defaultdict(dict)
        self._reports: dict[_Files, _Report] = {}
        self._stale: set[_Files] = set()

    def replace(
        self,
        agent: AgentAddress,
        state: AgentState,
        old: RevisionState | None,
        new: RevisionState | None,
    ) -> None:
        """Note that one of an agent's holdings has changed. It counts after `settle`."""
        for held, step in ((old, -1), (new, 1)):
            if held is None or held.vocab_size is None:
                continue
            # The size of a fixed slot says nothing of the adapter, and changes with `maxRank`.
            size = held.footprint if state.info.counts_sizes else ONE_SLOT
            measure = _Measure(agent.name, state.epoch, size, bool(held.invocation))
            files = agent.pool, held.id.digest
            counts = self._measures[files]
            if count := counts.pop(measure, 0) + step:
                counts[measure] = count
            self._stale.add(files)

    def settle(self) -> set[str]:
        """Bring the reports up to date, and return the digests whose report has changed."""
        changed = set()
        for files in self._stale:
            before = self._reports.pop(files, None)
            if measures := self._measures[files]:
                self._reports[files] = _largest(measures)
            else:
                del self._measures[files]
            if self._reports.get(files) != before:
                changed.add(files[1])
        self._stale = set()
        return changed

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
        report = self._reports.get((revision.origin.pool, revision.digest))
        if report is None or report == (known, revision.is_activated, revision.sized_by):
            return revision
        footprint, is_activated, sized_by = report
        # If the larger size went with that agent's copy, a pin would move there and back for ever.
        if known and footprint <= known and revision.sized_by in self._epochs:
            return revision
        return replace(revision, footprint=footprint, is_activated=is_activated, sized_by=sized_by)


def _largest(measures: Collection[_Measure]) -> _Report:
    """Where agents disagree, the largest size counts, as the first of them by name reports it."""
    largest = max(sorted(measures), key=lambda measure: measure.footprint)
    is_agreed = all(measure.footprint == largest.footprint for measure in measures)
    return largest.footprint, largest.is_activated, None if is_agreed else largest.epoch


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
