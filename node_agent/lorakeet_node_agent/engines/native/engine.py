"""The built-in engine. One thread runs the agent's commands, schedules a step, and runs it."""

import asyncio
from collections.abc import Callable, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from lorakeet_core.errors import AdapterRefused, SetupError, SourceFault
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.generate import Output, SamplingParams
from lorakeet_core.protocol.purges import Purges
from lorakeet_core.protocol.state_stream import TierStats
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.tasks import run_in_daemon_thread
from lorakeet_node_agent.engines.base import (
    CachePolicy,
    EngineInfo,
    EngineReport,
    EngineRequest,
    HostAdapter,
)
from lorakeet_node_agent.engines.commands import CommandQueue
from lorakeet_node_agent.engines.native.checkpoint import model_identity
from lorakeet_node_agent.engines.native.device import choose_device, wait_for_own_stream
from lorakeet_node_agent.engines.native.kv_copier import KvCopier
from lorakeet_node_agent.engines.native.last_blocks import LastBlocks
from lorakeet_node_agent.engines.native.loader import load, too_little_memory
from lorakeet_node_agent.engines.native.lora import LoraWeights
from lorakeet_node_agent.engines.native.lora_bind import bind
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.engines.native.pipeline import Outputs, Pipeline
from lorakeet_node_agent.engines.native.prefix_cache import TieredKVCache
from lorakeet_node_agent.engines.native.running_steps import RunningSteps
from lorakeet_node_agent.engines.native.scheduler import Chunk, Scheduler
from lorakeet_node_agent.engines.native.slots import PagedSlots
from lorakeet_node_agent.engines.step_timer import StepTimer
from lorakeet_node_agent.engines.threads import set_torch_threads, side_threads
from lorakeet_node_agent.kv.local_io import LocalTierIO
from lorakeet_node_agent.kv.options import TierOptions
from lorakeet_node_agent.kv.tasks import Task
from lorakeet_node_agent.model.config import read_model_config
from lorakeet_node_agent.model.out_of_memory import if_out_of_memory
from lorakeet_node_agent.model.peft.adapter import read_peft

_STEP_TOKENS = {"cpu": 512, "cuda": 4096}
_IDLE_SECONDS = 0.25


