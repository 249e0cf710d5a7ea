"""An adapter's weights in host RAM, and the plan by which they are read again."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorakeet_core.protocol.digests import adapter_weights
from lorakeet_core.protocol.footprint import ONE_SLOT, Footprint
from lorakeet_node_agent.engines.native.lora_stacks import StackLayout
from lorakeet_node_agent.engines.threads import side_threads
from lorakeet_node_agent.model.config import EMBEDDING, HEAD
from lorakeet_node_agent.model.out_of_memory import is_out_of_memory

# A tensor takes about this much besides its numbers.
_TENSOR_BYTES = 512

Product = Callable[[Tensor, Tensor], Tensor]
"""A function that multiplies inputs by a transposed matrix."""


@dataclass(frozen=True)
class Extras:
    """What an adapter changes besides adding LoRA to projections. Most adapters have none.

    Each mapping is keyed by the path of a fused projection, a norm, the embedding or the head.
    """

    vocab_size: int
    gains: dict[str, Tensor] = field(default_factory=dict)
    """DoRA's factor for each output, less one, since half-width floats are coarse near one."""
    offsets: dict[str, Tensor] = field(default_factory=dict)
    norms: dict[str, Tensor] = field(default_factory=dict)
    token_ids: dict[str, Tensor] = field(default_factory=dict)
    """The sorted ids of the tokens whose rows differ from the base model's."""
    token_rows: dict[str, Tensor] = field(default_factory=dict)
    shrink: dict[str, Tensor] = field(default_factory=dict)
    """LoRA A, transposed, as [inputs, rank]. The embedding's inputs are the tokens."""
    expand: dict[str, Tensor] = field(default_factory=dict)
    """LoRA B, transposed and scaled, as [rank, outputs]."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    @property
    def changes_head(self) -> bool:
        return any(HEAD in group for group in self._groups().values())

    def to(self, device: torch.device) -> "Extras":
        copies = {tensor: tensor.to(device, non_blocking=True) for tensor in self.tensors()}
        moved = {
            name: {path: copies[tensor] for path, tensor in group.items()}
            for name, group in self._groups().items()
        }
        return Extras(self.vocab_size, **moved)

    def adjust(self, path: str, outputs: Tensor) -> None:
        if path in self.gains:
            outputs.addcmul_(outputs, self.gains[path])
        if path in self.offsets:
            outputs.add_(self.offsets[path])

    def embed(self, tokens: Tensor, hidden: Tensor) -> None:
        """Turn the base model's embeddings in `hidden` into this adapter's, in place."""
        if (ids := self.token_ids.get(EMBEDDING)) is not None:
            places = torch.searchsorted(ids, tokens).clamp_(max=len(ids) - 1)
            is_own = (ids[places] == tokens)[:, None]
            hidden.copy_(torch.where(is_own, self.token_rows[EMBEDDING][places], hidden))
        if EMBEDDING in self.shrink:
            hidden.addmm_(self.shrink[EMBEDDING][tokens], self.expand[EMBEDDING])
        self.adjust(EMBEDDING, hidden)

    def logits(self, base_logits: Tensor, hidden: Tensor, linear: Product) -> Tensor:
        logits = pad(base_logits, (0, self.vocab_size - base_logits.shape[1]))
        if HEAD in self.token_ids:
            logits.index_copy_(1, self.token_ids[HEAD], linear(hidden, self.token_rows[HEAD]))
        if HEAD in self.shrink:
            logits.addmm_(hidden @ self.shrink[HEAD], self.expand[HEAD])
        self.adjust(HEAD, logits)
        return logits

    def tensors(self) -> set[Tensor]:
        """Return each tensor once, since a tied embedding and head may share their rows."""
        return {tensor for group in self._groups().values() for tensor in group.values()}

    def _groups(self) -> dict[str, dict[str, Tensor]]:
        return {name: group for name, group in vars(self).items() if isinstance(group, dict)}


ExtrasSpan = tuple[Extras, slice]
"""An adapter's extras, and the neighbouring rows of a batch that they apply to."""


def split_logits(
    base_logits: Tensor, hidden: Tensor, extras_spans: list[ExtrasSpan], linear: Product
) -> list[Tensor]:
    """Apply adapters' heads, and split the logits so that each piece has its vocabulary's width.

    That keeps a seeded draw the same in any batch. Rows of the base model's width stay in
    `base_logits`, where they are sampled together.
    """
    pieces = []
    row = 0
    for extras, rows in extras_spans:
        if extras.vocab_size != base_logits.shape[1]:
            own = extras.logits(base_logits[rows], hidden[rows], linear)
            pieces += [base_logits[row : rows.start], own]
            row = rows.stop
        elif extras.changes_head:
            base_logits[rows] = extras.logits(base_logits[rows], hidden[rows], linear)
    return [piece for piece in (*pieces, base_logits[row:]) if len(piece)]


@dataclass(frozen=True)
class LoraWeights:
    """An adapter in host RAM, in the layout and the precision of a slot.

    Each module has the highest rank that it has in any layer, and other layers are zero-padded.
    """

    shrink: dict[str, Tensor]
    """LoRA A of each adapted module, as [layers, rank, inputs]."""
    expand: dict[str, Tensor]
    """LoRA B, transposed and scaled, as [layers, rank, outputs]."""
    extras: Extras | None
    vocab_size: int
    base_model: str | None
    invocation: tuple[int, ...] = ()
    footprint: Footprint = ONE_SLOT
    """The engine sets this, since it depends on the kind of slot."""
    origin: tuple[StackLayout, bytes] | None = None
    """Where the matrices are in the adapter's file, and the checksum of their bytes there."""
    has_no_effect: bool = False

    def read_plan(self) -> "LoraReadPlan | None":
        # A plan keeps the extras, and those of the embedding and the head may be any size.
        has_tables = self.extras and (self.extras.token_rows or self.extras.shrink)
        if self.origin is None or has_tables:
            return None
        return LoraReadPlan(*self.origin, replace(self, shrink={}, expand={}))

    def rank_of(self, module: str) -> int:
        return self.shrink[module].shape[1] if module in self.shrink else 0

    def tensors(self) -> list[Tensor]:
        extras = self.extras.tensors() if self.extras else ()
        return [*self.shrink.values(), *self.expand.values(), *extras]

    @property
    def extras_bytes(self) -> int:
        return self.extras.nbytes if self.extras else 0

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())


@dataclass(frozen=True)
class LoraReadPlan:
    """Implements `ReadPlan`. It keeps the extras, such as DoRA's factors, and reads all else."""

    layout: StackLayout
    checksum: bytes
    rest: LoraWeights

    @property
    def nbytes(self) -> int:
        rest = self.rest
        overhead = _TENSOR_BYTES * (len(rest.tensors()) + 4) + 40 * len(rest.invocation)
        return self.layout.nbytes + rest.nbytes + overhead

    async def read(self, folder: Path) -> LoraWeights | None:
        return await asyncio.wrap_future(_readers().submit(self._read, folder))

    def _read(self, folder: Path) -> LoraWeights | None:
        try:
            stacks, checksum = self.layout.read(adapter_weights(folder))
        except Exception as error:
            if isinstance(error, OSError) or is_out_of_memory(error):
                return None  # The whole check follows, and names the fault.
            raise
        if checksum != self.checksum:
            return None
        return replace(self.rest, shrink=stacks.shrink, expand=stacks.expand)


@cache
def _readers() -> ThreadPoolExecutor:
    return side_threads(2, "adapter-reread", torch.device("cpu"))
