"""The messages between operator, agents and routers.

They are plain dataclasses, so that the engine can use them without pydantic; `codec` checks and
versions them. To tolerate one release of skew, give a new field a default and never change what
an old one means.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from lorakeet_core.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.errors import Failure

DESIRED_PATH = "/v1/desired"
GENERATE_PATH = "/v1/generate"
STATE_PATH = "/v1/state"
TOKENIZERS_PATH = "/v1/tokenizers"
REVISIONS_PATH = "/v1/revisions"
OVERRIDES_PATH = "/v1/overrides"

MAX_VOCAB_SIZE = 2**20
DEFAULT_MAX_SOURCE_BYTES = 10 * 1024**3
BASE_TOKENIZER = ""
"""In place of a digest, for an adapter whose tokenizer is as good as its base model's."""

DEVICE = "device"
TIERS = (DEVICE, "ram", "fast", "cold")

# An agent writes to each open stream this often, so a longer silence means that it is gone.
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 15.0
DEFAULT_MAX_WAIT_SECONDS = 600.0
# Below this, dividing by the temperature overflows, and the result is greedy anyway.
_GREEDY_BELOW = 1e-5

SettingValue = bool | int | str
Overrides = dict[str, SettingValue]
"""One pool's, by the keys of `overrides.LIVE_SETTINGS`."""
Level = Literal["absent", "disk", "ram", "slot"]


@dataclass(frozen=True)
class _Within:
    """Bounds that `codec` has pydantic check natively, though this module never imports it."""

    least: float
    most: float

    def __get_pydantic_core_schema__(self, kind: type, schema_of: Callable[[type], Any]) -> Any:
        return schema_of(kind) | {"ge": self.least, "le": self.most}


# Routers divide by these and average them over a pool, so one agent's could stop them all.
Whole = Annotated[int, _Within(-(2**63), 2**64 - 1)]
"""All that MessagePack has. Digits sent as text would be read as a number of any size."""
Positive = Annotated[int, _Within(1, 2**64 - 1)]
Seconds = Annotated[float, _Within(0, 1e12)]
FatalFiles = tuple[tuple[str, Seconds], ...]
"""Files that agents have died of reading, each with the Unix time until which it is refused."""


@dataclass(frozen=True, order=True)
class Stamp:
    """Orders what operators publish: the leader's term, then its own count."""

    term: int = 0
    sequence: int = 0


# Operator to agent.


@dataclass(frozen=True)
class ResolveOrder:
    """Read a source, check it, and report its digest or a refusal."""

    id: str
    uri: str
    prefixes: tuple[str, ...] | None = None
    """Where the source, its links and its redirects may lead. None is anywhere."""
    name: str = ""
    """The adapter's."""
    secret: str | None = None
    """A key of `Credentials.secrets`."""
    digest: str | None = None
    """What the files must have."""
    recall: bool = False
    """The digest is one of the adapter's own, so any copy of it will do."""
    once: bool = False
    """Only the first files that it finds will do, or the next upload would take traffic unasked."""
    # These two tell an agent what an earlier one found, so learning them starts no new read.
    first_digest: str | None = field(default=None, compare=False)
    """That of the files which this uri and version stand for."""
    is_awaited: bool = field(default=False, compare=False)
    """The files were missing or changing, so they may yet be incomplete."""
    may_be_archived: bool = False
    """The Adapter may have been restored with no status, so the digest may be in its archive."""


@dataclass(frozen=True)
class KnownRevision:
    """A revision that any agent of the pool may load on demand."""

    id: RevisionId
    uri: str
    priority: int = 0
    holders: tuple[str, ...] = ()
    """The agents that keep its files."""
    prefixes: tuple[str, ...] | None = None
    """As in `ResolveOrder`, like the next field, for when the source must be read again."""
    secret: str | None = None
    history: tuple[str, ...] = ()
    """Former revisions, newest first. The holders keep their files while there is room."""
    in_demand: bool = False
    """Every agent with free room keeps a copy."""


@dataclass(frozen=True)
class SourcePolicy:
    max_size: int = DEFAULT_MAX_SOURCE_BYTES
    s3_endpoints: tuple[str, ...] | None = None
    """Those that a tenant's Secret may name. None is any."""
    archive_uri: str | None = None
    archive_secret: str | None = None
    installation: str = ""
    """The id by which the archive knows its owner. An operator of the last release sends none."""
    adopts_archive_of: str | None = None


