"""Measures vLLM's rates from outside, by when tokens arrive. It reads no clock itself."""

from collections.abc import Iterator
from dataclasses import dataclass

from lorakeet_core.protocol.state_stream import Rates
from lorakeet_node_agent.engines.device_time import DeviceTime, UnseenSteps
from lorakeet_node_agent.engines.step_timer import StepTimer
from lorakeet_node_agent.stats import WaitSpan


@dataclass(eq=False)
class RunningRequest:
    prompt_tokens: int
    last_event_at: float
    device_time: DeviceTime
    prefills_alone: bool


class RateMeter:
    def __init__(self, shortest_prefill: int) -> None:
        """A prompt below `shortest_prefill` is not timed, since the call's cost would dominate."""
        self._timer = StepTimer()
        self._steps = UnseenSteps()
        self._shortest_prefill = shortest_prefill
        self._prefilling: set[RunningRequest] = set()
        self._decoding: dict[RunningRequest, None] = {}
        self._prefilled_at = 0.0

    def __iter__(self) -> Iterator[RunningRequest]:
        return iter((*self._prefilling, *self._decoding))

    @property
    def rates(self) -> Rates:
        return self._timer.rates

    def begin(self, prompt_tokens: int, device_time: DeviceTime, now: float) -> RunningRequest:
        running = RunningRequest(prompt_tokens, now, device_time, not self._prefilling)
        self._steps.begin(device_time, prompt_tokens, now)
        for other in self._prefilling:
            other.prefills_alone = False
        self._prefilling.add(running)
        return running

    def note_first_token(self, running: RunningRequest, cached_tokens: int, now: float) -> WaitSpan:
        """Return the prefill's span. Beside other prompts, it is only an estimate."""
        tokens = running.prompt_tokens - cached_tokens
        seconds = now - running.last_event_at
        if not running.prefills_alone:
            seconds = min(seconds, tokens * self.rates.prefill_token)
        elif tokens >= self._shortest_prefill:
            self._timer.record(tokens + len(self._decoding), len(self._decoding), seconds)
        self._steps.note_first_token(running.device_time, tokens * self.rates.prefill_token, now)
        self._prefilling.remove(running)
        self._decoding[running] = None
        running.last_event_at = now
        self._prefilled_at = now
        return WaitSpan("prefill", now - seconds, now)

    def note_tokens(self, running: RunningRequest, count: int, now: float) -> None:
        """Time a decode step by the oldest reply in it, and only if the step had no prompt."""
        if count and running is next(iter(self._decoding)):
            self._steps.share_until(now)
            if not self._prefilling and running.last_event_at >= self._prefilled_at:
                batch = len(self._decoding)
                self._timer.record(batch, batch, (now - running.last_event_at) / count)
        running.last_event_at = now

    def end(self, running: RunningRequest, now: float) -> None:
        self._steps.end(running.device_time, now)
        self._prefilling.discard(running)
        self._decoding.pop(running, None)
