"""An engine that takes any adapter and generates nothing. The agent around it is the real one."""

import asyncio
import os
from types import SimpleNamespace

from lorakeet_node_agent.engines.base import EngineInfo


class NativeEngine:
    info = EngineInfo("stand-in", vocab_size=1, max_model_len=2, device_bytes=2**31)

    def __init__(self, folder, options):
        self._load_seconds = float(os.environ["STAND_IN_ENGINE"])

    def start(self, on_report, on_crash):
        pass

    def stop(self):
        pass

    def set_cache_policy(self, policy):
        pass

    async def set_tiers(self, tiers):
        pass

    async def flush(self):
        pass

    async def read_adapter(self, folder):
        return SimpleNamespace(nbytes=1, extras_bytes=0, vocab_size=1, base_model=None)

    async def load_adapter(self, slot, adapter):
        await asyncio.sleep(self._load_seconds)

    def can_resume(self, sampling):
        return True

    def unload_adapter(self, slot):
        pass

    def pin_slots(self, slots):
        pass
