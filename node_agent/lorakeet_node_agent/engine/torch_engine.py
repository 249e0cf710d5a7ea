"""The built-in engine: one thread that schedules, runs and reports, step after step."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from lorakeet_core.block_keys import BLOCK_TOKENS
from lorakeet_core.errors import RequestError, SetupError
from lorakeet_core.quantities import format_size
from lorakeet_core.wire import Output, Sampling, TierStats
from lorakeet_node_agent.engine.blocks import BlockAllocator
from lorakeet_node_agent.engine.checkpoint import Checkpoint, model_identity
from lorakeet_node_agent.engine.interface import (
    EngineInfo,
    EngineReport,
    EngineRequest,
    HostAdapter,
)
from lorakeet_node_agent.engine.kv_cache import KvCache, block_bytes
from lorakeet_node_agent.engine.llama import Llama
from lorakeet_node_agent.engine.lora_slots import LoraSlots, LoraWeights
from lorakeet_node_agent.engine.model_config import read_model_config
from lorakeet_node_agent.engine.peft_weights import read_lora
from lorakeet_node_agent.engine.runner import Runner
from lorakeet_node_agent.engine.scheduler import Chunk, Scheduler
from lorakeet_node_agent.engine.step_timer import StepTimer

_STEP_TOKENS = {"cpu": 512, "cuda": 4096}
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

        # Each thread that calls torch gets an OpenMP team of its own, and idle teams spin. So all
        # heavy work runs on one thread, and adapters load on threads that have no team.
        self._compute = _threads(1, "engine", options.threads)
        self._reader = _threads(2, "adapter-read", 1)
        self._copier = _threads(1, "adapter-copy", 1)
        self._commands: queue.SimpleQueue[EngineRequest | str | None] = queue.SimpleQueue()
        self._timer = StepTimer()
        self._step_tokens = options.step_tokens or _STEP_TOKENS[device.type]
        self.runner = self._compute.submit(self._build_runner, folder, blocks, device).result()
        self.scheduler = Scheduler(BlockAllocator(blocks), self._step_tokens)
        self.info = EngineInfo(
            model_identity(folder, self._dtype), config.vocab_size, max_model_len
        )
        self._compute.submit(self._calibrate).result()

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

    async def read_adapter(self, folder: Path) -> LoraWeights:
        arguments = (folder, self._config, self._options.max_rank, self._dtype)
        return await asyncio.wrap_future(self._reader.submit(read_lora, *arguments))

    async def load_adapter(self, slot: int, adapter: HostAdapter) -> None:
        assert isinstance(adapter, LoraWeights)
        await asyncio.wrap_future(self._copier.submit(self.runner.slots.load, slot, adapter))

    def submit(self, request: EngineRequest) -> None:
        self._commands.put(request)

    def abort(self, request_id: str) -> None:
        self._commands.put(request_id)

    def _serve(self, on_report: Callable[[EngineReport], None]) -> None:
        on_report(self._report([]))
        while True:
            aborted: list[tuple[str, Output]] = []
            while not self._commands.empty() or not (self.scheduler.has_work or aborted):
                match self._commands.get():
                    case None:
                        return
                    case EngineRequest() as request:
                        self.scheduler.add(request)
                    case request_id if self.scheduler.remove(request_id):
                        aborted.append((request_id, Output(finish="abort")))
            if aborted:
                on_report(self._report(aborted))
            if self.scheduler.has_work:
                on_report(self._report(self._step(self.scheduler)))

    def _step(self, scheduler: Scheduler) -> list[tuple[str, Output]]:
        started = time.perf_counter()
        chunks = scheduler.schedule()
        sampled = self.runner.run(chunks)
        for chunk in chunks:
            scheduler.commit(chunk)
        self._timer.record(chunks, time.perf_counter() - started)
        return [(c.sequence.request.id, _advance(scheduler, c, token)) for c, token in sampled]

    def _report(self, outputs: list[tuple[str, Output]]) -> EngineReport:
        allocator = self.scheduler.allocator
        device = TierStats(
            bytes=allocator.occupied * self._block_bytes,
            hit_tokens=self.scheduler.hit_tokens,
            written_bytes=allocator.stores * self._block_bytes,
            dropped=allocator.evictions,
        )
        return EngineReport(
            outputs, allocator.take_changes(), {"device": device}, self._timer.rates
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
        model = Llama(config, Checkpoint(folder, dtype, device))
        try:
            cache = KvCache(config, blocks, dtype, device)
            slots = LoraSlots(config, options.slots, options.max_rank, dtype, device)
        except RuntimeError:
            raise SetupError(
                f"there is too little {device.type} memory: lower kv.device.size, slots or maxRank"
            ) from None
        return Runner(model, cache, slots)

    def _calibrate(self) -> None:
        """Time a little work, so that routers have rates from the first request on."""
        prompt = [0] * min(64, self.scheduler.allocator.count * BLOCK_TOKENS - 3)
        self._run_aside([[0, 0]])
        self._timer = StepTimer()  # The first steps pay for setting up.
        self._run_aside([prompt])
        self._run_aside([[0]] * 8)

    def _run_aside(self, prompts: list[list[int]]) -> None:
        """With a scheduler of its own, so that nothing of it stays in the cache."""
        scheduler = Scheduler(BlockAllocator(self.scheduler.allocator.count), self._step_tokens)
        for index, prompt in enumerate(prompts):
            scheduler.add(EngineRequest(str(index), prompt, Sampling(max_tokens=3), b""))
        while scheduler.has_work:
            self._step(scheduler)


def _advance(scheduler: Scheduler, chunk: Chunk, token: int | None) -> Output:
    if token is not None:
        return scheduler.extend(chunk.sequence, token)
    scheduler.remove(chunk.sequence.request.id)
    return Output(failure=_NOT_FINITE)


_THREAD_COUNT_LOCK = threading.Lock()


def _threads(workers: int, name: str, team: int) -> ThreadPoolExecutor:
    def size_team() -> None:
        with _THREAD_COUNT_LOCK:
            torch.get_num_threads()  # A thread's first call copies the last count set anywhere.
            torch.set_num_threads(team)

    return ThreadPoolExecutor(workers, name, initializer=size_team)
