"""The schema of the settings. The docstrings of its fields are the help that users see."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from lorakeet_core.config.vllm_arguments import LORA_RANKS, check_argument
from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.names import BASE_MODEL_PREFIX, EVERY_TENANT
from lorakeet_core.protocol.adapter import Label, Priority, SecretRef, Tenants
from lorakeet_core.protocol.catalog import Policy, Routing
from lorakeet_core.protocol.desired_state import DEFAULT_MAX_SOURCE_BYTES
from lorakeet_core.quantities import parse_duration, parse_size
from lorakeet_core.source_uris import (
    ARCHIVE_URI_PATTERN,
    ENDPOINT_PATTERN,
    PREFIX_PATTERN,
    check_prefix,
)
from lorakeet_core.text.chat_template import syntax_fault
from lorakeet_core.validation import Schema


def quantity_schema(kind: Literal["size", "duration"], **limits: int) -> WithJsonSchema:
    """Mark a value for the chart's own check, since Helm would show a pattern in its errors."""
    return WithJsonSchema({"type": ["number", "string"], "quantity": {"kind": kind, **limits}})


def _text_like(pattern: str, example: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"should be like {example}")
        return text

    return AfterValidator(check)


def _above_zero(size: int) -> int:
    if not size:
        raise ValueError("a size of 0 would let no adapter load")
    return size


def _count_or_auto(value: object, check: ValidatorFunctionWrapHandler) -> object:
    try:
        return check(value)
    except ValidationError:
        raise ValueError(f"should be auto, or a whole number from 1 to {MAX_COUNT}") from None


MAX_COUNT = 4096
CountOrAuto = Annotated[
    Annotated[int, Field(ge=1, le=MAX_COUNT)] | Literal["auto"],
    WrapValidator(_count_or_auto),
    WithJsonSchema(
        {"type": ["integer", "string"], "minimum": 1, "maximum": MAX_COUNT, "pattern": "^auto$"}
    ),
]
Endpoint = Annotated[
    str,
    _text_like(ENDPOINT_PATTERN, "https://HOST:PORT"),
    WithJsonSchema({"type": "string", "pattern": f"^{ENDPOINT_PATTERN}$"}),
]
BucketUri = Annotated[
    str,
    _text_like(ARCHIVE_URI_PATTERN, "s3://BUCKET/PREFIX"),
    WithJsonSchema({"type": "string", "pattern": f"^{ARCHIVE_URI_PATTERN}$"}),
]
Size = Annotated[int, BeforeValidator(parse_size), quantity_schema("size")]
Seconds = Annotated[float, BeforeValidator(parse_duration), quantity_schema("duration")]
Prefix = Annotated[
    str, AfterValidator(check_prefix), WithJsonSchema({"type": "string", "pattern": PREFIX_PATTERN})
]
ServerUrl = Annotated[
    str,
    _text_like(r"https?://[-\w.:\[\]]+(/[-\w./]*)?", "http://127.0.0.1:8000"),
    AfterValidator(lambda url: url.rstrip("/").removesuffix("/v1")),
]
SocketUrl = Annotated[
    str, _text_like(r"tcp://[-\w.:*\[\]]+:\d{1,5}|ipc://[ -~]+", "tcp://127.0.0.1:5557")
]
VllmArgument = Annotated[
    str, Field(pattern=r"^[^\x00]*$", max_length=65536), AfterValidator(check_argument)
]
Limit = Annotated[int, Field(ge=1, le=10**12)]
ModelName = Annotated[str, Field(min_length=1, max_length=4096)]
GIB = 1024**3
_ALREADY_RUNNING = "the vLLM at vllm.url is running already, so set it there"


class AdapterCacheSettings(Schema):
    device_size: Annotated[Size, AfterValidator(_above_zero)] | None = None
    """Device memory for the adapters in slots. By default, it follows from the device."""
    ram_size: Size = 1 * GIB
    """Host RAM for adapters, so that loading one into a slot reads no file."""
    disk_size: Size = 20 * GIB
    """Disk for the agent's own copies of adapter files."""


class DeviceTierSettings(Schema):
    size: Size | None = None
    """Device memory for KV blocks: by default 2Gi on a CPU, and on a GPU most of what is free."""


