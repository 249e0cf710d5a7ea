"""Finds out whether a vLLM does all that the agent needs, and which base model it serves."""

import asyncio
import logging
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from lorakeet_connector.messages import ON_GPU_LABEL, PURGES_LABEL, SCORES_LABEL
from lorakeet_core.config.base_models import check_base_model
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import SetupError, Unreachable, quoted
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_core.protocol.digests import digest_fields, hash_file
from lorakeet_node_agent.admission.adapter_memory import MAX_SLOTS
from lorakeet_node_agent.engines.vllm.adapters import NAME_PREFIX
from lorakeet_node_agent.engines.vllm.client import VllmClient, VllmError, hang_deadline
from lorakeet_node_agent.engines.vllm.kv_events import KvEvents
from lorakeet_node_agent.engines.vllm.sizes import least_slots, max_seqs, slot_bytes
from lorakeet_node_agent.engines.vllm.trials import Trials
from lorakeet_node_agent.model.config import ModelShapes

_WEIGHTS = (".safetensors", ".bin", ".pt", ".gguf")
OLDEST = (0, 32)
NEWEST_KNOWN = (0, 36)
# vLLM's first requests may compile kernels.
PROBE_SECONDS = 600.0
_EVENTS_FLAG = "--kv-events-config with enable_kv_cache_events and an endpoint"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerInfo:
    """What the handshake found out about a vLLM."""

    base_model: str
    """vLLM's name for the base model."""
    max_model_len: int
    max_seqs: int
    max_rank: int
    slots: int
    """How many of vLLM's LoRA slots the agent uses."""
    slot_bytes: int
    modules: frozenset[str]
    """The modules on which vLLM applies LoRA."""
    can_mix: bool
    """Whether the base model may share a batch with adapters."""
    no_activation_because: str | None
    """Why activated adapters are refused, if they are."""
    block_tokens: int
    blocks: int
    block_bytes: int
    cache_group: int | None
    events: KvEvents
    scores_prompts: bool = False
    """Whether it has the plugin, without which scoring a prompt could end it."""
    evicts_on_purge: bool = False
    """Whether it has the plugin, without which one tenant's blocks cannot be evicted."""


