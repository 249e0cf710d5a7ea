"""The built-in engine's scheduler and tiers. A step takes the profile's time, and runs nothing."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from lorakeet_cli.simulator.fakes import Clock, SimulatedRequest, TimedTierIO
from lorakeet_cli.simulator.scenario import Scenario
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_core.protocol.state_stream import Rates, TierStats
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native.prefix_cache import TieredKVCache
from lorakeet_node_agent.engines.native.scheduler import Chunk, Scheduler, Sequence
from lorakeet_node_agent.engines.step_timer import StepTimer

_RETRY_SECONDS = 0.25


@dataclass(eq=False)
class _Steps:
    """Decoding steps are all alike until a reply ends or needs a block, so they run as one."""

    prefill: list[Chunk]
    decoding: list[tuple[Sequence, SimulatedRequest]]
    start: float
    seconds_each: float
    count: int


class SimulatedEngine:
    def __init__(
        self,
        clock: Clock,
        scenario: Scenario,
        gaps: Counter[float],
        on_report: Callable[[list[SimulatedRequest], list[SimulatedRequest]], None],
    ) -> None:
        """`on_report` is told which requests have had their first token, and which their last.

        `gaps` counts the tokens by how long each came after the one before.
        """
        self._gaps = gaps
        self._block_bytes = scenario.block_bytes
        self._lent: list[int] = []
        self._adapter_bytes = 0
        self._borrowers: list[Callable[[], None]] = []
        self._clock = clock
        self._profile = scenario.profile
        self._grain = scenario.grain
        self._io = TimedTierIO(clock, scenario.profile, scenario.block_bytes, self._wake)
        self.kv_cache = TieredKVCache(scenario.device_blocks, scenario.tiers, self._io)
        self._scheduler = Scheduler(self.kv_cache, -(-self._profile.step_tokens // self._grain))
        self._on_report = on_report
        self._timer = StepTimer()
        self._requests: dict[str, SimulatedRequest] = {}
        self._steps: _Steps | None = None
        self._is_due = False
        self._time(512, 512**2 / 2, 0, 0, 0)
        for decoding in (1, 8):
            self._time(0, 0, decoding, 0, 0)
        self._wake()

    @property
    def rates(self) -> Rates:
        """Return the rates, with prefill by the simulated token and decoding by the real one."""
        rates = self._timer.rates
        return replace(rates, prefill_token=rates.prefill_token * self._grain)

    @property
    def device_stats(self) -> TierStats:
        device = self.kv_cache.device
        held = device.count - device.available
        return TierStats(size=device.cap * self._block_bytes, held_bytes=held * self._block_bytes)

    def lend(self, adapter_bytes: int, borrowers: list[Callable[[], None]]) -> None:
        """Have the KV cache lend this much in all, between two steps, and then call the borrowers.

        A simulated block is about as large as an adapter, so only the total is rounded up.
        """
        self._adapter_bytes = adapter_bytes
        self._borrowers += borrowers
        self._wake()

    def expect(self, request: EngineRequest) -> None:
        self._scheduler.expect(request)
        self._wake()

    def submit(self, request: EngineRequest, sent: SimulatedRequest) -> None:
        self._requests[request.id] = sent
        self._scheduler.add(request)
        self._wake()

    def _wake(self) -> None:
        """Schedule again, as soon as any step that is running has ended."""
        if steps := self._steps:
            begun = max(math.ceil((self._clock.now - steps.start) / steps.seconds_each), 1)
            if begun < steps.count:
                self._run(replace(steps, count=begun))
        elif not self._is_due:
            self._is_due = True
            self._clock.after(0, self._schedule)

    def _schedule(self) -> None:
        self._is_due = True
        self._io.settle()
        self.kv_cache.store.loader.prefill_seconds_per_token = self.rates.prefill_token
        self._settle_loan()
        self.kv_cache.tick()
        chunks = self._scheduler.schedule()
        self._is_due = False
        if chunks:
            self._begin(chunks)
        else:
            self._on_report([], [])
            if self._scheduler.has_work:
                self._clock.after(_RETRY_SECONDS, self._wake)

    def _settle_loan(self) -> None:
        ready_at = self._clock.now
        wanted = -(-self._adapter_bytes // self._block_bytes)
        if wanted > len(self._lent):
            blocks = self._scheduler.lend_blocks(wanted - len(self._lent))
            self._lent += blocks
            ready_at = self._writable_at(blocks)
        elif wanted < len(self._lent):
            self.kv_cache.device.take_back(self._lent[wanted:])
            del self._lent[wanted:]
        for borrower in self._borrowers:
            self._clock.at(ready_at, borrower)
        self._borrowers = []

    def _writable_at(self, blocks: list[int]) -> float:
        copies = self.kv_cache.before_overwriting(blocks)
        return max((self._clock.now, *(copy.finished_at for copy in copies)))

    def _begin(self, chunks: list[Chunk]) -> None:
        grain = self._grain
        prefill = []
        decoding = []
        context = 0
        adapters: dict[int, int] = {}
        for chunk in chunks:
            sent = self._requests[chunk.sequence.request.id]
            if (slot := chunk.slot) is not None:
                adapters[slot] = sent.adapter_bytes
            if sent.generated and chunk.sequence.uncomputed == 1:
                decoding.append((chunk.sequence, sent))
                context += chunk.end * grain
            else:
                prefill.append(chunk)
        tokens = sum(chunk.size for chunk in prefill) * grain
        pairs = sum(chunk.size * (chunk.start + chunk.end) / 2 for chunk in prefill) * grain**2
        seconds = self._time(tokens, pairs, len(decoding), context, sum(adapters.values()))
        start = self._writable_at([block for chunk in chunks for block in chunk.written_blocks])
        count = 1 if prefill else min(self._steps_alike(*each) for each in decoding)
        self._run(_Steps(prefill, decoding, start, seconds, count))

    def _time(self, prefill: int, pairs: float, decoding: int, context: int, read: int) -> float:
        seconds = self._profile.step_seconds(prefill, pairs, decoding, context, read)
        self._timer.record(prefill + decoding, decoding, seconds, read, context)
        return seconds

    def _steps_alike(self, sequence: Sequence, sent: SimulatedRequest) -> int:
        room = len(sequence.blocks) * BLOCK_TOKENS + 1 - len(sequence.request.prompt)
        return min(sent.request.output_length, room * self._grain) - sent.generated

    def _run(self, steps: _Steps) -> None:
        self._steps = steps
        self._clock.at(steps.start + steps.count * steps.seconds_each, partial(self._end, steps))

    def _end(self, steps: _Steps) -> None:
        if steps is not self._steps:
            return  # These steps were cut short, and replaced.
        scheduler = self._scheduler
        begun = []
        advanced = list(steps.decoding)
        scheduler.count_decoding(steps.count - 1)  # It has counted the one that it scheduled.
        now = self._clock.now
        self._gaps[steps.seconds_each] += (steps.count - 1) * len(steps.decoding)
        for sequence, sent in steps.decoding:
            self._gaps[steps.start - sent.last_token_at + steps.seconds_each] += 1
            sent.last_token_at = now
            sent.generated += steps.count
            due = len(sequence.request.prompt) - (-sent.generated // self._grain)
            if len(sequence.tokens) < due:
                start = sequence.computed
                while len(sequence.tokens) < due:
                    sequence.append(sent.reply_token)
                scheduler.commit(Chunk(sequence, start, due - 1))
        for chunk in steps.prefill:
            scheduler.commit(chunk)
            if chunk.samples:
                sequence = chunk.sequence
                sent = self._requests[sequence.request.id]
                sequence.append(sent.reply_token)
                if sent.generated:
                    self._gaps[now - sent.last_token_at] += 1
                sent.last_token_at = now
                sent.generated += 1
                advanced.append((sequence, sent))
                if sent.generated == 1:
                    hits = sequence.hit_tokens
                    sent.hit_tokens = {tier: n * self._grain for tier, n in hits.items()}
                    begun.append(sent)
        ended = []
        for sequence, sent in advanced:
            if sent.generated >= sent.request.output_length:
                scheduler.remove(sequence.request.id)
                ended.append(self._requests.pop(sequence.request.id))
        self._steps = None
        self._is_due = True
        self._on_report(begun, ended)
        self._schedule()
