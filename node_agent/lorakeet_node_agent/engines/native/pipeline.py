"""Runs scheduled steps and collects their outputs, one at a time or each overlapping the next.

With overlap, the host treats a launched step as done, except that the tokens which it samples are
unknown. So a sequence that stops runs for one more step, whose result is dropped.

No step waits for a grammar mask. Without overlap, the mask is made during the forward pass, and a
token whose mask is late is run again. With overlap, a sequence is skipped until it has its mask.
"""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain

from lorakeet_core.errors import Failure, Unavailable
from lorakeet_core.protocol.generate import Logprobs, Output
from lorakeet_node_agent.engines.bans import NO_TOKEN_LEFT
from lorakeet_node_agent.engines.base import NOT_FINITE
from lorakeet_node_agent.engines.device_time import share_step
from lorakeet_node_agent.engines.native.device import wait_for_own_stream
from lorakeet_node_agent.engines.native.model_runner import ModelRunner, Step
from lorakeet_node_agent.engines.native.prompt_scores import PendingScores
from lorakeet_node_agent.engines.native.sampler import ALL_BANNED
from lorakeet_node_agent.engines.native.scheduler import Chunk, Scheduler, Sequence
from lorakeet_node_agent.engines.step_timer import StepTimer
from lorakeet_node_agent.kv.tasks import Task
from lorakeet_node_agent.model.out_of_memory import is_out_of_memory
from lorakeet_node_agent.stats import EngineTimings

_OUT_OF_MEMORY = Unavailable("the agent's device has run out of memory").failure
_WARNING_SECONDS = 60.0

log = logging.getLogger(__name__)

Outputs = list[tuple[str, Output]]


class Stopwatch:
    """Splits each sequence's time to its first token into queueing, KV restore and prefill."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._busy_since = 0.0
        """The time at which the device began the step that ends next."""
        self._reads: dict[Sequence, list[Task]] = {}

    def note_schedule(self, scheduler: Scheduler, *, is_idle: bool) -> None:
        now = self._clock()
        if is_idle:
            self._busy_since = now
        for sequence, reads in self._reads.items():
            # If a restore ends during a step, the rest of that step counts as queueing.
            if sequence.timeline and reads and all(read.finished.is_set() for read in reads):
                last = max(reads, key=lambda read: read.finished_at)
                ago = last.lane.executor.now() - last.finished_at
                sequence.timeline.switch_to("queue", now - ago)
        self._reads = {
            sequence: load.tasks if (load := sequence.prefix_hold.load) else []
            for sequence in scheduler.restoring
        }
        for sequence in chain(scheduler.running, scheduler.waiting):
            if sequence.timeline:
                sequence.timeline.switch_to("restore" if sequence in self._reads else "queue", now)

    def note_step(self, chunks: list[Chunk]) -> None:
        """Count each sequence's own share of a step's tokens as prefill, and the rest as queue."""
        now = self._clock()
        token_seconds = (now - self._busy_since) / sum(chunk.size for chunk in chunks)
        self._busy_since = now
        for chunk in chunks:
            if timeline := chunk.sequence.timeline:
                timeline.switch_to("prefill", now - chunk.size * token_seconds)
                timeline.switch_to("queue", now)

    def stamp(self, sequence: Sequence, output: Output) -> Output:
        """Add the timings to a sequence's first output."""
        assert sequence.timeline
        waits = sequence.timeline.until(self._busy_since)
        sequence.timeline = None
        timings = EngineTimings(hit_tokens=sequence.hit_tokens, spans=waits)
        return replace(output, timings=timings)


