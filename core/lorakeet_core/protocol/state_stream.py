"""MERGED: write a docstring."""

from dataclasses import dataclass, field

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.protocol.common import AdapterLocation, FatalFiles, Overrides, Positive, Seconds

# The state stream, from an agent to routers and the operator.


@dataclass(frozen=True)
class AgentInfo:
    """What stays the same for as long as an agent's process lives."""

    pid: int
    model_identity: str
    tokenizer: str
    vocab_size: int
    max_model_len: int
    max_seqs: Positive
    slots: int
    max_pinned: int
    name: str = ""
    device_bytes: int = 0
    """What it has allocated for KV, which no override can exceed."""
    block_tokens: Positive = BLOCK_TOKENS
    """Its engine reuses a prefix in multiples of this."""
    needs_tag_ids: bool = False
    """Its engine matches an added token such as <tool_call> by id, and never as text."""
    step_tokens: int = 0
    """The most prompt tokens in one step, or 0 if its engine does not say."""
    runs_short_first: bool = False
    """Its engine lets a short prompt pass long ones."""
    fatal_files: FatalFiles = ()


@dataclass(frozen=True)
class RevisionState:
    """Where one agent has a revision."""

    id: RevisionId
    level: AdapterLocation = "absent"
    pinned: bool = False
    warmed: bool = False
    failure: Failure | None = None
    vocab_size: int | None = None
    tokenizer: str | None = None
    """The digest of its `AdapterTokenizer`. Both fields are None until the agent knows."""
    tokenizer_failure: Failure | None = None


@dataclass(frozen=True)
class Resolution:
    """The answer to a `ResolveRequest`."""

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

    requests: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    prompts: int = 0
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
    bytes: int = 0
    hit_tokens: int = 0
    written_bytes: int = 0
    dropped: int = 0
    size: int = 0
    spills: int = 0
    """Conversations that it took from a level above."""
    read_bytes: int = 0
    drops: dict[str, int] = field(default_factory=dict)
    """Blocks, by reason."""
    faults: dict[str, int] = field(default_factory=dict)
    failing: bool = False
    restore_token: Seconds | None = None
    """Measured seconds, or 0 before the first restore. None if the agent would not read it now."""
    held_bytes: int = 0
    """Of the device: what requests are using, and cannot be evicted."""
    budget_left: int | None = None
    """Of a disk with a daily write budget: the bytes that it may write now."""
    restore_seconds: Seconds | None = None
    """Spent on restores, failed ones too. None for the device."""
    block_bytes: int = 0
    """Below the device: what one of its blocks takes once it is back there."""


@dataclass(frozen=True)
class Gauges:
    """The small part of an agent's state, sent whole with every update."""

    running: int = 0
    waiting: int = 0
    spare_slots: int = 0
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
class OverrideStatus:
    """What an agent has made of its pool's overrides."""

    applied: Overrides = field(default_factory=dict)
    needless: tuple[str, ...] = ()
    """Of those, the ones that its own settings say as well."""
    refusals: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StateUpdate:
    """A snapshot if it has `info`; otherwise what changed since update `sequence - 1`."""

    epoch: str
    sequence: int
    gauges: Gauges
    info: AgentInfo | None = None
    holdings: tuple[RevisionState, ...] = ()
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
    tuning: OverrideStatus | None = None
    """None if it has not changed."""

    @property
    def concerns_operator(self) -> bool:
        holdings = self.holdings or self.dropped_holdings or self.copies or self.dropped_copies
        has_news = self.info or holdings or self.tuning or self.gauges.leaving
        return bool(has_news) or self.resolutions is not None