class NativeEngine:
    """Implements `Engine`. Calls reach the engine's thread as commands, run between steps."""

    def __init__(self, folder: Path, options: NativeOptions) -> None:
        self._max_rank = options.max_rank
        config = read_model_config(folder)
        device = choose_device(options.device_index)
        # Only float32 gives the reference's replies, and most CPUs multiply nothing faster.
        automatic = "bfloat16" if device.type == "cuda" else "float32"
        dtype: torch.dtype = getattr(torch, options.dtype.replace("auto", automatic))

        # All heavy work runs on one thread, and adapters load on side threads.
        self._compute = ThreadPoolExecutor(1, "engine", set_torch_threads, (options.threads,))
        self._reader = side_threads(2, "adapter-read", device)
        self._copier = side_threads(1, "adapter-copy", device)
        self._commands = CommandQueue()
        self._aborted: Outputs = []
        self._step_tokens = options.step_tokens or _STEP_TOKENS[device.type]
        # The files are hashed while the model loads.
        identity = run_in_daemon_thread(model_identity, folder, dtype)
        loaded = self._compute.submit(load, folder, config, options, dtype, device).result()
        self.runner = loaded.runner
        self.kernels = loaded.kernels
        self._running_steps = RunningSteps(len(self.runner.blocks))
        copier = KvCopier(self.runner.blocks, self._running_steps)
        self._block_bytes = copier.block_bytes
        size = options.kv_bytes or _round_size(len(self.runner.blocks), copier.block_bytes)
        self.info = EngineInfo(
            identity.result(),
            config.vocab_size,
            loaded.max_model_len,
            loaded.max_seqs,
            loaded.adapter_memory,
            size,
            step_tokens=self._step_tokens,
            runs_short_first=True,
            kv_tokens=len(self.runner.blocks) * BLOCK_TOKENS,
        )
        self._tier_io: LocalTierIO = LocalTierIO(
            self.info.model_identity, copier, wake=lambda: self._commands.put(self._tier_io.settle)
        )
        self.kv_cache = TieredKVCache(len(self.runner.blocks), options.tiers, self._tier_io)
        overlaps = device.type == "cuda" if options.overlaps is None else options.overlaps
        # A GPU runs a block's tokens as fast as one.
        is_worth_it = device.type == "cpu" and not overlaps
        last_blocks = LastBlocks(self.runner.blocks, self._before_writing) if is_worth_it else None
        self._last_blocks = last_blocks
        self.scheduler = Scheduler(self.kv_cache, self._step_tokens, last_blocks)
        with if_out_of_memory(too_little_memory(device)):
            self._timer = self._compute.submit(self._calibrate).result()
        self.kv_cache.store.loader.prefill_seconds_per_token = self._timer.rates.prefill_token
        self._pipeline = Pipeline(
            self.runner, self.scheduler, self._timer, overlaps, self._running_steps.note
        )
        try:
            self.kv_cache.store.open_disks(lambda: self._commands.run(_IDLE_SECONDS))
        except SetupError:
            self._tier_io.close()
            raise

    def start(
        self, on_report: Callable[[EngineReport], None], on_crash: Callable[[Exception], None]
    ) -> None:
        self._compute.submit(self._serve, on_report, on_crash)

    def stop(self) -> None:
        self._commands.stop()
        for threads in (self._compute, self._reader, self._copier):
            threads.shutdown(cancel_futures=True)
        self._tier_io.close()

    async def read_adapter(self, folder: Path) -> LoraWeights:
        def read() -> LoraWeights:
            model = self.runner.model
            adapter = read_peft(folder, model.config, self._max_rank, model.dtype)
            with if_out_of_memory(_no_room_for_adapter()):
                weights = bind(adapter, model)
            footprint = self.runner.slots.footprint_of(weights)
            self._refuse_unless_it_fits(footprint)
            return replace(weights, invocation=adapter.config.invocation, footprint=footprint)

        return await asyncio.wrap_future(self._reader.submit(read))

    async def load_adapter(self, slot: int, adapter: HostAdapter) -> None:
        assert isinstance(adapter, LoraWeights)
        pages: list[int] = []
        copies: set[Task] = set()
        if slots := self._slots_in_kv_cache():
            # Earlier unloads must give their pages back first, or there might be none to take.
            await asyncio.wrap_future(self._copier.submit(self._unload, slot))
            count = slots.pages_for(adapter)
            pages, copies = await self._commands.call(lambda: self._borrow_pages(count))
        await asyncio.wrap_future(self._copier.submit(self._load, slot, adapter, pages, copies))

    def unload_adapter(self, slot: int) -> None:
        with suppress(RuntimeError):  # The engine has stopped.
            self._copier.submit(self._unload, slot)

    def pin_slots(self, slots: frozenset[int]) -> None:
        """Do nothing, since this engine never empties a slot by itself."""

    def can_resume(self, sampling: SamplingParams) -> bool:
        return True

    def expect(self, request: EngineRequest) -> None:
        self._commands.put(lambda: self.scheduler.expect(request))

    def submit(self, request: EngineRequest) -> None:
        self._commands.put(lambda: self.scheduler.add(request))

    def abort(self, request_id: str) -> None:
        def abort() -> None:
            if self.scheduler.remove(request_id):
                self._aborted.append((request_id, Output(finish="abort")))

        self._commands.put(abort)

    def wake(self) -> None:
        self._commands.put(lambda: None)

    def set_cache_policy(self, policy: CachePolicy) -> None:
        self._commands.put(lambda: self.kv_cache.store.set_policy(policy.ranks, policy.wants))

    async def set_tiers(self, tiers: TierOptions) -> None:
        await self._commands.call(lambda: self.kv_cache.configure(tiers))

    async def purge(self, purges: Purges, digests: Set[str]) -> str | None:
        def purge() -> str | None:
            if self._last_blocks:
                self._last_blocks.clear()
            return self.kv_cache.purge(purges)

        return await self._commands.call(purge)

    async def flush(self) -> None:
        await self._commands.until_done(self.kv_cache.flush)

    def _slots_in_kv_cache(self) -> PagedSlots | None:
        slots = self.runner.slots
        is_shared = self.info.adapter_memory.kv_token_bytes
        return slots if is_shared and isinstance(slots, PagedSlots) else None

    def _borrow_pages(self, count: int) -> tuple[list[int], set[Task]]:
        """Take blocks from the KV cache. Return them, and the copies that must end first."""
        blocks = self.scheduler.lend_blocks(count)
        return blocks, self.kv_cache.before_overwriting(blocks)

    def _load(self, slot: int, adapter: LoraWeights, pages: list[int], copies: set[Task]) -> None:
        for copy in copies:
            copy.finished.wait()
        # A step that is still on the GPU may be using the slot, or these pages as KV.
        self._running_steps.wait_for_slot(slot)
        if slots := self._slots_in_kv_cache():
            self._running_steps.wait_for_blocks(pages)
            slots.free += pages
        try:
            self._copy_in(slot, adapter)
        except Exception:
            self._unload(slot)
            raise

    def _copy_in(self, slot: int, adapter: LoraWeights) -> None:
        with if_out_of_memory(_no_room_for_adapter()):
            try:
                self.runner.slots.load(slot, adapter)
            finally:
                # Even a load that fails may have queued copies into its pages.
                wait_for_own_stream(self.runner.model.device)

    def _unload(self, slot: int) -> None:
        self._running_steps.wait_for_slot(slot)
        self.runner.slots.unload(slot)
        if (slots := self._slots_in_kv_cache()) and (pages := slots.take_free()):
            self._commands.put(lambda: self.kv_cache.device.take_back(pages))

    def _refuse_unless_it_fits(self, footprint: Footprint) -> None:
        room = self.info.adapter_memory.room
        if footprint.fits_in(room):
            return
        what = "it takes"
        size = footprint.bytes
        limit = min(room.bytes, room.lora_bytes + footprint.extras_bytes)
        remedy = "a larger adapters.deviceSize"
        if room.extras_bytes < min(footprint.extras_bytes, room.bytes):
            what = "its trained embeddings and other extras take"
            size = footprint.extras_bytes
            limit = room.extras_bytes
            on_cpu = self.runner.model.device.type == "cpu"
            remedy = "a larger adapters.ramSize" if on_cpu else "a smaller kv.device.size"
        raise AdapterRefused(
            "OutOfMemory",
            f"{what} {format_size(size)}, and an agent has {format_size(limit)} for that on its "
            f"device: the pool needs {remedy}",
        )

    def _serve(
        self, on_report: Callable[[EngineReport], None], on_crash: Callable[[Exception], None]
    ) -> None:
        """Run the engine's main loop until it is stopped."""
        is_busy = True
        try:
            while self._commands.run(self._pipeline.spare_seconds if is_busy else _IDLE_SECONDS):
                if aborted := self._aborted:
                    self._aborted = []
                    on_report(self._report(aborted))
                self._tier_io.settle()
                self.kv_cache.tick()
                chunks = self.scheduler.schedule()
                outputs = self._step(chunks)
                is_busy = bool(chunks or outputs) or self.kv_cache.has_pending_work
                on_report(self._report(outputs))
        except Exception as error:
            on_crash(error)

    def _step(self, chunks: list[Chunk]) -> Outputs:
        self._before_writing([block for chunk in chunks for block in chunk.written_blocks])
        outputs = self._pipeline.advance(chunks)
        self.kv_cache.store.loader.prefill_seconds_per_token = self._timer.rates.prefill_token
        return outputs

    def _before_writing(self, blocks: list[int]) -> None:
        # This seldom waits, since blocks are copied out well ahead of their eviction.
        for copy in self.kv_cache.before_overwriting(blocks):
            copy.finished.wait()

    def _report(self, outputs: Outputs) -> EngineReport:
        kv_cache = self.kv_cache
        allocator = kv_cache.device
        device = TierStats(
            bytes=allocator.occupied * self._block_bytes,
            hit_tokens=self.scheduler.hit_tokens,
            written_bytes=allocator.stores * self._block_bytes,
            dropped=allocator.evictions,
            size=allocator.cap * self._block_bytes,
            drops={"full": allocator.evictions},
            held_bytes=(allocator.count - allocator.available) * self._block_bytes,
        )
        blocks = {DEVICE: allocator.take_changes()} | kv_cache.store.take_landmarks()
        return EngineReport(
            outputs, blocks, {DEVICE: device} | kv_cache.store.stats(), self._timer.rates
        )

    def _calibrate(self) -> StepTimer:
        """Time a little work, so that routers have rates from the first request on."""
        prompt = [0] * min(64, self.scheduler.allocator.count * BLOCK_TOKENS - 3)
        self._run_uncached([[0, 0]], StepTimer())  # The first steps pay for setting up.
        timer = StepTimer()
        self._run_uncached([prompt], timer)
        self._run_uncached([[0]] * 8, timer)
        return timer

    def _run_uncached(self, prompts: list[list[int]], timer: StepTimer) -> None:
        """Run prompts on a scheduler of their own, so that nothing stays in the prefix cache."""
        blocks = min(self.scheduler.allocator.count, 64)
        kv_cache = TieredKVCache(blocks, TierOptions(), self._tier_io)
        scheduler = Scheduler(kv_cache, self._step_tokens)
        for index, prompt in enumerate(prompts):
            scheduler.add(EngineRequest(str(index), prompt, SamplingParams(max_tokens=3), b""))
        pipeline = Pipeline(self.runner, scheduler, timer)
        while scheduler.has_work:
            pipeline.advance(scheduler.schedule())


def _no_room_for_adapter() -> SourceFault:
    """Return a fault that is retried, since the adapter's files are not to blame."""
    return SourceFault("OutOfMemory", "the agent ran out of memory while it loaded the adapter")


def _round_size(blocks: int, block_bytes: int) -> int:
    """Return a round size in bytes that gives exactly this many blocks, for users to type."""
    too_little = blocks * block_bytes - 1
    most = (blocks + 1) * block_bytes - 1
    shift = (too_little ^ most).bit_length() - 1
    return most >> shift << shift