@dataclass
class Pipeline:
    runner: ModelRunner
    scheduler: Scheduler
    timer: StepTimer
    overlaps: bool = False
    on_launch: Callable[[Step], None] = lambda _: None
    """With overlap, this is called before any of the step's blocks is cached or freed."""
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    _warned_at: float = -math.inf
    _running: Step | None = None

    @property
    def spare_seconds(self) -> float:
        """How long the host may wait for a grammar mask without leaving the device idle."""
        is_worth_it = self._running and any(s.awaits_mask for s in self.scheduler.running)
        return self.timer.rates.step / 2 if is_worth_it else 0.0

    def advance(self, chunks: list[Chunk]) -> Outputs:
        """Launch the chunks, if any, and return the outputs of the step that has then ended."""
        last = self._running
        self._running = None
        self.stopwatch.note_schedule(self.scheduler, is_idle=last is None)
        self.runner.logits_processor.forget_ended()
        if not chunks:
            return self._finish(last)
        if (step := self._launch(chunks, last)) is None:
            return self._finish(last) + self._advance_in_halves(chunks)
        if not self.overlaps:
            self._commit(step)
            return self._finish(step)
        self.on_launch(step)
        outputs = self._finish(last)
        self._commit(step)  # This comes second, since a block's key may need the newest token.
        for chunk in step.sampling:
            chunk.sequence.await_token()
        self._running = step
        return outputs

    def _launch(self, chunks: list[Chunk], last: Step | None) -> Step | None:
        """Launch a step, or return None if memory ran out."""
        try:
            return self.runner.launch(chunks, last)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # What was launched may still write to blocks that are about to be given to others.
        wait_for_own_stream(self.runner.model.device)
        if time.monotonic() >= self._warned_at + _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("a step ran out of memory, and is split: lower kv.device.size or maxSeqs")
        return None

    def _advance_in_halves(self, chunks: list[Chunk]) -> Outputs:
        """Retry in smaller steps. A request fails only if one token of it does not fit alone."""
        chunks = [chunk for chunk in chunks if not chunk.sequence.has_ended]
        if len(chunks) > 1:
            # The prompts, which take most of the memory, come last.
            middle = len(chunks) // 2
            return self.advance(chunks[:middle]) + self.advance(chunks[middle:])
        if not chunks:
            return []
        (chunk,) = chunks
        if chunk.size > 1:
            return self.advance([replace(chunk, end=chunk.start + chunk.size // 2)])
        return [(chunk.sequence.request.id, self._fail(chunk.sequence, _OUT_OF_MEMORY))]

    def _commit(self, step: Step) -> None:
        for chunk in step.chunks:
            sequence = chunk.sequence
            is_late = sequence in step.logits_state.late
            sequence.needs_mask = is_late or self.overlaps
            if not sequence.has_ended:
                self.scheduler.commit(replace(chunk, end=chunk.end - 1) if is_late else chunk)

    def _finish(self, step: Step | None) -> Outputs:
        if step is None:
            return []
        sampled = step.wait()
        logprobs = step.logprobs()
        self.stopwatch.note_step(step.chunks)
        sizes = [chunk.size for chunk in step.chunks]
        adapter_bytes = self.runner.slots.bytes_read_by(step.chunks)
        context = sum(chunk.end for chunk in step.chunks)
        self.timer.record(sum(sizes), sizes.count(1), step.seconds, adapter_bytes, context)
        # With overlap, a step may include a request that has had its last output.
        tokens = [
            (chunk.sequence.request.device_time, size)
            for chunk, size in zip(step.chunks, sizes, strict=True)
            if not chunk.sequence.has_ended
        ]
        share_step(step.seconds, tokens)
        failures = self._keep_scores(step.prompt_scores) if step.prompt_scores else []
        return failures + [
            (sequence.request.id, self._extend(sequence, token, logprobs.get(sequence)))
            for chunk, token in sampled
            if not (sequence := chunk.sequence).has_ended
        ]

    def _keep_scores(self, pending: PendingScores) -> Outputs:
        """Keep each prompt's new scores for its first output, and return any failures."""
        failures = []
        for sequence, scores in pending.read():
            if scores is not None:
                sequence.scores += scores
            elif not sequence.has_ended:
                failures.append((sequence.request.id, self._fail(sequence, NOT_FINITE)))
        return failures

    def _extend(self, sequence: Sequence, token: int, logprobs: Logprobs | None) -> Output:
        if token < 0:
            return self._fail(sequence, NO_TOKEN_LEFT if token == ALL_BANNED else NOT_FINITE)
        output = self.scheduler.extend(sequence, token, (logprobs,) if logprobs else ())
        if sequence.scores:
            output = replace(output, prompt_logprobs=tuple(sequence.scores))
            sequence.scores = []
        return self.stopwatch.stamp(sequence, output) if sequence.timeline else output

    def _fail(self, sequence: Sequence, failure: Failure) -> Output:
        self.scheduler.remove(sequence.request.id)
        return Output(failure=failure)
