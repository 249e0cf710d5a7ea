"""The LoRA slots against a model of vLLM's. test_real.py shows the same of a real vLLM."""

import asyncio
import random
from collections import Counter

import pytest

from lorakeet_core.errors import AdapterRefused
from lorakeet_node_agent.engines.vllm import lora_slots
from lorakeet_node_agent.engines.vllm.adapters import PlainLora
from lorakeet_node_agent.engines.vllm.client import VllmError
from lorakeet_node_agent.engines.vllm.lora_slots import LoraSlots

SLOTS = 4


class Lru:
    """A load or a step makes an adapter the newest, an unload frees nothing, and calls overtake."""

    def __init__(self, rng, size):
        self.rng = rng
        self.size = size
        self.order = []
        self.ids = {}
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

    async def unload(self, name):
        await self.dawdle()
        del self.ids[name]

    async def step(self, model):
        await self.dawdle()
        if model != "base":
            assert self.ids[model] in self.order, f"{model} was pushed out"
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
    return PlainLora(name, "{}", b"", 1)


@pytest.mark.parametrize("seed", range(12))
async def test_vllm_never_pushes_out_what_a_slot_holds(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(lora_slots, "ABORT_SECONDS", 0.0)
    rng = random.Random(seed)
    can_mix = bool(seed % 2)
    vllm = Lru(rng, SLOTS + seed % 3 // 2)
    slots = LoraSlots(vllm, "base", SLOTS, tmp_path, can_mix=can_mix)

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

    await slots.load(0, adapter("pin"))
    await asyncio.gather(*map(churn, range(1, SLOTS)))
    await request(0)
    assert bool(vllm.calls["mixed"]) == can_mix
    assert {folder.name for folder in tmp_path.iterdir()} == vllm.ids.keys()


async def test_only_an_adapter_that_would_be_pushed_out_is_run(tmp_path):
    vllm = Lru(random.Random(0), SLOTS)
    slots = LoraSlots(vllm, "base", SLOTS, tmp_path, can_mix=True)
    await slots.load(0, adapter("pin"))
    for number in range(33):
        await slots.load(1 + number % 3, adapter(str(number)))
    assert +vllm.calls == {"lorakeet-pin": 10}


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
            async with slots.use(slot) as use:
                await vllm.run(use.model, 1, use.note_token)
                use.has_finished = True
    assert +vllm.calls == {"lorakeet-pin": 1}
    assert len(vllm.order) == len(vllm.ids) and set(vllm.order) == set(vllm.ids.values())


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
