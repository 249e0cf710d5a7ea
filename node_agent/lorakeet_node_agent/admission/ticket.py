"""A request as admission sees it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, Activation, RevisionId
from lorakeet_core.protocol.common import AdapterLocation
from lorakeet_core.protocol.load import RequestProgress
from lorakeet_node_agent.prompt_keys import prompt_keys
from lorakeet_node_agent.stats import WaitTimeline

# Tenants wait this long, and then run this long, when they cannot all have a share at once.
TIME_SLICE_SECONDS = 5.0
# A request that is larger than its tenant's share waits this many times as long as its slice.
OVERSIZE_WAIT_SLICES = 3
PREFIX_CHUNK_TOKENS = 256


@dataclass(eq=False)
class Ticket:
    revision: RevisionId | None
    """The revision is None for the base model, which needs no slot."""
    arrived: float
    progress: RequestProgress
    tenant: str = ""
    """The tenant is empty for the agent's own loads, whose tokens are charged to nobody."""

    prompt: Sequence[int] = ()
    root_key: bytes = b""
    is_resumable: bool = True
    """Whether its engine can resume half a reply, and go on with the same tokens."""
    on_pause: Callable[[], None] = lambda: None
    activation: Activation | None = None
    is_trial: bool = False
    """Whether it only has its adapter loaded. It then pauses nobody, and is granted no slot."""
    priority: int = 0
    """The request's own, which counts only within its tenant. A lower one is more urgent."""

    is_charged: bool = False
    """Whether it has ever been admitted, which charges its expected tokens to its tenant."""
    charged_output: int = 0
    timeline: WaitTimeline = field(default_factory=WaitTimeline)
    adapter_location: AdapterLocation = "slot"
    """This is where its adapter was when the request arrived."""
    waiting_since: float = field(init=False)
    admitted_at: float = math.inf
    has_made_room: bool = False
    """Others were paused for its adapter, so it has the first claim to a slot."""
    replaces_since: float = math.inf
    """If its tenant's own replies were paused for it, this is when their time slice began."""
    is_oversize: bool = False
    """It is due a time slice with more than its share, which must not be taken back at once."""
    protected_until: float = -math.inf
    next_oversize_slice_at: float = -math.inf
    _slice_seconds: float = TIME_SLICE_SECONDS
    _generated_when_admitted: int = 0

    def __post_init__(self) -> None:
        self.waiting_since = self.arrived

    @functools.cached_property
    def owner(self) -> str:
        """Name the tenant whose share it takes. The agent's own loads count for their namespace."""
        if self.revision and not self.tenant:
            return namespace_of(self.revision.name)
        return self.tenant

    @property
    def kv_tokens(self) -> int:
        """Count the tokens of KV that it takes, including the block that it is filling."""
        return len(self.prompt) + self.progress.generated + BLOCK_TOKENS

    @functools.cached_property
    def prefix_keys(self) -> list[bytes]:
        """Return the last block key of each chunk. Requests with a common key share its KV."""
        blocks = PREFIX_CHUNK_TOKENS // BLOCK_TOKENS
        return prompt_keys(self.root_key, self.prompt, self.activation)[blocks - 1 :: blocks]

    def outranks(self, other: "Ticket") -> bool:
        return self.priority < other.priority and self.tenant == other.tenant

    def take_over_from(self, victims: list["Ticket"]) -> None:
        """Continue the time slice of its tenant's own victims, or priorities could renew one."""
        own = (victim.admitted_at for victim in victims if victim.tenant == self.tenant)
        self.replaces_since = min([self.replaces_since, *own])

    def can_pause(self, now: float) -> bool:
        return (self.is_resumable or not self.progress.generated) and now >= self.protected_until

    def has_used_slice(self, now: float) -> bool:
        return now - self.admitted_at >= self._slice_seconds

    def is_due_a_slice(self, now: float, *, is_within_share: bool) -> bool:
        waited = now - self.waiting_since
        if is_within_share:
            return waited >= TIME_SLICE_SECONDS
        may_start = now >= self.next_oversize_slice_at
        return may_start and waited >= OVERSIZE_WAIT_SLICES * self._slice_seconds

    def wait_behind(self, oversize: "Ticket", now: float) -> None:
        """Wait for the tenant's next oversize time slice, since `oversize` has taken this one."""
        self.is_oversize = False
        self.next_oversize_slice_at = now + (1 + OVERSIZE_WAIT_SLICES) * oversize._slice_seconds

    def note_admitted(self, now: float) -> None:
        self.admitted_at = min(now, self.replaces_since)
        self.replaces_since = math.inf
        self.protected_until = now + self._slice_seconds if self.is_oversize else now
        self.has_made_room = False
        self.is_oversize = False
        self._generated_when_admitted = self.progress.generated

    def note_paused(self, now: float) -> None:
        # Its prompt may be evicted before it runs again, so slices grow until one yields a token.
        if self.has_used_slice(now) and self.progress.generated == self._generated_when_admitted:
            self._slice_seconds *= 2
        self.admitted_at = math.inf

    @property
    def tokens(self) -> int:
        return max(self.progress.prefill_tokens, 0) + self.progress.likely_tokens_left
