"""The stream of `StateUpdate` messages in which an agent reports to routers and the operator."""

from dataclasses import dataclass, field

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.protocol.common import AdapterLocation, FatalFiles, Overrides, Positive, Seconds
from lorakeet_core.protocol.footprint import ONE_SLOT, UNLIMITED, Footprint
from lorakeet_core.protocol.purges import PurgeStatus
from lorakeet_core.protocol.tokenizer import SamplingDefaults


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
    """The device memory that the agent has allocated for KV, which no override can exceed."""
    block_tokens: Positive = BLOCK_TOKENS
    """The engine reuses a cached prefix in multiples of this many tokens."""
    needs_tag_ids: bool = False
    """Whether the engine matches an added token such as <tool_call> by id, and never as text."""
    step_tokens: int = 0
    """The most prompt tokens in one step, or 0 if the engine does not say."""
    runs_short_first: bool = False
    """Whether the engine lets a short prompt pass long ones."""
    no_tiers_because: str | None = None
    """Why the agent has no KV tiers below its device, if its engine rules them out."""
    fatal_files: FatalFiles = ()
    adapter_room: Footprint | None = None
    """The device's room for adapters. With None, only `slots` limits them."""
    pin_room: Footprint | None = None
    """The part of that room which pins may take. With None, only `max_pinned` limits them."""
    auto_slots: bool = False
    """Whether the setting is `slots: auto`. Routers then keep only some slots' tokenizers."""
    sampling_defaults: SamplingDefaults | None = None
    """The base model's. An agent that leaves them out reports no adapter's either."""
    # Protocol 1 reads a missing flag as false, and a peer would then use the wrong tokenizer or
    # drop an adapter's history. Nothing here reads these two, and they go with that version.
    serves_own_tokenizers: bool = True
    keeps_history: bool = True

    @property
    def counts_sizes(self) -> bool:
        """Whether each adapter takes its own size. Slots that are all alike never limit extras."""
        return self.adapter_room is not None and self.adapter_room.extras_bytes < UNLIMITED

    @property
    def room_for_adapters(self) -> Footprint:
        return (self.counts_sizes and self.adapter_room) or Footprint.room_for(self.slots)

    @property
    def room_for_pins(self) -> Footprint:
        return (self.counts_sizes and self.pin_room) or Footprint.room_for(self.max_pinned)


@dataclass(frozen=True)
class RevisionState:
    """Where one agent has one revision. The stream calls this a holding."""

    id: RevisionId
    level: AdapterLocation = "absent"
    pinned: bool = False
    warmed: bool = False
    """Whether the agent has loaded the revision, as `DesiredState.warm` asked."""
    failure: Failure | None = None
    vocab_size: int | None = None
    tokenizer: str | None = None
    """The digest of its `AdapterTokenizer`. This and `vocab_size` are None until they are known."""
    tokenizer_failure: Failure | None = None
    footprint: Footprint = ONE_SLOT
    """What it takes of this agent's device. This and the rest are known when `vocab_size` is."""
    invocation: tuple[int, ...] = ()
    """The tokens that turn it on, if it is an activated adapter."""
    sampling_defaults: SamplingDefaults | None = None
    """Its own, or None if it has the base model's."""


@dataclass(frozen=True)
class Resolution:
    """An agent's answer to the `ResolveRequest` whose id is `order`."""

    order: str
    digest: str | None = None
    own_tokenizer: str | None = None
    """How the adapter's tokenizer differs from the base model's, if it does."""
    failure: Failure | None = None
    tokenizer_failure: Failure | None = None
    """Why the adapter can be served only with the base model's tokenizer."""
    base_model: str | None = None
    first_digest: str | None = None
    """This is as in `ResolveRequest`, once the agent knows it."""
    is_final: bool = False
    """Whether the files themselves are refused, so that the source will not be read again."""
    has_no_effect: bool = False


@dataclass(frozen=True)
class Load:
    """The work that an agent has accepted and not yet done."""

    requests: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    prompts: int = 0
    """The requests that have had no token yet."""


@dataclass(frozen=True)
class Rates:
    """The times that an agent has measured, in seconds, from which routers predict latency."""

    step: Seconds = 0.0
    """The time of a decoding step with one sequence."""
    decode_token: Seconds = 0.0
    """The time that each further sequence adds to a step."""
    prefill_token: Seconds = 0.0
    adapter_byte: Seconds = 0.0
    """The time that a step takes to read each byte of the distinct adapters in its batch."""
    fetch: Seconds = 0.0
    """The time to bring an adapter from a peer or its source to the disk store."""
    read: Seconds = 0.0
    """The time to read an adapter from the disk store into host RAM."""
    copy: Seconds = 0.0
    """The time to copy an adapter from host RAM into a slot."""


