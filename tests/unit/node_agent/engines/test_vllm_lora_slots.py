"""The LoRA slots against a model of vLLM's. test_real.py shows the same of a real vLLM."""

import asyncio
import random
import shutil
from collections import Counter
from contextlib import nullcontext

import pytest

from lorakeet_core.errors import AdapterRefused
from lorakeet_node_agent.engines.vllm import lora_slots
from lorakeet_node_agent.engines.vllm.adapters import PlainLora
from lorakeet_node_agent.engines.vllm.client import VllmError
from lorakeet_node_agent.engines.vllm.lora_slots import LoraSlots
from support.waiting import until

SLOTS = 4


class Lru:
    """A load or a step makes an adapter the newest, an unload frees nothing, and calls overtake."""

    def __init__(self, rng, size):
        self.rng = rng
        self.size = size
        self.order = []
        self.ids = {}
        self.folders = {}
        self.loads = Counter()
        self.reloads = Counter()
        """How often a step has read each adapter again, since it had been pushed out."""
        self.calls = Counter()
        self.running = Counter()

    async def dawdle(self):
        for _ in range(self.rng.randrange(4)):
            await asyncio.sleep(0)

    def touch(self, adapter):
        self.order = [*(each for each in self.order if each != adapter), adapter][-self.size :]

    async def load(self, name, folder):
        await self.dawdle()
        assert name not in self.ids and (folder / "adapter_config.json").exists()
        if "unreadable" not in name:
            self.touch(adapter := object())
        if "un" in name:
            raise VllmError(500, b"no")
        self.ids[name] = adapter
        self.folders[name] = folder
        self.loads[name] += 1

    async def unload(self, name):
        await self.dawdle()
        del self.ids[name]

    async def step(self, model):
        await self.dawdle()
        if model != "base":
            if self.ids[model] not in self.order:
                assert (self.folders[model] / "adapter_config.json").exists()
                self.reloads[model] += 1
            self.touch(self.ids[model])

    async def complete(self, body):
        self.calls[body["model"]] += 1
        await self.run(body["model"], 1, lambda: None)
        yield {"choices": [{"token_ids": [0], "finish_reason": "length"}]}

    async def run(self, model, steps, note_token):
        self.running[model == "base"] += 1
        for _ in range(steps):
            await self.step(model)
            self.calls["mixed"] += all(self.running[kind] for kind in (True, False))
            await self.dawdle()
            note_token()
        self.running[model == "base"] -= 1


def adapter(name):
    return PlainLora(name, "{}", b"x", 1)


async def serve(slots, vllm, slot):
    async with slots.use(slot) as use:
        await vllm.run(use.model, 1, use.note_token)
        use.has_finished = True


async def swap_in(slots, vllm, slot, name):
    await slots.load(slot, adapter(name))
    await serve(slots, vllm, slot)


@pytest.fixture
async def maintained(tmp_path):
    """Makes slots, and runs their maintenance as the engine does."""
    tasks = []

    def make(vllm, count=SLOTS, can_mix=True):
        slots = LoraSlots(vllm, "base", count, tmp_path, can_mix=can_mix)
        tasks.append(asyncio.create_task(slots.maintain()))
        return slots

    yield make
    for task in tasks:
        assert task.cancel(), task.exception()


def on_disk(folder):
    return {each.name.removeprefix("lorakeet-") for each in folder.iterdir()}


