"""An engine that takes any adapter and generates nothing. The agent around it is the real one."""

import asyncio
import os
from types import SimpleNamespace

from lorakeet_core.protocol.footprint import ONE_SLOT
from lorakeet_node_agent.admission.adapter_memory import AdapterMemory
from lorakeet_node_agent.engines.base import EngineInfo


class NativeEngine:
    def __init__(self, folder, options):
        memory = AdapterMemory.of_slots(options.slots or 8)
        self.info = EngineInfo("stand-in", 1, 2, options.max_seqs or 32, memory, device_bytes=2**31)
        self._load_seconds = float(os.environ["STAND_IN_ENGINE"])

    def start(self, on_report, on_crash):
        pass

    def stop(self):
        pass

    def set_cache_policy(self, policy):
        pass

    async def set_tiers(self, tiers):
        pass

    async def purge(self, purges, digests):
        pass

    async def flush(self):
        pass

    async def read_adapter(self, folder):
        return SimpleNamespace(
            nbytes=1,
            footprint=ONE_SLOT,
            invocation=(),
            vocab_size=1,
            base_model=None,
            has_no_effect=False,
        )

    async def load_adapter(self, slot, adapter):
        await asyncio.sleep(self._load_seconds)

    def can_resume(self, sampling):
        return True

    def unload_adapter(self, slot):
        pass

    def pin_slots(self, slots):
        pass
