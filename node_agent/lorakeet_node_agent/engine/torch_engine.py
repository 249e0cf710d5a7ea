"""The built-in engine: one thread that schedules, runs and reports, step after step."""

import asyncio
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from lorakeet_core.block_keys import BLOCK_TOKENS
from lorakeet_core.errors import RequestError, SetupError
from lorakeet_core.quantities import format_size
from lorakeet_core.wire import DEVICE, Output, Sampling, TierStats
from lorakeet_node_agent.engine.checkpoint import Checkpoint, model_identity
from lorakeet_node_agent.engine.interface import (
    CachePolicy,
    EngineInfo,
    EngineReport,
    EngineRequest,
    HostAdapter,
)
from lorakeet_node_agent.engine.kv_cache import allocate_blocks, block_bytes
from lorakeet_node_agent.engine.kv_copier import KvCopier
from lorakeet_node_agent.engine.llama import Llama
from lorakeet_node_agent.engine.lora_slots import LoraSlots
from lorakeet_node_agent.engine.lora_weights import LoraWeights
from lorakeet_node_agent.engine.model_config import read_model_config
from lorakeet_node_agent.engine.peft.adapter import read_peft
from lorakeet_node_agent.engine.peft.binding import bind
from lorakeet_node_agent.engine.plain.layers import PlainLayers
from lorakeet_node_agent.engine.runner import Runner
from lorakeet_node_agent.engine.scheduler import Chunk, Scheduler
from lorakeet_node_agent.engine.step_timer import StepTimer
from lorakeet_node_agent.engine.threads import torch_threads
from lorakeet_node_agent.kv.cascade import Cascade
from lorakeet_node_agent.kv.disk_writer import SETUP_MISTAKES
from lorakeet_node_agent.kv.local_machine import LocalMachine
from lorakeet_node_agent.kv.options import TierOptions

_STEP_TOKENS = {"cpu": 512, "cuda": 4096}
_IDLE_TICK_SECONDS = 0.25
_DISK_OPEN_SECONDS = 10.0
_NOT_FINITE = RequestError("the model's logits are not finite: its weights overflow").failure


@dataclass(frozen=True)
class TorchOptions:
    kv_bytes: int
    slots: int
    max_rank: int
    max_model_len: int | None = None
    dtype: str = "auto"
    threads: int = 1
    device_index: int = 0
    """Which GPU to take, modulo how many there are."""
    step_tokens: int | None = None
    tiers: TierOptions = field(default_factory=TierOptions)