@dataclass(frozen=True, repr=False)
class Credentials:
    """Those that an agent needs just now. It keeps them only in memory."""

    secrets: dict[str, dict[str, str]] = field(default_factory=dict)
    """By `namespace/name`."""
    uris: dict[str, str] = field(default_factory=dict)
    """Those that have a hidden part, by the adapter's name, a space and their public form."""


@dataclass(frozen=True)
class DesiredState:
    stamp: Stamp = Stamp()
    revisions: tuple[KnownRevision, ...] = ()
    pin: tuple[RevisionId, ...] = ()
    warm: tuple[RevisionId, ...] = ()
    """Load these once, unpinned: each is about to take over a pin."""
    resolve: tuple[ResolveOrder, ...] = ()
    peers: dict[str, str] = field(default_factory=dict)
    """The URL of each other agent, those of its own pool first."""
    keep_retired: bool = False
    """A router has an old catalog, and may ask for revisions that are no longer listed."""
    released: bool = False
    """To a leaving agent: others now have its pins and files."""
    sources: SourcePolicy = SourcePolicy()
    credentials: Credentials = field(default_factory=Credentials)
    overrides: Overrides = field(default_factory=dict)
    overrides_unknown: bool = False
    """The operator has yet to read them, so the agent keeps those that it has."""
    lingering: tuple[RevisionId, ...] = ()
    """Retired revisions that replies still run on. Any agent may have to finish one of those."""
    shelved: tuple[str, ...] = ()
    """The digests of Adapters that have left and may return. Their files stay in free room."""
    fatal_files: FatalFiles = ()
    """Those that the agents of its pool report."""


@dataclass(frozen=True)
class DesiredChange:
    """For an agent that holds the state stamped `base`."""

    base: Stamp
    state: DesiredState
    """Whole, but for the revisions that are as they were."""
    dropped: tuple[RevisionId, ...] = ()


# Router to operator, and back.


@dataclass(frozen=True)
class OverrideOrder:
    """Make all of these changes, or none."""

    pool: str
    changes: dict[str, SettingValue | None]
    """None resets a setting."""


@dataclass(frozen=True)
class OverrideAnswer:
    stamp: Stamp = Stamp()
    """That of a catalog which shows the changes."""
    refusals: dict[str, str] = field(default_factory=dict)
    failure: Failure | None = None


# Router to agent, and back.


@dataclass(frozen=True)
class Grammar:
    """What the reply's text must match."""

    lark: str
    """In llguidance's dialect."""
    end_tokens: tuple[int, ...]
    own_tokenizer: bool = False
    """Whether the reply is decoded with the adapter's, if it has one."""


@dataclass(frozen=True)
class Steering:
    """Only for an agent that `steers`: any other would ignore it."""

    logit_bias: tuple[tuple[int, float], ...] = ()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_p: float = 0.0
    min_tokens: int = 0
    logprobs: int | None = None
    """How many of the likeliest tokens to report, beside the chosen one."""
    grammar: Grammar | None = None
    continued: int = 0
    """So many of the prompt's last tokens are the reply's, from an agent that failed."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    stop_tokens: tuple[int, ...] = ()
    steering: Steering | None = None
    seed_is_given: bool = True
    """If not, an engine for which seeds cost time may draw as it likes."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    def after(self, tokens: int) -> "Sampling":
        """The settings for the rest of a reply, once so many tokens have joined its prompt."""
        steering = self.steering
        if steering:
            steering = replace(steering, continued=steering.continued + tokens)
        return replace(self, max_tokens=self.max_tokens - tokens, steering=steering)


@dataclass(frozen=True)
class GenerateRequest:
    id: str
    router: str
    model_identity: str
    revision: RevisionId | None
    tenant: str
    salt: str | None
    prompt: list[int]
    sampling: Sampling
    expected_hit_tokens: int = 0
    max_wait: float = DEFAULT_MAX_WAIT_SECONDS
    """For its adapter and a place in the batch."""
    packed_prompt: bytes = b""
    """In place of `prompt`, for an agent that takes it: as `pack_tokens` makes it."""
    traceparent: str = ""
    """The W3C context of the router's span for this call, if it has one."""


