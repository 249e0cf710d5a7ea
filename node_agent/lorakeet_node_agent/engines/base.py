"""What the agent asks of an engine. It names no tensor, so a sidecar can fill it too."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, RevisionId
from lorakeet_core.protocol.generate import Output, SamplingParams
from lorakeet_core.protocol.state_stream import Rates, TierStats
from lorakeet_node_agent.kv.options import TierOptions


@dataclass(frozen=True)
class EngineInfo:
    model_identity: str
    vocab_size: int
    max_model_len: int
    device_bytes: int = 0
    """What it has allocated for KV."""
    block_tokens: int = BLOCK_TOKENS
    takes_masks: bool = True
    """If not, it follows a grammar itself, with the base model's tokenizer."""
    step_tokens: int = 0
    runs_short_first: bool = False
    kv_tokens: float = math.inf
    """What the device's KV holds."""
    extras_bytes: float = math.inf
    """For the trained embeddings and other extras of the adapters in slots."""
    has_extras_in_ram: bool = False
    """Whether those come out of the adapters' host RAM, and not a GPU's memory."""


@dataclass(frozen=True)
class EngineRequest:
    id: str
    prompt: list[int]
    sampling: SamplingParams
    root_key: bytes
    slot: int | None = None
    """None for the base model, as is the next field."""
    revision: RevisionId | None = None
    tenant: str = ""
    masks: SimpleQueue[bytes] | None = None
    """With a grammar: for each token in turn, a bit for each id that it may have, lowest first."""


@dataclass(frozen=True)
class CachePolicy:
    ranks: Mapping[RevisionId, int] = field(default_factory=dict)
    """The blocks of a higher rank are evicted later. Any other revision has 0."""
    known: frozenset[RevisionId] | None = None
    """None if it is too early to say."""
    retired: frozenset[RevisionId] = frozenset()

    def wants(self, owner: RevisionId | None) -> bool:
        """If not, its blocks are to be erased."""
        is_known = self.known is None or owner in self.known
        return owner is None or (is_known and owner not in self.retired)


@dataclass(frozen=True)
class EngineReport:
    """What happened since the last report."""

    outputs: list[tuple[str, Output]]
    """By request id."""
    blocks: dict[str, dict[bytes, bool]]
    """By tier, each key that entered (True) or left (False). Below the device, only landmarks."""
    tiers: dict[str, TierStats]
    rates: Rates


class HostAdapter(Protocol):
    """An adapter that is checked and ready to enter a slot."""

    @property
    def nbytes(self) -> int: ...

    @property
    def extras_bytes(self) -> int:
        """What a slot must hold for it besides its LoRA matrices."""

    @property
    def vocab_size(self) -> int:
        """The tokens that have an embedding row. It may differ from the base model's."""

    @property
    def base_model(self) -> str | None:
        """What its config says that it was trained on."""


class Engine(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    def start(
        self, on_report: Callable[[EngineReport], None], on_crash: Callable[[Exception], None]
    ) -> None:
        """Both may be called from any thread, and must not block. Even an idle engine reports."""

    def stop(self) -> None: ...

    async def read_adapter(self, folder: Path) -> HostAdapter:
        """Raises AdapterRefused unless all that the folder asks for can be applied."""

    async def load_adapter(self, slot: int, adapter: HostAdapter) -> None:
        """Replace what the slot holds. The caller sees to it that no request is using it."""

    def unload_adapter(self, slot: int) -> None:
        """Give back what memory it can. No request is using the slot, and a load may follow."""

    def can_resume(self, sampling: SamplingParams) -> bool:
        """Whether half of a reply, sent again as a prompt, goes on with the same tokens."""

    def expect(self, request: EngineRequest) -> None:
        """It has no slot yet, but its prefix may be fetched. `submit` or `abort` follows.

        Raises RequestError if the engine cannot do all that it asks for.
        """

    def submit(self, request: EngineRequest) -> None:
        """The request ends with exactly one last output, and uses its slot until then."""

    def abort(self, request_id: str) -> None:
        """Bring that last output forward. Harmless if the request has ended."""

    def wake(self) -> None:
        """A request has another of its `masks`."""

    def set_cache_policy(self, policy: CachePolicy) -> None: ...

    async def set_tiers(self, tiers: TierOptions) -> None:
        """Returns once they are in force. What no longer fits moves down afterwards."""

    async def flush(self) -> None:
        """Save what is worth keeping across a restart. The caller sets the deadline."""
