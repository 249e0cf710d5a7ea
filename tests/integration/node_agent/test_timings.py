"""Each wait is made to happen while a clock is put forward, and must get the blame."""

import asyncio
import contextlib
import random
from types import SimpleNamespace

import pytest

from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native.logits_processors import LogitsProcessor, LogitsState
from lorakeet_node_agent.engines.native.lora import LoraReadPlan
from lorakeet_node_agent.engines.native.pipeline import Pipeline, Stopwatch
from lorakeet_node_agent.engines.native.prefix_cache import TieredKVCache
from lorakeet_node_agent.engines.native.scheduler import Scheduler
from lorakeet_node_agent.engines.step_timer import StepTimer
from lorakeet_node_agent.kv.options import RamOptions, TierOptions
from lorakeet_node_agent.stats import WAITS, seconds_by_wait
from support.fake_tier_io import PaperTierIO
from support.waiting import until

JUMP = 200


async def timings_of(running, known, **changes):
    outputs = running.outputs(running.request(known, 3, **changes))
    async with contextlib.aclosing(outputs):
        first, *others = [output async for output in outputs if output.tokens]
    assert others and not any(output.timings for output in others)
    assert sum(first.timings.hit_tokens.values()) == first.cached_tokens
    return first.timings


def jumps(timings):
    return {wait: count for wait in WAITS if (count := round(getattr(timings, wait) / JUMP))}


async def test_a_fetch_a_read_and_a_copy_are_the_adapters_load(start, known, clock, monkeypatch):
    def slow(work):
        async def slowly(*arguments):
            clock.ahead += JUMP
            return await work(*arguments)

        return slowly

    async with start(adapters={"ramSize": 2**24}) as one:
        await one.desire(*known.values())
        loader = one.agent.pool.loader
        monkeypatch.setattr(loader.fetcher, "fetch", slow(loader.fetcher.fetch))
        for step in ("read_adapter", "load_adapter"):
            monkeypatch.setattr(one.engine, step, slow(getattr(one.engine, step)))
        monkeypatch.setattr(LoraReadPlan, "read", slow(LoraReadPlan.read))
        seen = []
        for name in "aabcab":
            if len(seen) == 5:
                loader.ram.remove(known[name].id.digest)
            timings = await timings_of(one, known[name], max_wait=9 * JUMP)
            seen.append((timings.adapter_level, jumps(timings), timings.hit_tokens))
    fetched = ("absent", {"adapter_load": 3}, {})
    hit = {"device": 32}
    assert seen == [
        fetched,
        ("slot", {}, hit),
        fetched,
        fetched,
        ("ram", {"adapter_load": 1}, hit),
        ("disk", {"adapter_load": 2}, hit),
    ]


@pytest.mark.parametrize(("max_seqs", "blamed"), [(2, "queue"), (8, "slot_wait")])
async def test_busy_slots_are_blamed_only_if_the_batch_has_room(
    start, known, clock, max_seqs, blamed
):
    async with start(maxSeqs=max_seqs) as one:
        await one.desire(*known.values())
        long = [asyncio.create_task(one.generate(known[name], 16000)) for name in "ab"]
        await until(lambda: one.agent.requests.running == 2)
        waiting = asyncio.create_task(timings_of(one, known["c"]))
        await until(lambda: one.agent.pool.admission.waiting)
        clock.ahead += JUMP
        for task in long:
            task.cancel()
        assert jumps(await waiting) == {blamed: 1}


async def test_the_engines_waits_reach_the_router_and_all_add_up(start, clock, monkeypatch):
    async with start() as one:
        one.engine._pipeline.stopwatch = Stopwatch(clock.monotonic)
        forward = one.engine.runner.forward
        submit = one.engine.submit

        def slow_prefill(tokens, chunks):
            clock.ahead += 2 * JUMP * (len(tokens) > 1)
            return forward(tokens, chunks)

        def behind_a_step(request):
            clock.ahead += JUMP
            submit(request)

        monkeypatch.setattr(one.engine.runner, "forward", slow_prefill)
        monkeypatch.setattr(one.engine, "submit", behind_a_step)
        ended = []
        observer = SimpleNamespace(note_tokens=lambda *_: None, note_end=ended.append)
        one.agent.requests.observers.append(observer)
        timings = await timings_of(one, None)
        await until(lambda: ended)
    assert jumps(timings) == {"queue": 1, "prefill": 2}
    whole = ended[0].first_token_at - ended[0].ticket.arrived
    assert sum(getattr(timings, wait) for wait in WAITS) == pytest.approx(whole)