@dataclass(frozen=True)
class Timings:
    """What a request waited for on an agent. The seconds add up to its first token's time there."""

    queue: float = 0.0
    """A place in the batch, and its turn in the engine."""
    slot_wait: float = 0.0
    adapter_load: float = 0.0
    restore: float = 0.0
    prefill: float = 0.0
    adapter_level: Level = "slot"
    """Where its adapter was when it came."""
    hit_tokens: dict[str, Whole] = field(default_factory=dict)
    """By the tier that they came from."""


@dataclass(frozen=True)
class Logprobs:
    """The model's own, before any steering or temperature."""

    chosen: float
    top: tuple[tuple[Whole, float], ...] = ()


@dataclass(frozen=True)
class Output:
    """A piece of a reply. One with no tokens, finish or failure is a heartbeat."""

    tokens: tuple[Whole, ...] = ()
    cached_tokens: Whole = 0
    """Until the output that finishes the reply, it may be an estimate."""
    finish: Literal["stop", "length", "abort"] | None = None
    failure: Failure | None = None
    timings: Timings | None = None
    """With the first token."""
    logprobs: tuple[Logprobs, ...] = ()
    """For each token, if they were asked for."""

    @property
    def is_last(self) -> bool:
        return self.finish is not None or self.failure is not None


@dataclass(frozen=True)
class TokenizerBundle:
    """All that a router needs to turn text into a model's tokens, and back."""

    tokenizer_json: str
    chat_template: str | None
    special_tokens: dict[str, str]
    stop_tokens: tuple[int, ...]


@dataclass(frozen=True)
class NewToken:
    """One of tokenizer.json's added tokens."""

    content: str
    special: bool = False
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


@dataclass(frozen=True)
class Frame:
    """The tokens that go around a prompt that no template has made."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


@dataclass(frozen=True)
class OwnTokenizer:
    """An adapter's, as changes to a `TokenizerBundle`. A field that is None is the bundle's."""

    base: str
    chat_template: str | None
    special_tokens: dict[str, str]
    stop_tokens: tuple[int, ...]
    frame: Frame
    added_tokens: tuple[NewToken, ...] | None
    """All of them, in the order of their ids."""
    vocabulary: str | None
    """The digest of a whole tokenizer.json."""


# The state stream, from an agent to routers and the operator.


@dataclass(frozen=True)
class AgentInfo:
    """What stays the same for as long as an agent's process lives."""

    pid: Whole
    model_identity: str
    tokenizer: str
    vocab_size: Whole
    max_model_len: Whole
    max_seqs: Positive
    slots: Whole
    max_pinned: Whole
    name: str = ""
    serves_own_tokenizers: bool = False
    keeps_history: bool = False
    """It also reads remote sources, recalls revisions and writes the archive."""
    takes_packed_prompts: bool = False
    device_bytes: Whole = 0
    """What it has allocated for KV, which no override can exceed."""
    steers: bool = False
    block_tokens: Positive = BLOCK_TOKENS
    """Its engine reuses a prefix in multiples of this."""
    needs_tag_ids: bool = False
    """Its engine matches an added token such as <tool_call> by id, and never as text."""
    step_tokens: Whole = 0
    """The most prompt tokens in one step, or 0 if its engine does not say."""
    runs_short_first: bool = False
    """Its engine lets a short prompt pass long ones."""
    fatal_files: FatalFiles = ()


@dataclass(frozen=True)
class Holding:
    """Where one agent has a revision."""

    id: RevisionId
    level: Level = "absent"
    pinned: bool = False
    warmed: bool = False
    failure: Failure | None = None
    vocab_size: Whole | None = None
    tokenizer: str | None = None
    """The digest of its `OwnTokenizer`. Both fields are None until the agent knows."""
    tokenizer_failure: Failure | None = None


@dataclass(frozen=True)
class Resolution:
    """The answer to a `ResolveOrder`."""

    order: str
    digest: str | None = None
    own_tokenizer: str | None = None
    """How the adapter's tokenizer differs from the base model's, if it does."""
    failure: Failure | None = None
    tokenizer_failure: Failure | None = None
    """Why it can be served only with the base model's."""
    base_model: str | None = None
    first_digest: str | None = None
    """As in the order, once the agent knows it."""
    is_final: bool = False
    """The files themselves are refused, and the agent will not read the source again."""


