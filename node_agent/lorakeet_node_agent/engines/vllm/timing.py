"""Measures vLLM's rates from outside, by when tokens come. It is told the time."""

from collections.abc import Iterator
from dataclasses import dataclass

from lorakeet_core.protocol.state_stream import Rates
from lorakeet_node_agent.engines.step_timer import StepTimer
from lorakeet_node_agent.stats import WaitSpan


@dataclass(eq=False)
class Running:
    prompt_tokens: int
    heard_at: float
    prefills_alone: bool


class Timing:
    def __init__(self, shortest_prefill: int) -> None:
        """A shorter prompt would say more about the call than about its tokens."""
        self._timer = StepTimer()
        self._shortest_prefill = shortest_prefill
        self._prefilling: set[Running] = set()
        self._decoding: dict[Running, None] = {}
        self._prefilled_at = 0.0

    def __iter__(self) -> Iterator[Running]:
        return iter((*self._prefilling, *self._decoding))

    @property
    def rates(self) -> Rates:
        return self._timer.rates

    def begin(self, prompt_tokens: int, now: float) -> Running:
        running = Running(prompt_tokens, now, prefills_alone=not self._prefilling)
        for other in self._prefilling:
            other.prefills_alone = False
        self._prefilling.add(running)
        return running

    def note_first_token(self, running: Running, cached_tokens: int, now: float) -> WaitSpan:
        """Returns its prefill. Beside other prompts that is an estimate, and the rest is queue."""
        tokens = running.prompt_tokens - cached_tokens
        seconds = now - running.heard_at
        if not running.prefills_alone:
            seconds = min(seconds, tokens * self.rates.prefill_token)
        elif tokens >= self._shortest_prefill:
            self._timer.record(tokens + len(self._decoding), len(self._decoding), seconds)
        self._prefilling.remove(running)
        self._decoding[running] = None
        running.heard_at = self._prefilled_at = now
        return WaitSpan("prefill", now - seconds, now)

    def note_tokens(self, running: Running, count: int, now: float) -> None:
        """A step is timed by the oldest reply in it, and only if it had no prompt."""
        is_pure = not self._prefilling and running.heard_at >= self._prefilled_at
        if is_pure and count and running is next(iter(self._decoding)):
            batch = len(self._decoding)
            self._timer.record(batch, batch, (now - running.heard_at) / count)
        running.heard_at = now

    def end(self, running: Running) -> None:
        self._prefilling.discard(running)
        self._decoding.pop(running, None)