class PaperEngine:
    """A step takes a second for each token."""

    def __init__(self, blocks=100, overlaps=False):
        self.machine = PaperTierIO()
        options = TierOptions(RamOptions(2**24), always_restore=True)
        self.kv_cache = TieredKVCache(blocks, options, self.machine)
        self.scheduler = Scheduler(self.kv_cache, step_tokens=32)
        stopwatch = Stopwatch(self.machine.now)
        self.pipeline = Pipeline(self, self.scheduler, StepTimer(), overlaps, stopwatch=stopwatch)
        self.logits_processor = LogitsProcessor()
        self.slots = SimpleNamespace(bytes_read_by=lambda chunks: 0)
        self.timings = {}
        self.during_step = lambda: None
        self.seconds_of = lambda chunks: 1

    def launch(self, chunks, _):
        def wait():
            for _ in range(sum(chunk.size for chunk in chunks)):
                self.machine.clock += 1
                self.during_step()
            return [(chunk, 0) for chunk in sampling]

        sampling = [chunk for chunk in chunks if chunk.samples]
        return SimpleNamespace(
            chunks=chunks,
            sampling=sampling,
            wait=wait,
            seconds=self.seconds_of(chunks),
            logits_state=LogitsState(),
            prompt_scores=None,
            logprobs=dict,
        )

    def add(self, name, prompt, count=1, slot=None):
        self.scheduler.add(EngineRequest(name, prompt, SamplingParams(count), b"", slot))

    def step(self, but=None):
        self.machine.finish(self.kv_cache, but)
        for name, output in self.pipeline.advance(self.scheduler.schedule()):
            self.timings.setdefault(name, output.timings)

    def run(self):
        while self.scheduler.has_work:
            self.step()

    def waits(self, name):
        return {w: s for w, s in seconds_by_wait(self.timings[name].spans).items() if s}


@pytest.mark.parametrize("overlaps", [False, True])
def test_anothers_prefill_is_queue_even_in_a_shared_step(overlaps):
    engine = PaperEngine(overlaps=overlaps)
    engine.add("long", [1] * 90)
    engine.add("short", [2] * 4)
    engine.run()
    assert engine.waits("long") == {"prefill": 90, "queue": 4}
    assert engine.waits("short") == {"prefill": 4, "queue": 28}


def test_the_engine_measures_what_reading_adapters_adds_to_its_steps():
    def bytes_read_by(chunks):
        return 1000 * len({chunk.slot for chunk in chunks})

    def seconds_of(chunks):
        context = sum(chunk.end for chunk in chunks)
        return 1 + 0.01 * len(chunks) + 1e-4 * context + 2e-5 * bytes_read_by(chunks)

    engine = PaperEngine()
    engine.slots.bytes_read_by = bytes_read_by
    engine.seconds_of = seconds_of
    rng = random.Random(0)
    for number in range(60):
        engine.add(str(number), [1] * rng.randint(2, 9), rng.randint(5, 30), rng.randrange(6))
        for _ in range(3):
            engine.step()
    assert engine.pipeline.timer.rates.adapter_byte == pytest.approx(2e-5)


def test_a_full_device_is_queue():
    engine = PaperEngine(blocks=2)
    engine.add("first", [1] * 20, count=11)
    engine.add("second", [2] * 21)
    engine.run()
    assert engine.waits("second") == {"queue": 30, "prefill": 21}


@pytest.fixture
def spilled():
    """The first block of the prompt is on the device, and the next three only in RAM."""
    engine = PaperEngine(blocks=8)
    for name, prompt in [("once", [1] * 65), ("crowd", [2] * 111)]:
        engine.add(name, prompt)
        engine.run()
    engine.add("again", [1] * 65)
    return engine


def test_a_slow_restore_is_blamed_and_hits_are_told_by_tier(spilled):
    for _ in range(2):
        spilled.step(but="kv-copy-in")
        spilled.machine.clock += 50
    spilled.run()
    assert spilled.waits("again") == {"restore": 100, "prefill": 1}
    assert spilled.timings["again"].hit_tokens == {"device": 16, "ram": 48}


def test_a_quick_restore_is_not_blamed_for_the_step_that_it_missed(spilled):
    def run_copies():
        while runnable := spilled.machine.runnable():
            spilled.machine.run(*runnable[0])

    spilled.during_step = run_copies
    spilled.add("other", [3] * 30)
    spilled.run()
    assert spilled.waits("again") == {"restore": 1, "queue": 29, "prefill": 1}
