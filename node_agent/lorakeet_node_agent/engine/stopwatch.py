"""Splits each sequence's time in the engine, up to its first token, by what it waited for."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

from lorakeet_core.wire import Output
from lorakeet_node_agent.engine.scheduler import Chunk, Scheduler, Sequence
from lorakeet_node_agent.kv.tasks import Task
from lorakeet_node_agent.timeline import EngineTimings


class Stopwatch:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._busy_since = 0.0
        """When the device began the step that ends next."""
        self._reads: dict[Sequence, list[Task]] = {}

    def note_schedule(self, scheduler: Scheduler, *, is_idle: bool) -> None:
        now = self._clock()
        if is_idle:
            self._busy_since = now
        for sequence, reads in self._reads.items():
            # A restore that ends during a step leaves the rest of it to be waited out.
            if sequence.timeline and reads and all(read.finished.is_set() for read in reads):
                last = max(reads, key=lambda read: read.finished_at)
                ago = last.lane.machine.now() - last.finished_at
                sequence.timeline.turn_to("queue", now - ago)
        self._reads = {
            sequence: [piece.task for piece in sequence.claim.pieces if piece.task]
            for sequence in scheduler.restoring
        }
        for sequence in chain(scheduler.running, scheduler.waiting):
            if sequence.timeline:
                sequence.timeline.turn_to("restore" if sequence in self._reads else "queue", now)

    def note_step(self, chunks: list[Chunk]) -> None:
        """Of a shared step, only the share of a sequence's own tokens is its prefill."""
        now = self._clock()
        token_seconds = (now - self._busy_since) / sum(chunk.size for chunk in chunks)
        self._busy_since = now
        for chunk in chunks:
            if timeline := chunk.sequence.timeline:
                timeline.turn_to("prefill", now - chunk.size * token_seconds)
                timeline.turn_to("queue", now)

    def stamp(self, sequence: Sequence, output: Output) -> Output:
        """Only its first token gets timings."""
        if not (timeline := sequence.timeline):
            return output
        sequence.timeline = None
        stretches = timeline.until(self._busy_since)
        timings = EngineTimings(hit_tokens=sequence.hit_tokens, stretches=stretches)
        return replace(output, timings=timings)
