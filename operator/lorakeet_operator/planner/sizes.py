"""What revisions take of a device. Only agents can tell, and the record keeps what they last said.

So a size is known while agents restart, and to the next operator.
"""

from collections.abc import Mapping
from dataclasses import replace

from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.state_stream import RevisionState
from lorakeet_core.quantities import format_size
from lorakeet_operator.planner.model import Agents, Record, Revision, Track


class SizeReports:
    """What the live agents of each pool report of the files that they have checked."""

    def __init__(self, pools: Mapping[str, Agents]) -> None:
        self._epochs = {state.epoch for agents in pools.values() for state in agents.values()}
        self._largest: dict[str, dict[str, RevisionState]] = {}
        # For files that agents disagree on, this is the epoch of the one that gives the largest.
        self._disputed: dict[tuple[str, str], str] = {}
        for pool, agents in pools.items():
            largest = self._largest[pool] = {}
            disputed = set()
            for state in agents.values():
                for held in state.holdings.values():
                    if held.vocab_size is None:
                        continue
                    other = largest.setdefault(held.id.digest, held)
                    if other.footprint != held.footprint:
                        disputed.add(held.id)
                        largest[held.id.digest] = max(other, held, key=lambda h: h.footprint)
            for digest in {revision.digest for revision in disputed}:
                held = largest[digest]
                epochs = (s.epoch for s in agents.values() if s.holdings.get(held.id) is held)
                self._disputed[pool, digest] = next(epochs)

    def apply(self, record: Record) -> Record:
        """Return the record with the size of each revision that an agent reports."""
        if all(self._sized(revision) is revision for revision in record.revisions):
            return record
        record = record.with_stable(self._sized_track(record.stable))
        return replace(record, canary=self._sized_track(record.canary))

    def _sized_track(self, track: Track) -> Track:
        rollout = track.rollout
        if rollout and track.candidate:
            rollout = replace(rollout, revision=self._sized(track.candidate))
        return Track(self._sized(track.serving) if track.serving else None, rollout)

    def _sized(self, revision: Revision) -> Revision:
        pool = revision.origin.pool
        reports = self._largest.get(pool)
        if not reports or (held := reports.get(revision.digest)) is None:
            return revision
        known = revision.footprint
        # If the larger size went with that agent's copy, a pin would move there and back for ever.
        if known and held.footprint <= known and revision.sized_by in self._epochs:
            return revision
        sized_by = self._disputed.get((pool, revision.digest)) if self._disputed else None
        is_activated = bool(held.invocation)
        if (held.footprint, sized_by, is_activated) == (
            known,
            revision.sized_by,
            revision.is_activated,
        ):
            return revision
        return replace(
            revision, footprint=held.footprint, sized_by=sized_by, is_activated=is_activated
        )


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
