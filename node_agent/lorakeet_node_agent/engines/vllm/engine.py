"""The agent's engine, as calls to a vLLM server. It all runs on the agent's event loop."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Set
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

import torch

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import (
    AdapterRefused,
    AgentLost,
    BadRequest,
    BadSchema,
    EngineHung,
    EngineLost,
    Failure,
    Unavailable,
    Unreachable,
)
from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.protocol.digests import revision_digest
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.generate import Output, SamplingParams
from lorakeet_core.protocol.purges import Purges
from lorakeet_core.protocol.state_stream import TierStats
from lorakeet_core.types import Json
from lorakeet_node_agent.admission.adapter_memory import AdapterMemory
from lorakeet_node_agent.engines.base import (
    CachePolicy,
    EngineInfo,
    EngineReport,
    EngineRequest,
    HostAdapter,
)
from lorakeet_node_agent.engines.threads import side_threads
from lorakeet_node_agent.engines.vllm.activation import activation_fields
from lorakeet_node_agent.engines.vllm.adapters import (
    PlainLora,
    plain_lora,
    refuse_huge_padding,
    refuse_unless_plain,
)
from lorakeet_node_agent.engines.vllm.bans import check_bans, within_bans
from lorakeet_node_agent.engines.vllm.client import (
    VllmClient,
    VllmError,
    can_resume,
    check_sampling,
    completion_body,
    generate,
    whole_reply,
)
from lorakeet_node_agent.engines.vllm.kv_events import BlockKeyMap
from lorakeet_node_agent.engines.vllm.lora_slots import LoraSlots, SlotUse
from lorakeet_node_agent.engines.vllm.probe import ServerInfo
from lorakeet_node_agent.engines.vllm.purging import NO_PLUGIN, purge_body, tag_of
from lorakeet_node_agent.engines.vllm.scoring import generate_with_scores
from lorakeet_node_agent.engines.vllm.tiers.ranks import NoTiers
from lorakeet_node_agent.engines.vllm.tiers.service import TierService
from lorakeet_node_agent.engines.vllm.tiers.transfers import Ticket
from lorakeet_node_agent.engines.vllm.timing import RateMeter, RunningRequest
from lorakeet_node_agent.kv.options import TierOptions
from lorakeet_node_agent.model.config import ModelShapes
from lorakeet_node_agent.model.peft.adapter import read_peft
from lorakeet_node_agent.stats import EngineTimings, WaitSpan

HEALTH_SECONDS = 0.5
# vLLM's /health runs nothing, so a hang shows only as work that gets no token and stores no block.
STALL_SECONDS = 180.0
REFUSAL_MEMORY_SECONDS = 600.0
_CALIBRATION_TOKENS = 512

log = logging.getLogger(__name__)


class VllmEngine:
    def __init__(
        self,
        client: VllmClient,
        server: ServerInfo,
        pool: PoolSettings,
        shapes: ModelShapes,
        identity: str,
        folder: Path,
        tiers: TierService | NoTiers,
    ) -> None:
        self.info = EngineInfo(
            identity,
            shapes.vocab_size,
            server.max_model_len,
            server.max_seqs,
            AdapterMemory.of_slots(server.slots, server.slot_bytes),
            server.blocks * server.block_bytes,
            server.block_tokens,
            takes_masks=False,
            kv_tokens=server.blocks * server.block_tokens,
            no_tiers_because=str(tiers) if isinstance(tiers, NoTiers) else None,
            purge_caveat="" if server.evicts_on_purge else NO_PLUGIN,
        )
        self._client = client
        self._server = server
        self._pool = pool
        self._shapes = shapes
        self._slots = LoraSlots(
            client, server.base_model, server.slots, folder, can_mix=server.can_mix
        )
        self._index = BlockKeyMap(server.block_tokens, server.cache_group)
        self._reader = side_threads(2, "adapter-read", torch.device("cpu"))
        self._meter = RateMeter(server.block_tokens)
        self._tasks: dict[str, asyncio.Task[Output]] = {}
        self._watchers: list[asyncio.Task[None]] = []
        self._loads = 0
        self._stalled_checks = 0
        self._hit_tokens = 0
        self._refused: dict[str, tuple[float, Failure]] = {}
        self._outputs: list[tuple[str, Output]] = []
        self._device_stats: TierStats | None = None
        self._tiers = tiers if isinstance(tiers, TierService) else None
        self._tier_stats: dict[str, TierStats] = {}
        self._landmarks: dict[str, dict[bytes, bool]] = {}
        self._is_report_due = False
        self._on_report: Callable[[EngineReport], None] = lambda _: None
        self._on_crash: Callable[[Exception], None] | None = None

    async def calibrate(self) -> None:
        """Time a little work, so that routers have rates from the first request on."""
        longest = min(_CALIBRATION_TOKENS, self.info.max_model_len - 4)
        for prompts in ([[0] * longest], [[0]] * min(4, self.info.max_seqs)):
            for number, prompt in enumerate(prompts):
                self.submit(EngineRequest(str(number), prompt, SamplingParams(max_tokens=4), b""))
            await asyncio.wait(self._tasks.values())
        self._outputs.clear()
        self._index.reset()

    def start(
        self, on_report: Callable[[EngineReport], None], on_crash: Callable[[Exception], None]
    ) -> None:
        self._on_report = on_report
        self._on_crash = on_crash
        if self._tiers:
            self._tiers.start(self._take_tiers, self._lose)
        for watch in (self._watch_health, self._watch_events, self._slots.maintain):
            self._watchers.append(asyncio.create_task(self._until_lost(watch)))
        self._report_soon()

    def stop(self) -> None:
        self._on_report = lambda _: None
        self._on_crash = None
        for task in (*self._watchers, *self._tasks.values()):
            task.cancel()
        self._reader.shutdown(cancel_futures=True)

    async def read_adapter(self, folder: Path) -> PlainLora:
        def read() -> PlainLora:
            dtype = getattr(torch, self._pool.dtype.replace("auto", "float32"))
            adapter = read_peft(folder, self._shapes, self._server.max_rank, dtype)
            refuse_unless_plain(adapter, self._shapes, self._server.modules)
            invocation = adapter.config.invocation
            if invocation and (cause := self._server.no_activation_because):
                raise AdapterRefused(
                    "UnsupportedOption",
                    f"it uses alora_invocation_tokens, which this vLLM cannot apply: {cause}",
                )
            refuse_huge_padding(adapter, self._shapes, self._pool.adapters.ram_size)
            digest = revision_digest(folder)
            base_model = adapter.config.base_model
            plain = plain_lora(digest, adapter.loras, self._shapes, base_model)
            plain = replace(plain, has_no_effect=adapter.has_no_effect)
            footprint = Footprint.of_adapter(self._server.slot_bytes)
            return replace(plain, footprint=footprint, invocation=invocation)

        adapter = await asyncio.wrap_future(self._reader.submit(read))
        now = time.monotonic()
        self._refused = {digest: r for digest, r in self._refused.items() if r[0] > now}
        if refused := self._refused.get(adapter.digest):
            raise AdapterRefused(refused[1].code, refused[1].message)
        return adapter

    async def load_adapter(self, slot: int, adapter: HostAdapter) -> None:
        assert isinstance(adapter, PlainLora)
        self._loads += 1
        try:
            await self._slots.load(slot, adapter)
        except (AdapterRefused, VllmError, Unreachable) as error:
            # If vLLM is dying, the agent ends meanwhile, and the adapter is not blamed.
            await asyncio.sleep(2 * HEALTH_SECONDS)
            if not isinstance(error, AdapterRefused):
                raise AdapterRefused("LoadFailed", f"vLLM failed: {error}") from None
            # Unless remembered, it would pass our checks again, and its status would say nothing.
            self._refused[adapter.digest] = time.monotonic() + REFUSAL_MEMORY_SECONDS, error.failure
            raise
        finally:
            self._loads -= 1
            self._stalled_checks = 0

    def unload_adapter(self, slot: int) -> None:
        self._slots.unload(slot)

    def pin_slots(self, slots: frozenset[int]) -> None:
        self._slots.pin(slots)

    def can_resume(self, sampling: SamplingParams) -> bool:
        return can_resume(sampling)

    def expect(self, request: EngineRequest) -> None:
        check_sampling(request.sampling)
        if (params := request.sampling.logits_params) is None:
            return
        check_bans(params, request.prompt)
        if params.prompt_logprobs is not None and not self._server.scores_prompts:
            raise BadRequest(
                "this pool's engine, vLLM, scores a prompt only with the plugin that "
                "`lorakeet connector` writes, and in a release that the plugin fits"
            )

    def submit(self, request: EngineRequest) -> None:
        def end(task: asyncio.Task[Output]) -> None:
            del self._tasks[request.id]
            self._send(request.id, Output(finish="abort") if task.cancelled() else task.result())

        self._tasks[request.id] = asyncio.create_task(self._run(request))
        self._tasks[request.id].add_done_callback(end)

    def abort(self, request_id: str) -> None:
        if task := self._tasks.get(request_id):
            task.cancel()

    def wake(self) -> None:
        """Do nothing, since vLLM takes no masks."""

    def set_cache_policy(self, policy: CachePolicy) -> None:
        """Apply it below the device. On the device, vLLM evicts by last use alone."""
        if policy.known is not None:
            self._slots.keep_only(revision.digest for revision in policy.known)
        if self._tiers:
            self._tiers.set_policy(policy)

    async def set_tiers(self, tiers: TierOptions) -> None:
        if self._tiers:
            await self._tiers.configure(tiers)

    async def purge(self, purges: Purges, digests: Set[str]) -> str | None:
        self._slots.keep_only(digests)
        has_files = self._slots.has_unwanted
        disks = await self._tiers.purge(purges) if self._tiers else None
        if self._server.evicts_on_purge:
            try:
                async with self._slots.use(None) as use:
                    await whole_reply(self._client, purge_body(use.model, purges))
                    use.has_finished = True
            except (VllmError, Unreachable) as error:
                return f"vLLM, which fails: {error}"
        return "vLLM to unload deleted adapters" if has_files else disks

    async def flush(self) -> None:
        if self._tiers:
            await self._tiers.flush()

    async def _run(self, request: EngineRequest) -> Output:
        """Run a request, and return its last output."""
        try:
            async with self._slots.use(request.slot) as use:
                return await self._generate(request, use)
        except Unreachable as error:
            return Output(failure=AgentLost(f"vLLM failed: {error}").failure)
        except VllmError as refusal:
            if refusal.status == 404:
                self._lose(EngineLost("vLLM has restarted, or has another client"))
            kind = BadRequest if refusal.status in (400, 422) else Unavailable
            if kind is BadRequest and "grammar" in str(refusal).lower():
                kind = BadSchema
            return Output(failure=kind(f"vLLM refused it: {refusal}").failure)
        except Exception:
            log.exception("vLLM's answer cannot be read")
            return Output(failure=Unavailable("vLLM's answer cannot be read").failure)

    async def _generate(self, request: EngineRequest, use: SlotUse) -> Output:
        salt = self._index.salt(request.root_key)
        if self._server.evicts_on_purge:
            salt += f":{tag_of(request.tenancy)}"
        body = completion_body(use.model, request.prompt, request.sampling, salt)
        body |= self._index.tag(request.root_key, request.prompt, request.activation)
        body |= activation_fields(request.activation)
        running = self._meter.begin(len(request.prompt), request.device_time, time.monotonic())
        ticket = Ticket(request)
        # The calibration comes before the start, and leaves nothing in the tiers.
        tiers = self._tiers if self._on_crash else None
        has_replied = False
        on_device = 0
        self._device_stats = None
        try:
            if tiers:
                body |= await tiers.begin(ticket, self._meter.rates.prefill_token)
            async with aclosing(self._reply(request, body)) as outputs:
                async for output in outputs:
                    self._stalled_checks = 0
                    if output.failure:
                        break
                    if not has_replied or output.is_last:
                        # vLLM counts all that it was offered as cached, even if the load failed.
                        hits = ticket.hit_tokens(otherwise_on_device=output.cached_tokens)
                        on_device = hits.get(DEVICE, 0)
                        cached = sum(hits.values())
                    if output.cached_tokens != cached:
                        output = replace(output, cached_tokens=cached)
                    if has_replied:
                        self._meter.note_tokens(running, len(output.tokens), time.monotonic())
                    else:
                        has_replied = True
                        use.note_token()
                        spans = self._time_first_token(running, ticket, output.cached_tokens)
                        timings = EngineTimings(hit_tokens=hits, spans=spans)
                        output = replace(output, timings=timings)
                    use.has_finished = output.is_last
                    if not output.is_last:
                        self._send(request.id, output)
            return output
        finally:
            if tiers:
                tiers.end(ticket, has_replied=has_replied)
            self._meter.end(running, time.monotonic())
            self._hit_tokens += on_device
            self._device_stats = None

    def _reply(self, request: EngineRequest, body: Json) -> AsyncGenerator[Output, None]:
        params = request.sampling.logits_params
        if params and params.prompt_logprobs is not None and len(request.prompt) > 1:
            outputs = generate_with_scores(self._client, body, params.prompt_logprobs)
        else:
            expected = self._index.hit_tokens(request.root_key, request.prompt, request.activation)
            outputs = generate(self._client, body, expected)
        return within_bans(outputs, request) if params and params.has_bans else outputs

    def _time_first_token(
        self, running: RunningRequest, ticket: Ticket, cached_tokens: int
    ) -> tuple[WaitSpan, ...]:
        running.last_event_at = max(running.last_event_at, ticket.load_ended)
        prefill = self._meter.note_first_token(running, cached_tokens, time.monotonic())
        if not ticket.load_ended:
            return (prefill,)
        restore = WaitSpan("restore", ticket.load_began, ticket.load_ended)
        return restore, WaitSpan("queue", ticket.load_ended, prefill.start), prefill

    async def _until_lost(self, watch: Callable[[], Awaitable[None]]) -> None:
        try:
            await watch()
        except (VllmError, Unreachable) as error:
            self._lose(EngineLost(f"vLLM is lost: {error}"))
        except Exception as error:
            self._lose(error)

    def _lose(self, error: Exception) -> None:
        if on_crash := self._on_crash:
            self._on_crash = None
            on_crash(error)

    async def _watch_health(self) -> None:
        while self._stalled_checks * HEALTH_SECONDS < STALL_SECONDS:
            await asyncio.sleep(HEALTH_SECONDS)
            try:
                await self._client.text("/health")
            except Unreachable as error:
                if not isinstance(error.__cause__, TimeoutError):
                    raise
                continue  # With no report, the agent's watchdog decides how long is too long.
            self._stalled_checks = self._stalled_checks + 1 if self._tasks or self._loads else 0
            self._report_soon()
        raise EngineHung(f"vLLM has had work, and done none, for {STALL_SECONDS:g} s")

    async def _watch_events(self) -> None:
        async for batch in self._server.events.batches():
            if batch is None:
                log.warning("some of vLLM's KV events are lost, so its cache starts afresh")
                self._index.reset()
            else:
                self._index.apply(batch)
            self._device_stats = None
            self._stalled_checks = 0
            self._report_soon()

    def _send(self, request_id: str, output: Output) -> None:
        self._outputs.append((request_id, output))
        self._report_soon()

    def _report_soon(self) -> None:
        """Schedule one report for all the tokens of a step, which come on many connections."""
        if not self._is_report_due:
            self._is_report_due = True
            asyncio.get_running_loop().call_soon(self._report)

    def _report(self) -> None:
        outputs = self._outputs
        self._outputs = []
        self._is_report_due = False
        self._device_stats = self._device_stats or self._count_device()
        stats = {DEVICE: self._device_stats} | self._tier_stats
        changes = self._index.take_changes() | self._landmarks
        self._landmarks = {}
        self._on_report(EngineReport(outputs, changes, stats, self._meter.rates))

    def _take_tiers(
        self, landmarks: Mapping[str, dict[bytes, bool]], stats: dict[str, TierStats]
    ) -> None:
        for tier, changes in landmarks.items():
            self._landmarks.setdefault(tier, {}).update(changes)
        self._tier_stats = stats
        self._report_soon()

    def _count_device(self) -> TierStats:
        index = self._index
        server = self._server
        in_use = sum(-(-each.prompt_tokens // server.block_tokens) for each in self._meter)
        return TierStats(
            bytes=index.held * server.block_bytes,
            hit_tokens=self._hit_tokens,
            written_bytes=index.stored * server.block_bytes,
            dropped=index.dropped,
            drops={"full": index.dropped},
            size=self.info.device_bytes,
            held_bytes=min(in_use, server.blocks) * server.block_bytes,
        )