@pytest.mark.parametrize("seed", range(12))
async def test_vllm_never_pushes_out_a_pin(seed, tmp_path, monkeypatch, maintained):
    monkeypatch.setattr(lora_slots, "EVICTED_BYTES", 2)
    monkeypatch.setattr(lora_slots, "ABORT_SECONDS", 0.0)
    rng = random.Random(seed)
    can_mix = bool(seed % 2)
    vllm = Lru(rng, SLOTS + seed % 3 // 2)
    slots = maintained(vllm, can_mix=can_mix)

    async def request(slot):
        async with slots.use(slot) as use:
            await vllm.run(use.model, rng.randint(1, 3), use.note_token)
            use.has_finished = rng.random() < 0.8

    async def churn(slot):
        for _ in range(25):
            try:
                await slots.load(slot, adapter(rng.choice([*"abcdefg", "unreadable", "unfit"])))
            except AdapterRefused:
                continue
            await asyncio.gather(*(request(rng.choice([slot, slot, None])) for _ in range(2)))

    slots.pin(frozenset([0]))
    await slots.load(0, adapter("pin"))
    # A request that waits in vLLM's queue does not keep its adapter in a slot.
    async with slots.use(0) if can_mix else nullcontext():
        await asyncio.gather(*map(churn, range(1, SLOTS)))
    await request(0)
    assert not vllm.reloads["lorakeet-pin"]
    assert bool(vllm.calls["mixed"]) == can_mix
    await until(lambda: len(on_disk(tmp_path)) == len(vllm.ids) <= SLOTS + 2)
    assert {folder.name for folder in tmp_path.iterdir()} == vllm.ids.keys()


@pytest.mark.parametrize("pinned", [[0], []])
async def test_only_an_adapter_that_would_be_pushed_out_is_run(tmp_path, pinned):
    vllm = Lru(random.Random(0), SLOTS)
    slots = LoraSlots(vllm, "base", SLOTS, tmp_path, can_mix=True)
    slots.pin(frozenset(pinned))
    await slots.load(0, adapter("pin"))
    for number in range(33):
        await slots.load(1 + number % 3, adapter(str(number)))
    assert +vllm.calls == {"lorakeet-pin": 10}


async def test_a_deleted_revisions_files_go_and_no_pin_with_them(tmp_path, maintained):
    vllm = Lru(random.Random(0), SLOTS)
    slots = maintained(vllm)
    slots.pin(frozenset([0]))
    for slot, name in [(0, "pin"), (1, "victim"), (2, "spare"), (3, "kept"), (1, "in-slot")]:
        await swap_in(slots, vllm, slot, name)
    slots.unload(2)
    slots.keep_only(["pin", "kept"])
    await until(lambda: on_disk(tmp_path) == {"pin", "kept", "in-slot"})
    assert {name.removeprefix("lorakeet-") for name in vllm.ids} == on_disk(tmp_path)
    slots.keep_only(["pin", *"abcdef"])
    for name in "abcdef":
        await swap_in(slots, vllm, 2, name)
    await serve(slots, vllm, 0)
    assert not vllm.reloads["lorakeet-pin"]


async def test_a_full_disk_keeps_no_part_of_an_adapter(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.write_text", fail)
    slots = LoraSlots(Lru(random.Random(0), SLOTS), "base", SLOTS, tmp_path, can_mix=True)
    with pytest.raises(OSError, match="No space"):
        await slots.load(0, adapter("a"))
    assert not list(tmp_path.iterdir())


async def test_loads_that_come_together_run_the_others_once(tmp_path):
    vllm = Lru(random.Random(0), SLOTS)
    slots = LoraSlots(vllm, "base", SLOTS, tmp_path, can_mix=True)
    await slots.load(0, adapter("pin"))
    for wave in ("abc", "def"):
        async with asyncio.TaskGroup() as loads:
            for slot, name in enumerate(wave, 1):
                loads.create_task(slots.load(slot, adapter(name)))
        for slot in (3, 2, 1):
            await serve(slots, vllm, slot)
    assert +vllm.calls == {"lorakeet-pin": 1}
    assert set(vllm.order) == {vllm.ids[adapter(name).name] for name in ("pin", *"def")}


async def test_a_load_after_an_abort_waits_for_no_other_adapters_reply(tmp_path):
    slots = LoraSlots(Lru(random.Random(0), 2), "base", 2, tmp_path, can_mix=False)
    for slot, name in enumerate("ab"):
        await slots.load(slot, adapter(name))
    async with slots.use(0):
        async with slots.use(1):
            pass  # It has not finished, so it counts as aborted.
        async with asyncio.timeout(30):
            await slots.load(1, adapter("c"))
        async with slots.use(1) as use:
            assert use.model == adapter("c").name


async def test_adapters_that_come_back_beside_a_busy_one_cost_no_call(maintained):
    vllm = Lru(random.Random(0), 2)
    slots = maintained(vllm, 2)
    await slots.load(0, adapter("busy"))
    async with slots.use(0) as busy:
        for name in "abcabc":
            await vllm.step(busy.model)
            await swap_in(slots, vllm, 1, name)
    assert not +vllm.calls and set(vllm.loads.values()) == {1}
    assert vllm.reloads == {adapter(name).name: 1 for name in "abc"}


@pytest.mark.parametrize("is_pinned_first", [True, False])
async def test_an_adapter_that_comes_back_as_a_pin_is_in_a_slot(maintained, is_pinned_first):
    vllm = Lru(random.Random(0), 2)
    slots = maintained(vllm, 2)
    for slot, name in [(0, "a"), (1, "b"), (0, "c")]:
        await swap_in(slots, vllm, slot, name)
    slots.pin(frozenset([1] if is_pinned_first else []))
    await slots.load(1, adapter("a"))
    assert (vllm.ids["lorakeet-a"] in vllm.order) == is_pinned_first
    slots.pin(frozenset([1]))
    await until(lambda: vllm.ids["lorakeet-a"] in vllm.order)


async def test_only_the_newest_victims_that_have_served_are_kept(maintained, tmp_path, monkeypatch):
    monkeypatch.setattr(lora_slots, "EVICTED_BYTES", 2)
    vllm = Lru(random.Random(0), 1)
    slots = maintained(vllm, 1)
    for name in "abc":
        await swap_in(slots, vllm, 0, name)
    for name in ("tried", "last"):
        await slots.load(0, adapter(name))
    await until(lambda: on_disk(tmp_path) == {"b", "c", "last"})
    assert len(vllm.ids) == 3


async def test_a_victims_files_that_are_gone_are_written_again(maintained, tmp_path):
    vllm = Lru(random.Random(0), 1)
    slots = maintained(vllm, 1)
    for name in "ab":
        await swap_in(slots, vllm, 0, name)
    shutil.rmtree(tmp_path / "lorakeet-a")
    await swap_in(slots, vllm, 0, "a")
    assert vllm.reloads == {"lorakeet-a": 1}


async def test_victims_files_give_way_on_a_full_disk(maintained, tmp_path, monkeypatch):
    write = PlainLora.write

    def write_unless_full(self, folder):
        if len(on_disk(tmp_path)) == 2:
            raise OSError("No space left on device")
        write(self, folder)

    monkeypatch.setattr(PlainLora, "write", write_unless_full)
    vllm = Lru(random.Random(0), 1)
    slots = maintained(vllm, 1)
    for name in "abc":
        await swap_in(slots, vllm, 0, name)
    assert on_disk(tmp_path) == {"b", "c"}
