"""The interface between the node agent and an inference engine.

It speaks in token ids, slot numbers and block keys, and names no tensor, so the built-in engine and
a vLLM sidecar both implement it. Start reading at `Engine`, at the end of the file.
"""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol

from lorakeet_core.errors import RequestError
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, Activation, RevisionId
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.generate import Output, SamplingParams
from lorakeet_core.protocol.purges import Purges, Tenancy
from lorakeet_core.protocol.state_stream import Rates, TierStats
from lorakeet_node_agent.admission.adapter_memory import AdapterMemory
from lorakeet_node_agent.engines.device_time import DeviceTime
from lorakeet_node_agent.kv.options import TierOptions

NOT_FINITE = RequestError("the model's logits are not finite: its weights overflow").failure


@dataclass(frozen=True)
class EngineInfo:
    """An engine's limits and abilities, which are fixed once it has loaded."""

    model_identity: str
    vocab_size: int
    max_model_len: int
    max_seqs: int
    adapter_memory: AdapterMemory
    device_bytes: int = 0
    """The size of the KV cache on the device."""
    block_tokens: int = BLOCK_TOKENS
    takes_masks: bool = True
    """Whether it applies grammar masks. If not, it follows grammars with the base tokenizer."""
    step_tokens: int = 0
    """The most prompt tokens that one step prefills, or 0 if that is unknown."""
    runs_short_first: bool = False
    kv_tokens: float = math.inf
    """How many tokens the KV cache on the device holds, while no adapter is loaded."""
    no_tiers_because: str | None = None
    """Why the engine has no KV tiers below its device, if it has none."""
    purge_caveat: str = ""
    """What a purge cannot erase on this engine."""


@dataclass(frozen=True)
class EngineRequest:
    id: str
    prompt: Sequence[int]
    sampling: SamplingParams
    root_key: bytes
    """The key from which the prompt's block keys are chained."""
    slot: int | None = None
    """The adapter's slot. Both it and `revision` are None for the base model."""
    revision: RevisionId | None = None
    tenant: str = ""
    masks: SimpleQueue[bytes] | None = None
    """A grammar's mask for each token in turn: a bit for each allowed id, lowest id first."""
    activation: Activation | None = None
    """With this, the slot's adapter applies only from that position of the prompt on."""
    priority: int = 0
    """Among one tenant's prompts, an engine that can choose runs a lower one sooner."""
    device_time: DeviceTime = field(default_factory=DeviceTime, compare=False)
    """The engine adds the request's share of each step to this, before the step's output."""
    purge: str = ""
    """The id of the tenant's last purge before this request."""

    @property
    def tenancy(self) -> Tenancy:
        return Tenancy(self.tenant, self.purge)


@dataclass(frozen=True)
class CachePolicy:
    """Which revisions' KV blocks to keep, and which of them to evict last."""

    ranks: Mapping[RevisionId, int] = field(default_factory=dict)
    """Blocks of a revision with a higher rank are evicted later. The default rank is 0."""
    known: frozenset[RevisionId] | None = None
    """The revisions that still exist, or None if it is too early to say."""
    retired: frozenset[RevisionId] = frozenset()

    def wants(self, owner: RevisionId | None) -> bool:
        """Return whether a revision's blocks may stay cached. The others are to be erased."""
        is_known = self.known is None or owner in self.known
        return owner is None or (is_known and owner not in self.retired)


@dataclass(frozen=True)
class EngineReport:
    """What happened in an engine since its last report."""

    outputs: list[tuple[str, Output]]
    """Each new output, with the id of its request."""
    blocks: dict[str, dict[bytes, bool]]
    """The keys that entered (True) or left (False) each tier. Lower tiers list only landmarks."""
    tiers: dict[str, TierStats]
    rates: Rates


class HostAdapter(Protocol):
    """An adapter in host RAM that has been checked, and is ready to enter a slot."""

    @property
    def nbytes(self) -> int: ...

    @property
    def footprint(self) -> Footprint:
        """What it takes of `EngineInfo.adapter_memory` while it is in a slot."""

    @property
    def invocation(self) -> tuple[int, ...]:
        """The tokens that turn on an activated adapter. Any other adapter has none."""

    @property
    def vocab_size(self) -> int:
        """How many tokens have an embedding row, which may differ from the base model's count."""

    @property
    def base_model(self) -> str | None:
        """The model that the adapter's config says it was trained on."""

    @property
    def has_no_effect(self) -> bool:
        """Whether its weights are sure to leave the base model's output as it is."""


class Engine(Protocol):
    """Runs one base model, with LoRA adapters in numbered slots.

    The agent calls every method on its event loop. It chooses the slots and admits the requests,
    and the engine batches them. A request goes through `expect` and then `submit`, and its outputs
    come back in reports.
    """

    @property
    def info(self) -> EngineInfo: ...

    def start(
        self, on_report: Callable[[EngineReport], None], on_crash: Callable[[Exception], None]
    ) -> None:
        """Begin serving. Call `on_report` even when idle, and `on_crash` on a fatal error.

        Both callbacks may be called from any thread, and must not block.
        """

    def stop(self) -> None:
        """Stop for good. Requests that are still running get no last output."""

    async def read_adapter(self, folder: Path) -> HostAdapter:
        """Read PEFT files into host RAM. Raise AdapterRefused unless all of them can apply."""

    async def load_adapter(self, slot: int, adapter: HostAdapter) -> None:
        """Replace the adapter in a slot. The caller ensures that it is unused, and has the room."""

    def unload_adapter(self, slot: int) -> None:
        """Free what memory an unused slot can give back. A load may follow at once."""

    def pin_slots(self, slots: frozenset[int]) -> None:
        """Name the slots whose adapters must stay on the device. Some may have yet to be loaded."""

    def can_resume(self, sampling: SamplingParams) -> bool:
        """Return whether a paused reply, resubmitted as a prompt, goes on with the same tokens."""

    def expect(self, request: EngineRequest) -> None:
        """Announce a request that has no slot yet, so that its cached prefix can be restored.

        `submit` or `abort` follows. Raise RequestError if the engine cannot do all that it asks.
        """

    def submit(self, request: EngineRequest) -> None:
        """Start a request. It ends with exactly one last output, and uses its slot until then."""

    def abort(self, request_id: str) -> None:
        """End a request early, with its last output. Do nothing if it has already ended."""

    def wake(self) -> None:
        """Tell the engine that a request has a new grammar mask in its `masks`."""

    def set_cache_policy(self, policy: CachePolicy) -> None:
        """Replace the policy for evicting and erasing KV blocks."""

    async def set_tiers(self, tiers: TierOptions) -> None:
        """Return once new KV tier settings are in force. What no longer fits moves down later."""

    async def purge(self, purges: Purges, digests: Set[str]) -> str | None:
        """Erase the KV that the purges cover, and the engine's files of all but these revisions.

        Return what that still waits for, in which case the caller tries again. It also does when
        a request that the purges cover has ended, since its blocks were in use until then.
        """

    async def flush(self) -> None:
        """Save the KV that is worth keeping across a restart. The caller sets the deadline."""
