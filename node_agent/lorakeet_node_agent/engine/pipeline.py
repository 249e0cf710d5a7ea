"""Takes scheduled steps to their outputs, one at a time or each overlapping the next.

When they overlap, the host treats a launched step as done, except that the tokens which it samples
are unknown. So a sequence that stops runs for one more step, whose result is dropped.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from lorakeet_core.errors import RequestError
from lorakeet_core.wire import Output
from lorakeet_node_agent.engine.runner import Runner, Step
from lorakeet_node_agent.engine.scheduler import Chunk, Scheduler
from lorakeet_node_agent.engine.step_timer import StepTimer

_NOT_FINITE = RequestError("the model's logits are not finite: its weights overflow").failure

Outputs = list[tuple[str, Output]]


@dataclass(frozen=True)
class _Launched:
    chunks: list[Chunk]
    step: Step
    started: float


@dataclass
class Pipeline:
    runner: Runner
    scheduler: Scheduler
    timer: StepTimer
    overlaps: bool = False
    on_launch: Callable[[list[Chunk], Step], None] | None = None
    """Called before any of the step's blocks is offered or released."""
    _running: _Launched | None = None
    _last_end: float = 0.0

    def advance(self, chunks: list[Chunk]) -> Outputs:
        """With no chunks, it only ends the step that is running."""
        last, self._running = self._running, None
        launched = self._launch(chunks, last) if chunks else None
        outputs = self._finish(last) if last else []
        if launched is None:
            return outputs
        # Only now: a block's key may need the token that has just arrived.
        for chunk in chunks:
            if not chunk.sequence.has_ended:
                self.scheduler.commit(chunk)
        if not self.overlaps:
            return self._finish(launched)
        for chunk in launched.step.sampling:
            chunk.sequence.await_token()
        self._running = launched
        return outputs

    def _launch(self, chunks: list[Chunk], last: _Launched | None) -> _Launched:
        started = time.perf_counter()
        step = self.runner.launch(chunks, last.step if last else None)
        if self.on_launch:
            self.on_launch(chunks, step)
        return _Launched(chunks, step, started)

    def _finish(self, launched: _Launched) -> Outputs:
        sampled = launched.step.wait()
        started, self._last_end = max(launched.started, self._last_end), time.perf_counter()
        self.timer.record(launched.chunks, self._last_end - started)
        return [
            (chunk.sequence.request.id, self._extend(chunk, token))
            for chunk, token in sampled
            if not chunk.sequence.has_ended
        ]

    def _extend(self, chunk: Chunk, token: int | None) -> Output:
        if token is not None:
            return self.scheduler.extend(chunk.sequence, token)
        self.scheduler.remove(chunk.sequence.request.id)
        return Output(failure=_NOT_FINITE)