@dataclass(frozen=True)
class Load:
    """Work accepted and not yet done."""

    requests: Whole = 0
    prefill_tokens: Whole = 0
    decode_tokens: Whole = 0
    prompts: Whole = 0
    """The requests that have had no token yet."""


@dataclass(frozen=True)
class Rates:
    """Measured seconds."""

    step: Seconds = 0.0
    """A decoding step of one sequence."""
    decode_token: Seconds = 0.0
    """What each further sequence adds to a step."""
    prefill_token: Seconds = 0.0
    fetch: Seconds = 0.0
    """An adapter's way from a peer or its source to the disk store."""
    read: Seconds = 0.0
    """From the store to host RAM."""
    copy: Seconds = 0.0
    """From host RAM to a slot."""


@dataclass(frozen=True)
class TierStats:
    bytes: Whole = 0
    hit_tokens: Whole = 0
    written_bytes: Whole = 0
    dropped: Whole = 0
    size: Whole = 0
    spills: Whole = 0
    """Conversations that it took from a level above."""
    read_bytes: Whole = 0
    drops: dict[str, Whole] = field(default_factory=dict)
    """Blocks, by reason."""
    faults: dict[str, Whole] = field(default_factory=dict)
    failing: bool = False
    restore_token: Seconds | None = None
    """Measured seconds, or 0 before the first restore. None if the agent would not read it now."""
    held_bytes: Whole = 0
    """Of the device: what requests are using, and cannot be evicted."""
    budget_left: Whole | None = None
    """Of a disk with a daily write budget: the bytes that it may write now."""
    restore_seconds: Seconds | None = None
    """Spent on restores, failed ones too. None for the device, and from an older agent."""
    block_bytes: Whole = 0
    """Below the device: what one of its blocks takes once it is back there."""


@dataclass(frozen=True)
class Gauges:
    """The small part of an agent's state, sent whole with every update."""

    running: Whole = 0
    waiting: Whole = 0
    spare_slots: Whole = 0
    """Slots that are empty, or that could be emptied at once."""
    load: dict[str, Load] = field(default_factory=dict)
    """By the router that sent the work, since each knows its own share sooner than we say it."""
    rates: Rates = Rates()
    tiers: dict[str, TierStats] = field(default_factory=dict)
    leaving: bool = False
    """It is about to stop, and serves on while its pins and files are placed elsewhere."""
    closed: bool = False
    """It is finishing its requests, and wants no more."""
    in_use: tuple[str, ...] = ()
    """The adapters that running requests are using."""
    retired_in_use: tuple[RevisionId, ...] = ()
    """The revisions that requests hold, though the desired state no longer lists them."""
    checking_for: tuple[str, ...] = ()
    """The tenants whose new files it is reading, which are the likelier cause if it dies now."""


@dataclass(frozen=True)
class Tuning:
    """What an agent has made of its pool's overrides."""

    applied: Overrides = field(default_factory=dict)
    needless: tuple[str, ...] = ()
    """Of those, the ones that its own settings say as well."""
    refusals: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StateUpdate:
    """A snapshot if it has `info`; otherwise what changed since update `sequence - 1`."""

    epoch: str
    sequence: Whole
    gauges: Gauges
    info: AgentInfo | None = None
    holdings: tuple[Holding, ...] = ()
    dropped_holdings: tuple[RevisionId, ...] = ()
    resolutions: tuple[Resolution, ...] | None = None
    """All of them, or None if none changed."""
    blocks: tuple[bytes, ...] = ()
    dropped_blocks: tuple[bytes, ...] = ()
    """These two are the device's. The next two are by tier, for those below it."""
    landmarks: dict[str, tuple[bytes, ...]] = field(default_factory=dict)
    dropped_landmarks: dict[str, tuple[bytes, ...]] = field(default_factory=dict)
    copies: dict[str, bool] = field(default_factory=dict)
    """Not for routers. By digest: true if it is in the store, false if it could not be kept."""
    dropped_copies: tuple[str, ...] = ()
    tuning: Tuning | None = None
    """None if it has not changed."""

    @property
    def concerns_operator(self) -> bool:
        holdings = self.holdings or self.dropped_holdings or self.copies or self.dropped_copies
        has_news = self.info or holdings or self.tuning or self.gauges.leaving
        return bool(has_news) or self.resolutions is not None
