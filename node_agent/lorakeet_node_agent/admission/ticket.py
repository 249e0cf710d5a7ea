"""MERGED: write a docstring."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId, pack_tokens
from lorakeet_core.protocol.common import AdapterLocation
from lorakeet_core.protocol.load import Progress
from lorakeet_node_agent.stats import WaitTimeline

# How long tenants wait, and then run, when they cannot all have a share at once.
TURN_SECONDS = 5.0
# A request that is larger than its tenant's share waits this many times as long as its turn.
OVERSIZE_WAIT_TURNS = 3
PIECE_TOKENS = 256


@dataclass(eq=False)
class Ticket:
    revision: RevisionId | None
    """None for the base model, which needs no slot."""
    arrived: float
    progress: Progress
    tenant: str = ""
    """Empty for the agent's own loads, which count as nobody's share."""

    prompt: Sequence[int] = ()
    root_key: bytes = b""
    is_resumable: bool = True
    """Whether its engine could take up half of the reply, and go on with the same tokens."""
    on_pause: Callable[[], None] = lambda: None

    is_charged: bool = False
    charged_output: int = 0
    timeline: WaitTimeline = field(default_factory=WaitTimeline)
    adapter_level: AdapterLocation = "slot"
    """Where its adapter was when it came."""
    waiting_since: float = field(init=False)
    admitted_at: float = math.inf
    has_made_room: bool = False
    """Others were paused for its adapter, so it has the first claim to a slot."""
    is_oversize: bool = False
    """It is due a turn with more than its share, which must not be taken back at once."""
    protected_until: float = -math.inf
    no_oversize_turn_before: float = -math.inf
    _turn_seconds: float = TURN_SECONDS
    _generated_when_admitted: int = 0

    def __post_init__(self) -> None:
        self.waiting_since = self.arrived

    @functools.cached_property
    def owner(self) -> str:
        """Whose share of seats and slots it takes. The agent's own loads are their adapters'."""
        return self.tenant or (namespace_of(self.revision.name) if self.revision else "")

    @property
    def kv_tokens(self) -> int:
        """With the block that it is filling."""
        return len(self.prompt) + self.progress.generated + BLOCK_TOKENS

    @functools.cached_property
    def prompt_pieces(self) -> list[bytes]:
        """As block keys are, but coarser. Requests with the same piece share its KV."""
        pieces = [self.root_key]
        for start in range(0, len(self.prompt) - PIECE_TOKENS + 1, PIECE_TOKENS):
            piece = pack_tokens(self.prompt[start : start + PIECE_TOKENS])
            pieces.append(sha256(pieces[-1] + piece).digest())
        return pieces[1:]

    def can_pause(self, now: float) -> bool:
        return (self.is_resumable or not self.progress.generated) and now >= self.protected_until

    def has_had_turn(self, now: float) -> bool:
        return now - self.admitted_at >= self._turn_seconds

    def is_due_a_turn(self, now: float, *, is_within_share: bool) -> bool:
        waited = now - self.waiting_since
        if is_within_share:
            return waited >= TURN_SECONDS
        is_tenants_turn = now >= self.no_oversize_turn_before
        return is_tenants_turn and waited >= OVERSIZE_WAIT_TURNS * self._turn_seconds

    def wait_behind(self, oversize: "Ticket", now: float) -> None:
        """Its tenant has begun a turn with more than its share, so it must wait for the next."""
        self.is_oversize = False
        self.no_oversize_turn_before = now + (1 + OVERSIZE_WAIT_TURNS) * oversize._turn_seconds

    def note_admitted(self, now: float) -> None:
        self.admitted_at = now
        self.protected_until = now + self._turn_seconds * self.is_oversize
        self.has_made_room = False
        self.is_oversize = False
        self._generated_when_admitted = self.progress.generated

    def note_paused(self, now: float) -> None:
        # Its prompt may be evicted before its next turn, so turns grow until one yields a token.
        if self.has_had_turn(now) and self.progress.generated == self._generated_when_admitted:
            self._turn_seconds *= 2
        self.admitted_at = math.inf

    @property
    def tokens(self) -> int:
        return max(self.progress.prefill_tokens, 0) + self.progress.likely_tokens_left