@dataclass(eq=False)
class Handshake:
    _client: VllmClient
    _pool: PoolSettings
    _model_dir: Path
    _shapes: ModelShapes
    _folder: Path
    """The folder for the adapters that vLLM reads."""
    _missing_flags: list[str] = field(default_factory=list)

    async def run(self) -> ServerInfo:
        """Probe the server, or raise a SetupError that names every missing flag that was found."""
        try:
            async with hang_deadline(PROBE_SECONDS):
                return await self._run()
        except (SetupError, Unreachable) as error:
            cause = str(error)
        except VllmError as refusal:
            cause = f"it answered {refusal.status}: {refusal}"
            if refusal.status == 401:
                cause = "it has an API key: start it without one, on loopback"
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"its answers are not those of vLLM ({error!r})"
        raise SetupError(f"the vLLM at {self._client.url} cannot be used: {cause}")

    async def _run(self) -> ServerInfo:
        await self._check_version()
        base, longest = await self._read_models()
        trials = Trials(self._client, base, self._shapes, self._folder)
        events_urls = await self._find_events()
        max_rank = await self._try_rank(trials)
        if not await trials.reports_cached_tokens():
            self._missing_flags.append("--enable-prompt-tokens-details")
        cache, slots = await self._read_metrics()
        if self._missing_flags or not events_urls:
            raise SetupError(f"start it with {'; '.join(self._missing_flags)}")
        block_tokens = int(cache["block_size"])
        if longest < block_tokens + 2:
            raise SetupError(f"the context is shorter than its blocks of {block_tokens} tokens")
        modules = await trials.applied_modules()
        if not (can_mix := await trials.can_mix(slots, longest)):
            log.warning(
                "this vLLM applies an adapter to the base model when they share a batch, "
                "so their requests will take turns"
            )
        events = KvEvents(*events_urls, URL(self._client.url).host_subcomponent or "")
        try:
            if (stored := await trials.stored_event(events, block_tokens)) is None:
                raise SetupError(f"no KV events come: check vllm.eventsUrl, and its {_EVENTS_FLAG}")
            if (block_tokens := stored["block_size"]) % BLOCK_TOKENS:
                raise SetupError(f"start it with a --block-size that {BLOCK_TOKENS} divides")
            blocks = int(cache["num_gpu_blocks"])
            if fault := await trials.activation_fault(modules, block_tokens, can_mix=can_mix):
                log.warning("this agent refuses activated adapters: %s", fault)
            used_slots = self._pool.fixed_slots or min(slots, MAX_SLOTS)
            return ServerInfo(
                base_model=base,
                max_model_len=longest,
                max_seqs=max_seqs(self._pool, cache, used_slots),
                max_rank=max_rank,
                slots=used_slots,
                slot_bytes=slot_bytes(self._shapes, max_rank, self._value_bytes(cache)),
                modules=modules,
                can_mix=can_mix,
                no_activation_because=fault,
                block_tokens=block_tokens,
                blocks=blocks,
                block_bytes=self._block_bytes(cache, blocks, block_tokens),
                cache_group=stored.get("group_idx"),
                events=events,
                scores_prompts=SCORES_LABEL in cache,
                evicts_on_purge=PURGES_LABEL in cache,
            )
        except BaseException:
            events.close()
            raise

    async def _check_version(self) -> None:
        try:
            version = str((await self._client.json("/version"))["version"])
        except VllmError as refusal:
            if refusal.has_route:
                raise
            raise SetupError("it has no /version, so it is some other server") from None
        found = re.match(r"(\d+)\.(\d+)", version)
        if not found or (release := (int(found[1]), int(found[2]))) < OLDEST:
            oldest = ".".join(map(str, OLDEST))
            raise SetupError(f"it is version {quoted(version)}, and {oldest} or newer is needed")
        if release > NEWEST_KNOWN:
            log.warning("vLLM %s is newer than any that this release was written for", version)

    async def _read_models(self) -> tuple[str, int]:
        cards = (await self._client.json("/v1/models"))["data"]
        base = cards[0]["id"]
        served = cards[0]["root"]
        longest = cards[0]["max_model_len"]
        if not await asyncio.to_thread(is_same_model, served, self._model_dir, self._pool):
            raise SetupError(
                f"it serves {quoted(served)}, and the pool's model is {quoted(self._pool.model)}: "
                "name the same one, since prompts are made with its tokenizer"
            )
        for name in (card["id"] for card in cards if card["parent"]):
            if name.startswith(NAME_PREFIX):
                await self._client.unload(name)
            else:
                log.warning("vLLM has the adapter %r: a call to it could evict a pin", name)
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
        if (wanted := self._pool.max_model_len or longest) > longest:
            self._missing_flags.append(f"--max-model-len={wanted} (or set maxModelLen={longest})")
        return base, wanted

    async def _find_events(self) -> tuple[str, str | None] | None:
        own = self._pool.vllm
        try:
            sources = list((await self._client.json("/kv_event_sources")).values())
        except VllmError:
            if not own.events_url:
                raise SetupError("it has no /kv_event_sources: set vllm.eventsUrl") from None
            sources = []
        if len(sources) > 1:
            raise SetupError("it is data parallel: run one vLLM for each agent")
        source = sources[0] if sources and sources[0]["enable_kv_cache_events"] else {}
        if url := own.events_url or source.get("endpoint"):
            return url, own.replay_url or source.get("replay_endpoint")
        self._missing_flags.append(_EVENTS_FLAG)
        return None

    async def _try_rank(self, trials: Trials) -> int:
        """Return the highest rank that is to be served, or 0 if no adapter can be loaded."""
        try:
            await trials.load_rank(self._pool.max_rank)
        except VllmError as refusal:
            if limit := re.search(r"max_lora_rank (\d+)", str(refusal)):
                return self._lower_rank(int(limit[1]))
            if not refusal.has_route or re.search("(?i)not enabled|lora_manager", str(refusal)):
                self._missing_flags.append("--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
                return 0
            if refusal.status == 404:
                raise SetupError(
                    f"it cannot read {self._folder}: run it where it has that path, "
                    "or choose a --state-dir that it shares"
                ) from None
            raise SetupError(f"it takes no LoRA on this model's q_proj: {refusal}") from None
        return self._pool.max_rank

    def _lower_rank(self, limit: int) -> int:
        if (rank := self._pool.max_rank) == PoolSettings.model_fields["max_rank"].default:
            log.warning("vLLM's --max-lora-rank is %d, so that is the pool's maxRank", limit)
        else:
            self._missing_flags.append(f"--max-lora-rank={rank} (or set maxRank={limit})")
        return limit

    async def _read_metrics(self) -> tuple[dict[str, str], int]:
        """Return the settings of vLLM's cache, and how many LoRA slots it has."""
        lines = (await self._client.text("/metrics")).splitlines()
        infos = "\n".join(line for line in lines if re.match(r"vllm:\w+_info{", line))
        labels = {
            sample.name: sample.labels
            for family in text_string_to_metric_families(infos)
            for sample in family.samples
        }
        if (cache := labels.get("vllm:cache_config_info")) is None:
            self._missing_flags.append("its metrics on (no --disable-log-stats)")
            return {}, 0
        if cache["enable_prefix_caching"] != "True":
            self._missing_flags.append("--enable-prefix-caching")
        pool = self._pool
        has = int(labels.get("vllm:lora_requests_info", {}).get("max_lora", least_slots(pool)))
        if has < (slots := pool.fixed_slots or 0):
            self._missing_flags.append(f"--max-loras={slots} (or set slots={has})")
        elif has <= (pins := pool.max_pinned or 0):
            self._missing_flags.append(f"--max-loras={pins + 1} (or set maxPinned={has - 1})")
        return cache, has

    def _value_bytes(self, cache: dict[str, str]) -> int:
        """Return the size of a weight. An attached vLLM is taken to have the usual dtype."""
        dtype = self._pool.dtype
        is_on_cpu = cache.get(ON_GPU_LABEL) == "False"
        is_16_bit = self._shapes.layout.has_linear_attention or not is_on_cpu
        return 4 if dtype == "float32" or (dtype == "auto" and not is_16_bit) else 2

    def _block_bytes(self, cache: dict[str, str], blocks: int, block_tokens: int) -> int:
        """Return a block's bytes on one GPU if vLLM was given a size, or else estimate for all."""
        if (size := cache.get("kv_cache_memory_bytes", "")).isdigit():
            return int(size) // blocks
        width = 1 if "8" in cache.get("cache_dtype", "") else self._value_bytes(cache)
        shapes = self._shapes
        return 2 * shapes.layers * shapes.kv_heads * shapes.head_size * block_tokens * width


def model_identity(folder: Path, pool: PoolSettings) -> str:
    """Return the model's digest. Extra arguments count, since one may quantise weights or KV."""
    fields = [("lorakeet-vllm-model", b"1"), ("dtype", pool.dtype.encode())]
    fields += [("argument", argument.encode()) for argument in pool.vllm.extra_args]
    if folder.parent.name == "snapshots":
        # This is the hub's cache, which may not have the weights yet.
        return digest_fields([*fields, ("commit", folder.name.encode())])
    files = [folder / "config.json", *sorted(p for p in folder.iterdir() if p.suffix in _WEIGHTS)]
    return digest_fields(fields + [(path.name, hash_file(path)) for path in files])


def is_same_model(served: str, folder: Path, pool: PoolSettings) -> bool:
    """Return whether `served`, as vLLM was given it in its own container, is the pool's model."""
    verdict = check_base_model(served, pool.model_copy(update={"accepted_base_models": None}))
    if not verdict.warning:
        return True
    try:
        names = "config.json", "tokenizer.json"
        return all(hash_file(Path(served, name)) == hash_file(folder / name) for name in names)
    except OSError:
        # Names are the last resort, since many folders are called `model` or `checkpoint-500`.
        return Path(served).name.lower() == Path(pool.model).name.lower()