class RamTierSettings(Schema):
    enabled: bool = True
    """Whether conversations are kept in host RAM, for when the device has evicted them."""
    size: Size = 4 * GIB
    """The most host RAM that they take."""
    slots: int = Field(default=4096, ge=1)
    """The most conversations in RAM."""
    min_tokens: int = Field(default=256, ge=0)
    """A shorter conversation passes this tier by."""
    free_floor: Size = 1 * GIB
    """Memory to leave free, on the machine and in the container. Below it, blocks are dropped."""


class DiskTierSettings(Schema):
    enabled: bool | None = None
    """Whether this disk is used. By default, if it has a path."""
    path: str | None = Field(default=None, pattern=r"^[^\x00]+$", max_length=2048)
    """A folder, in which each agent makes its own."""
    size: Size = 20 * GIB
    """The most that an agent's files take."""
    max_size: Size | None = None
    """The most that `size` may be raised to live. On an emptyDir, the chart makes it twice that."""
    min_tokens: int = Field(default=512, ge=0)
    """A shorter conversation passes this tier by."""
    daily_write_budget: Size | None = None
    """The most that an agent writes in 24 hours. By default, there is no limit."""
    ttl: Seconds = 168 * 3600.0
    """A conversation unused for this long leaves the disk."""

    @model_validator(mode="after")
    def _can_keep_something(self) -> Self:
        if self.enabled and self.path is None:
            raise ValueError("it is enabled, and needs a path")
        if self.max_size and self.size > self.max_size:
            raise ValueError("its size is over its maxSize: configure a larger one, and restart")
        if not self.ttl:
            raise ValueError("a ttl of 0 would keep nothing: set a longer one")
        return self


class KvSettings(Schema):
    device: DeviceTierSettings = DeviceTierSettings()
    ram: RamTierSettings = RamTierSettings()
    fast: DiskTierSettings = DiskTierSettings()
    cold: DiskTierSettings = DiskTierSettings()
    restore: Literal["auto", "always"] = "auto"
    """`auto` recomputes a prefix when that is faster than reading it back."""

    @property
    def all_disks(self) -> dict[str, DiskTierSettings]:
        """Return the disk tiers, enabled or not, with the faster first."""
        return {"fast": self.fast, "cold": self.cold}

    @property
    def disks(self) -> dict[str, DiskTierSettings]:
        """Return the disk tiers that are enabled, with the faster first."""
        disks = self.all_disks.items()
        return {name: d for name, d in disks if d.path and d.size and d.enabled is not False}


class VllmSettings(Schema):
    url: ServerUrl | None = None
    """A running vLLM to attach to. By default, each agent gets one of its own."""
    events_url: SocketUrl | None = None
    """With `url`: where its KV events are. By default, where /kv_event_sources says."""
    replay_url: SocketUrl | None = None
    """With `url`: where it replays them. By default, where /kv_event_sources says."""
    python: str | None = Field(default=None, pattern=r"^[^\x00]+$", max_length=2048)
    """The interpreter that has vLLM. By default Lorakeet's own, or else that of `vllm` on PATH."""
    tensor_parallel_size: int = Field(default=1, ge=1, le=64)
    """The GPUs that each vLLM splits the model over."""
    extra_args: list[VllmArgument] = Field(default_factory=list, max_length=256)
    """More arguments for its server, such as --quantization=fp8."""


def _check_template(source: str) -> str:
    if fault := syntax_fault(source):
        raise ValueError(f"it {fault}")
    return source


def _changed_keys(settings: Schema, prefix: str = "") -> Iterator[str]:
    """Yield the keys whose value is not the default. An agent is sent all keys, set or not."""
    for name, field in type(settings).model_fields.items():
        key = prefix + (field.alias or name)
        value = getattr(settings, name)
        if isinstance(value, Schema):
            yield from _changed_keys(value, f"{key}.")
        elif value != field.get_default(call_default_factory=True):
            yield key


