"""Drives the KV tiers of any engine through the agent's interface alone."""

import contextlib
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import httpx

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.protocol.generate import LogitsParams
from lorakeet_node_agent.main import open_engine
from lorakeet_node_agent.reconcile.kv_settings import live_tier_options
from support.vllm.driver import DEVICE_SIZE, attached_to, driving
from support.vllm.models import prompt_of
from support.waiting import until

# It has three of vLLM's CPU blocks, and as many tokens in the built-in engine's.
PROMPT = prompt_of(390, seed=26)
STORED = 384
SCORED = LogitsParams(logprobs=5)
NO_RAM = {"enabled": False}
_FLOODS = itertools.count(1000)


@dataclass
class Rig:
    """An engine whose agent can be started again and again, on the same disks."""

    model: Path
    folder: Path
    url: str | None = None
    open_engine: object = open_engine

    def kv(self, **tiers):
        """Return the settings of these tiers. They take all that is as long as `PROMPT`."""
        kv = {"restore": "always", "ram": {"freeFloor": 0} | tiers.pop("ram", {})}
        disk = {"path": str(self.folder / "kv"), "minTokens": 256}
        return kv | {name: disk | own for name, own in tiers.items()}

    def options(self, **tiers):
        return live_tier_options(PoolSettings(model="any", kv=self.kv(**tiers)), "one")

    @contextlib.asynccontextmanager
    async def agent(self, **tiers):
        kv = self.kv(**tiers)
        own = {"dtype": "float32", "kv": kv | DEVICE_SIZE["kv"]}
        settings = attached_to(self.url) | {"kv": kv} if self.url else own
        async with driving(self.model, self.folder / "state", settings, self.open_engine) as driver:
            await driver.engine.set_tiers(self.options(**tiers))
            # Tests read the tiers' statistics from the last report.
            has_tiers = not driver.engine.info.no_tiers_because
            await until(lambda: driver.reports and has_tiers == ("ram" in driver.reports[-1].tiers))
            yield driver

    def files(self, tier="fast"):
        return sorted((self.folder / "kv").glob(f"*/{tier}/*.lkv"))

    def metric(self, name):
        text = httpx.get(f"{self.url}/metrics", trust_env=False, timeout=60).text
        return float(re.search(rf"^{name}\S* (\S+)", text, re.MULTILINE)[1])

    async def flood(self, driver):
        """Push everything off the device, with prompts too short for any tier."""
        await self.until_no_block_is_held(driver)
        for _ in range(14):
            await driver.run(prompt_of(230, next(_FLOODS)), 1)

    async def until_no_block_is_held(self, driver):
        if self.url:
            await until(lambda: self.metric("vllm:kv_cache_usage_perc") == 0)
        else:
            await until(lambda: stats(driver, "device").held_bytes == 0)


def stats(driver, tier):
    return driver.reports[-1].tiers[tier]


async def ask(driver, prompt=PROMPT, **options):
    return await driver.run(prompt, 3, logits_params=SCORED, **options)


def hits(reply):
    return reply.outputs[0].timings.hit_tokens


async def device_hit(driver, prompt=PROMPT, **options):
    """Run a prompt twice, and return the second reply."""
    await ask(driver, prompt, **options)
    reply = await ask(driver, prompt, **options)
    assert reply.last.cached_tokens == STORED
    return reply


def be_patient(monkeypatch):
    """Keep a busy machine from passing for a hung disk, thread or connector."""
    agent = "lorakeet_node_agent"
    for constant in (
        "kv.disk.io.READ_DEADLINE_SECONDS",
        "kv.disk.io.WRITE_DEADLINE_SECONDS",
        "kv.local_io.CLOSE_SECONDS",
        "kv.store.DISK_OPEN_SECONDS",
        "engines.vllm.tiers.ranks.HELLO_SECONDS",
        "engines.vllm.tiers.service.CLOSE_SECONDS",
    ):
        monkeypatch.setattr(f"{agent}.{constant}", 100)
