"""Takes scheduled steps to their outputs, one at a time or each overlapping the next.

When they overlap, the host treats a launched step as done, except that the tokens which it samples
are unknown. So a sequence that stops runs for one more step, whose result is dropped.

No step waits for a grammar's mask. Without overlap, it is made during the forward pass, and a token
whose mask comes too late is run again. With overlap, a sequence sits out until it has its mask.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from lorakeet_core.errors import RequestError
from lorakeet_core.wire import Output
from lorakeet_node_agent.engine.runner import Runner, Step
from lorakeet_node_agent.engine.scheduler import Chunk, Scheduler
from lorakeet_node_agent.engine.step_timer import StepTimer
from lorakeet_node_agent.engine.stopwatch import Stopwatch

_NOT_FINITE = RequestError("the model's logits are not finite: its weights overflow").failure

Outputs = list[tuple[str, Output]]


@dataclass
class Pipeline:
    runner: Runner
    scheduler: Scheduler
    timer: StepTimer
    overlaps: bool = False
    on_launch: Callable[[Step], None] = lambda _: None
    """With overlap, called before any of the step's blocks is offered or released."""
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    _running: Step | None = None

    @property
    def spare_seconds(self) -> float:
        """How long the host may wait for a mask, and leave the device no less busy."""
        is_worth_it = self._running and any(s.is_held for s in self.scheduler.running)
        return self.timer.rates.step / 2 if is_worth_it else 0.0

    def advance(self, chunks: list[Chunk]) -> Outputs:
        """With no chunks, it only ends the step that is running."""
        last, self._running = self._running, None
        self.stopwatch.note_schedule(self.scheduler, is_idle=last is None)
        if not chunks:
            return self._finish(last) if last else []
        step = self.runner.launch(chunks, last)
        if not self.overlaps:
            self._commit(step)
            return self._finish(step)
        self.on_launch(step)
        outputs = self._finish(last) if last else []
        self._commit(step)  # Only now: a block's key may need the token that has just arrived.
        for chunk in step.sampling:
            chunk.sequence.await_token()
        self._running = step
        return outputs

    def _commit(self, step: Step) -> None:
        for chunk in step.chunks:
            sequence, is_late = chunk.sequence, chunk.sequence in step.notes.late
            sequence.needs_mask = is_late or self.overlaps
            if not sequence.has_ended:
                self.scheduler.commit(replace(chunk, end=chunk.end - 1) if is_late else chunk)

    def _finish(self, step: Step) -> Outputs:
        sampled = step.wait()
        self.stopwatch.note_step(step.chunks)
        sizes = [chunk.size for chunk in step.chunks]
        self.timer.record(sum(sizes), sizes.count(1), step.seconds)
        return [
            (chunk.sequence.request.id, self._extend(chunk, token, step))
            for chunk, token in sampled
            if not chunk.sequence.has_ended
        ]

    def _extend(self, chunk: Chunk, token: int | None, step: Step) -> Output:
        if token is not None:
            output = self.scheduler.extend(chunk.sequence, token)
            if scores := step.notes.scores.get(chunk.sequence):
                output = replace(output, logprobs=(scores.read(),))
            return self.stopwatch.stamp(chunk.sequence, output)
        self.scheduler.remove(chunk.sequence.request.id)
        return Output(failure=_NOT_FINITE)