class PoolSettings(Schema):
    """One base model on a set of agents. Sizes and counts are per agent."""

    model: ModelName
    """A Hugging Face model name, or a folder."""
    served_names: list[ModelName] = Field(default_factory=list)
    """What clients call the base model. By default, `model`."""
    accepted_base_models: list[ModelName] | None = None
    """What else an adapter may name as its base, with `*` for any text. By default, anything."""
    chat_template: (
        Annotated[str, Field(max_length=256 * 1024), AfterValidator(_check_template)] | None
    ) = None
    """Jinja text, in place of the model's template. An adapter's own still wins."""
    engine: Literal["torch", "vllm"] = "torch"
    """What runs the model: the built-in engine, or a vLLM server beside each agent."""
    vllm: VllmSettings = VllmSettings()
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is float32 on a CPU and bfloat16 on CUDA."""
    kernels: Literal["auto", "torch"] = "auto"
    """`auto` is C++ on a CPU and Triton on CUDA, if they pass a check. `torch` is far slower."""
    slots: CountOrAuto = "auto"
    """Adapters on the device at once. `auto` is as many as fit in its memory for adapters."""
    max_pinned: int | None = Field(default=None, ge=0)
    """Slots that pins may take, at most all but one. By default, half of them or of the memory."""
    idle_after: Seconds = 300.0
    """An adapter unused for this long is evicted first, whatever its priority."""
    max_rank: int = Field(default=64, ge=1, le=1024)
    """The highest LoRA rank that a slot holds."""
    max_seqs: CountOrAuto = "auto"
    """Requests in the running batch. `auto` is 32 on a CPU, and 256 on a GPU."""
    max_model_len: int | None = Field(default=None, ge=2)
    """Prompt plus reply, in tokens. By default, what both the model and the KV cache allow."""
    adapters: AdapterCacheSettings = AdapterCacheSettings()
    kv: KvSettings = KvSettings()

    @model_validator(mode="after")
    def _engine_applies_them_all(self) -> Self:
        changed = list(_changed_keys(self))
        for keys, why in self._ignored_keys():
            for key in changed:
                if any(f"{key}.".startswith(f"{each}.") for each in keys):
                    raise ValueError(f"{key} is refused: {why}")
        if self.engine == "vllm" and self.max_rank > LORA_RANKS[-1]:
            raise ValueError(f"maxRank is at most {LORA_RANKS[-1]} on vLLM")
        return self

    def _ignored_keys(self) -> Iterator[tuple[list[str], str]]:
        """Yield groups of keys that this pool's engine would ignore, each with the reason."""
        if self.engine != "vllm":
            yield ["vllm"], "it needs engine: vllm"
            return
        yield ["kernels"], "vLLM has no such setting"
        if self.vllm.url:
            launch = ["vllm.python", "vllm.tensorParallelSize", "vllm.extraArgs", "dtype"]
            yield [*launch, "kv.device"], _ALREADY_RUNNING
        else:
            yield ["vllm.eventsUrl", "vllm.replayUrl"], "it needs vllm.url"

    @model_validator(mode="after")
    def _leave_a_slot_unpinned(self) -> Self:
        if self.slots != "auto" and (self.max_pinned or 0) >= self.slots:
            raise ValueError(
                f"maxPinned ({self.max_pinned}) must be below slots ({self.slots}), "
                "so that unpinned adapters can be served"
            )
        return self

    @property
    def fixed_slots(self) -> int | None:
        return None if self.slots == "auto" else self.slots

    @property
    def fixed_max_seqs(self) -> int | None:
        return None if self.max_seqs == "auto" else self.max_seqs

    @property
    def base_names(self) -> tuple[str, ...]:
        return tuple(self.served_names or [self.model])


class SourceSettings(Schema):
    allowed_prefixes: list[Prefix] | None = None
    """Where Adapters may point, with `{namespace}` for their own. By default, anywhere."""
    s3_endpoints: list[Endpoint] | None = None
    """The S3 servers that a tenant's Secret may name. By default, none if prefixes are set."""
    max_size: Size = DEFAULT_MAX_SOURCE_BYTES
    """The most that an adapter's files may take, and an https:// archive packed or unpacked."""
    history_limit: int = Field(default=5, ge=0, le=50)
    """The revisions that each Adapter can be rolled back to, with the served one."""
    archive_uri: BucketUri | None = None
    """s3://BUCKET/PREFIX, where each revision is written before it takes traffic."""
    archive_secret_ref: SecretRef | None = None
    """The archive's credentials, in Lorakeet's own namespace. By default, the ambient ones."""
    adopt_archive_of: Label | None = None
    """The id of a lost installation, whose archive this one takes over."""

    @model_validator(mode="after")
    def _secret_has_a_use(self) -> Self:
        if self.archive_secret_ref and not self.archive_uri:
            raise ValueError("archiveSecretRef needs an archiveUri")
        if self.adopt_archive_of and not self.archive_uri:
            raise ValueError("adoptArchiveOf needs an archiveUri")
        return self