class TorchEngine:
    def __init__(self, folder: Path, options: TorchOptions) -> None:
        self._options = options
        self._config = config = read_model_config(folder)
        device = torch.device("cpu")
        if torch.cuda.is_available():
            device = torch.device("cuda", options.device_index % torch.cuda.device_count())
        # Half-width products are several times slower than float32 on most CPUs.
        automatic = "bfloat16" if device.type == "cuda" else "float32"
        self._dtype: torch.dtype = getattr(torch, options.dtype.replace("auto", automatic))
        self._block_bytes = block_bytes(config, self._dtype)
        blocks = options.kv_bytes // self._block_bytes
        max_model_len = self._context_limit(blocks)

        # All heavy work runs on one thread, and adapters load on threads that have no team.
        self._compute = torch_threads(1, "engine", options.threads)
        self._reader = torch_threads(2, "adapter-read", 1)
        self._copier = torch_threads(1, "adapter-copy", 1)
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._aborted: list[tuple[str, Output]] = []
        self._timer = StepTimer()
        self._step_tokens = options.step_tokens or _STEP_TOKENS[device.type]
        self.runner = self._compute.submit(self._build_runner, folder, blocks, device).result()
        self.info = EngineInfo(
            model_identity(folder, self._dtype), config.vocab_size, max_model_len
        )
        self._machine: LocalMachine = LocalMachine(
            self.info.model_identity,
            KvCopier(self.runner.blocks),
            wake=lambda: self._commands.put(self._machine.settle),
        )
        self.cascade = Cascade(blocks, options.tiers, self._machine)
        self.scheduler = Scheduler(self.cascade, self._step_tokens)
        self._compute.submit(self._calibrate).result()
        self._open_disks()

    def start(
        self, on_report: Callable[[EngineReport], None], on_crash: Callable[[Exception], None]
    ) -> None:
        def serve() -> None:
            try:
                self._serve(on_report)
            except Exception as error:
                on_crash(error)

        self._compute.submit(serve)

    def stop(self) -> None:
        self._commands.put(None)
        for threads in (self._compute, self._reader, self._copier):
            threads.shutdown(cancel_futures=True)
        self._machine.close()

    async def read_adapter(self, folder: Path) -> LoraWeights:
        def read() -> LoraWeights:
            adapter = read_peft(folder, self._config, self._options.max_rank, self._dtype)
            return bind(adapter, self.runner.model)

        return await asyncio.wrap_future(self._reader.submit(read))

    async def load_adapter(self, slot: int, adapter: HostAdapter) -> None:
        assert isinstance(adapter, LoraWeights)
        await asyncio.wrap_future(self._copier.submit(self.runner.slots.load, slot, adapter))

    def expect(self, request: EngineRequest) -> None:
        self._commands.put(lambda: self.scheduler.expect(request))

    def submit(self, request: EngineRequest) -> None:
        self._commands.put(lambda: self.scheduler.add(request))

    def abort(self, request_id: str) -> None:
        def abort() -> None:
            if self.scheduler.remove(request_id):
                self._aborted.append((request_id, Output(finish="abort")))

        self._commands.put(abort)

    def set_cache_policy(self, policy: CachePolicy) -> None:
        self._commands.put(lambda: self.cascade.set_policy(policy.ranks, policy.wants))

    async def flush(self) -> None:
        flushed: Future[None] = Future()
        flushed.set_running_or_notify_cancel()
        self._commands.put(lambda: self.cascade.flush(lambda: flushed.set_result(None)))
        await asyncio.wrap_future(flushed)

    def _serve(self, on_report: Callable[[EngineReport], None]) -> None:
        is_busy = True
        while self._obey(patience=0 if is_busy else _IDLE_TICK_SECONDS):
            if aborted := self._aborted:
                self._aborted = []
                on_report(self._report(aborted))
            self._machine.settle()
            self.cascade.tick()
            chunks = self.scheduler.schedule()
            is_busy = bool(chunks)
            on_report(self._report(self._step(self.scheduler, chunks) if chunks else []))

    def _obey(self, patience: float) -> bool:
        """Every command that is waiting, or the first to come. False once told to stop."""
        with suppress(queue.Empty):
            command = self._commands.get(timeout=patience)
            while command is not None:
                command()
                command = self._commands.get_nowait()
            return False
        return True

    def _step(self, scheduler: Scheduler, chunks: list[Chunk]) -> list[tuple[str, Output]]:
        written = [block for chunk in chunks for block in chunk.written_blocks]
        # Usually none: blocks are copied out well ahead of their eviction.
        for copy in self.cascade.stager.before_overwriting(written):
            copy.finished.wait()
        started = time.perf_counter()
        sampled = self.runner.launch(chunks).wait()
        for chunk in chunks:
            scheduler.commit(chunk)
        self._timer.record(chunks, time.perf_counter() - started)
        self.cascade.restorer.prefill_seconds_per_token = self._timer.rates.prefill_token
        return [(c.sequence.request.id, _advance(scheduler, c, token)) for c, token in sampled]

    def _report(self, outputs: list[tuple[str, Output]]) -> EngineReport:
        cascade, allocator = self.cascade, self.cascade.device
        device = TierStats(
            bytes=allocator.occupied * self._block_bytes,
            hit_tokens=self.scheduler.hit_tokens,
            written_bytes=allocator.stores * self._block_bytes,
            dropped=allocator.evictions,
            size=allocator.count * self._block_bytes,
            drops={"full": allocator.evictions},
            held_bytes=(allocator.count - allocator.available) * self._block_bytes,
        )
        blocks = {DEVICE: allocator.take_changes()} | cascade.take_landmarks()
        return EngineReport(outputs, blocks, {DEVICE: device} | cascade.stats(), self._timer.rates)

    def _open_disks(self) -> None:
        """One that is slow or failing does not hold up the start, and joins when it can."""
        deadline = time.monotonic() + _DISK_OPEN_SECONDS
        disks = self.cascade.disks
        self.cascade.tick()
        while time.monotonic() < deadline and not all(d.is_open or d.open_error for d in disks):
            self._obey(patience=_IDLE_TICK_SECONDS)
        for disk in disks:
            if isinstance(error := disk.open_error, SETUP_MISTAKES):
                self._machine.close()
                raise SetupError(
                    f"kv.{disk.name}.path: cannot use {disk.options.folder}: {error.strerror}"
                )

    def _context_limit(self, blocks: int) -> int:
        """A sequence must fit the cache alone, or preempting others could not make room for it."""
        wanted, model_limit = self._options.max_model_len, self._config.max_positions
        if wanted and wanted > model_limit:
            raise SetupError(f"maxModelLen is {wanted}, above the model's own {model_limit}")
        if blocks * BLOCK_TOKENS < (wanted or 1):
            raise SetupError(
                f"kv.device.size holds {blocks * BLOCK_TOKENS} tokens, fewer than one sequence of "
                f"{wanted or BLOCK_TOKENS}: {BLOCK_TOKENS} take {format_size(self._block_bytes)}"
            )
        return wanted or min(model_limit, blocks * BLOCK_TOKENS)

    def _build_runner(self, folder: Path, blocks: int, device: torch.device) -> Runner:
        config, options, dtype = self._config, self._options, self._dtype
        model = Llama(config, checkpoint := Checkpoint(folder, dtype, device))
        checkpoint.refuse_leftovers()
        try:
            cache = allocate_blocks(config, blocks, dtype, device)
            slots = LoraSlots(config, options.slots, options.max_rank, dtype, device)
        except (RuntimeError, OSError, OverflowError):
            raise SetupError(
                f"there is too little {device.type} memory: lower kv.device.size, slots or maxRank"
            ) from None
        return Runner(model, cache, slots, PlainLayers(model, cache, slots))

    def _calibrate(self) -> None:
        """Time a little work, so that routers have rates from the first request on."""
        prompt = [0] * min(64, self.scheduler.allocator.count * BLOCK_TOKENS - 3)
        self._run_aside([[0, 0]])
        self._timer = StepTimer()  # The first steps pay for setting up.
        self._run_aside([prompt])
        self._run_aside([[0]] * 8)

    def _run_aside(self, prompts: list[list[int]]) -> None:
        """With a scheduler of its own, so that nothing of it stays in the cache."""
        cascade = Cascade(self.scheduler.allocator.count, TierOptions(), self._machine)
        scheduler = Scheduler(cascade, self._step_tokens)
        for index, prompt in enumerate(prompts):
            scheduler.add(EngineRequest(str(index), prompt, Sampling(max_tokens=3), b""))
        while scheduler.has_work:
            self._step(scheduler, scheduler.schedule())


def _advance(scheduler: Scheduler, chunk: Chunk, token: int | None) -> Output:
    if token is not None:
        return scheduler.extend(chunk.sequence, token)
    scheduler.remove(chunk.sequence.request.id)
    return Output(failure=_NOT_FINITE)