@dataclass(frozen=True)
class TierStats:
    """The figures of one KV tier of one agent. It holds `bytes`, and may hold `size`."""

    bytes: int = 0
    hit_tokens: int = 0
    written_bytes: int = 0
    dropped: int = 0
    size: int = 0
    spills: int = 0
    """The conversations that were offloaded to this tier from one above."""
    read_bytes: int = 0
    drops: dict[str, int] = field(default_factory=dict)
    """The dropped blocks, by reason. `dropped` is their sum."""
    faults: dict[str, int] = field(default_factory=dict)
    failing: bool = False
    restore_token: Seconds | None = None
    """The seconds to restore a token: 0 before any restore, None if the tier would not be read."""
    held_bytes: int = 0
    """The bytes that requests are using, and that cannot be evicted. Only the device has any."""
    budget_left: int | None = None
    """The bytes that a disk may write now, or None if it has no daily write budget."""
    restore_seconds: Seconds | None = None
    """The time spent on restores, failed ones too. It is None for the device."""
    block_bytes: int = 0
    """The size of one block once it is restored to the device. Only lower tiers report it."""
    stopped_because: str | None = None
    """Why the tier, though it is on, can take no conversation."""


@dataclass(frozen=True)
class Gauges:
    """The small part of an agent's state, sent whole with every update."""

    running: int = 0
    waiting: int = 0
    spare_slots: int = 0
    """Slots that are empty, or that could be emptied at once."""
    spare_bytes: int = UNLIMITED
    """The adapters' memory that is free, or that could be freed at once."""
    load: dict[str, Load] = field(default_factory=dict)
    """The load by the router that sent it, since a router knows its own sooner than it is told."""
    rates: Rates = Rates()
    tiers: dict[str, TierStats] = field(default_factory=dict)
    leaving: bool = False
    """Whether the agent is about to stop. It serves on while its pins and files move elsewhere."""
    closed: bool = False
    """Whether the agent is finishing its requests, and takes no more."""
    in_use: tuple[str, ...] = ()
    """The names of the adapters that running requests are using."""
    retired_in_use: tuple[RevisionId, ...] = ()
    """The revisions that requests hold, though the desired state no longer lists them."""
    checking_for: tuple[str, ...] = ()
    """The tenants whose new files the agent is reading: the likelier cause if it dies now."""


@dataclass(frozen=True)
class OverrideStatus:
    """Which of its pool's overrides an agent has applied, and why it refuses the others."""

    applied: Overrides = field(default_factory=dict)
    needless: tuple[str, ...] = ()
    """The keys of the applied overrides whose value the agent's own settings have anyway."""
    refusals: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StateUpdate:
    """A snapshot if it has `info`, or else what has changed since update `sequence - 1`."""

    epoch: str
    """A random id of the agent's process, by which a reader notices a restart."""
    sequence: int
    gauges: Gauges
    info: AgentInfo | None = None
    holdings: tuple[RevisionState, ...] = ()
    """The new state of each revision that has changed on this agent."""
    dropped_holdings: tuple[RevisionId, ...] = ()
    resolutions: tuple[Resolution, ...] | None = None
    """All of the agent's resolutions, or None if none has changed."""
    blocks: tuple[bytes, ...] = ()
    """The keys of the KV blocks that are new on the device."""
    dropped_blocks: tuple[bytes, ...] = ()
    landmarks: dict[str, tuple[bytes, ...]] = field(default_factory=dict)
    """A sample of the keys that are new in each lower tier. `is_landmark` says which."""
    dropped_landmarks: dict[str, tuple[bytes, ...]] = field(default_factory=dict)
    copies: dict[str, bool] = field(default_factory=dict)
    """Tells the operator, by digest, whether files are in the disk store or could not be kept."""
    dropped_copies: tuple[str, ...] = ()
    tuning: OverrideStatus | None = None
    """What the agent has made of the overrides, or None if that has not changed."""
    purging: PurgeStatus | None = None
    """Tells the operator how far the purges have got, or is None if that has not changed."""

    @property
    def concerns_operator(self) -> bool:
        holdings = self.holdings or self.dropped_holdings or self.copies or self.dropped_copies
        has_changes = self.info or holdings or self.tuning or self.gauges.leaving
        return bool(has_changes) or self.resolutions is not None