class TenantSettings(Schema):
    """What a namespace may do. A key that is not set is taken from `*`, or else has no limit."""

    pools: list[Label] | None = None
    """The pools that its Adapters may use, and that its keys may call."""
    max_pins: int | None = Field(default=None, ge=0)
    """The pinned replicas that it may hold in each pool."""
    max_priority: Priority | None = None
    """A higher priority counts as this one."""
    allowed_prefixes: list[Prefix] | None = None
    """In place of sources.allowedPrefixes."""
    requests_per_minute: Limit | None = None
    """A minute's worth may come at once."""
    tokens_per_minute: Limit | None = None
    """Prompt tokens, cached or not, and output tokens."""
    max_requests: Limit | None = None
    """Requests at once, running or waiting."""
    max_wait: Seconds | None = None
    """How long a request waits for its pool to have an agent, and for its turn. By default, 10m."""

    @model_validator(mode="after")
    def _can_wait(self) -> Self:
        if self.max_wait == 0:
            raise ValueError("a maxWait of 0 would let no adapter load: set a longer one")
        return self


class RoutingSettings(Schema):
    policy: Policy = "lorakeet"
    """How an agent is chosen. The other four are baselines."""
    added_work_weight: float = Field(default=Routing.added_work_weight, ge=0, le=100)
    """For lorakeet: what a second of added work costs, in seconds of waiting."""
    load_factor: float = Field(default=Routing.load_factor, ge=1, le=100)
    """For consistent-hash: an agent with a longer queue than this many times the mean is passed."""
    max_imbalance: Seconds = Routing.max_imbalance
    """For longest-prefix: an agent whose queue is this much longer than the shortest is passed."""


class AuthSettings(Schema):
    require_keys: bool | None = None
    """Whether clients need an API key. By default, yes from the first sign of one onwards."""


class Settings(Schema):
    pools: dict[Label, PoolSettings] = Field(min_length=1)
    sources: SourceSettings = SourceSettings()
    tenants: dict[Tenants, TenantSettings] = Field(default_factory=dict)
    routing: RoutingSettings = RoutingSettings()
    auth: AuthSettings = AuthSettings()

    def pool(self, name: str) -> PoolSettings:
        if name not in self.pools:
            raise SetupError(f"there is no pool {quoted(name)}; pools: {', '.join(self.pools)}")
        return self.pools[name]

    @property
    def base_models(self) -> dict[str, str]:
        """Return the pool of each name by which clients may call a base model."""
        return {
            name: pool
            for pool, own in self.pools.items()
            for name in (*own.base_names, BASE_MODEL_PREFIX + pool)
        }

    def tenant(self, namespace: str) -> TenantSettings:
        common, own = (self.tenants.get(key, TenantSettings()) for key in (EVERY_TENANT, namespace))
        return common.model_copy(update=own.model_dump(exclude_none=True))

    @model_validator(mode="after")
    def _tenants_name_real_pools(self) -> Self:
        for name, tenant in self.tenants.items():
            for pool in tenant.pools or ():
                if pool not in self.pools:
                    raise ValueError(f"tenants.{name}.pools names {pool}, which is not a pool")
        return self

    @model_validator(mode="after")
    def _each_name_means_one_pool(self) -> Self:
        owners = {BASE_MODEL_PREFIX + pool: pool for pool in self.pools}
        for pool, settings in self.pools.items():
            for name in settings.base_names:
                if owners.setdefault(name, pool) != pool:
                    raise ValueError(
                        f"pools {owners[name]} and {pool} both answer to {quoted(name)}: "
                        "give them different servedNames"
                    )
        return self
