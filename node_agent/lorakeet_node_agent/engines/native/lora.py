"""An adapter's weights in host RAM, and the slots that hold them on the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorakeet_node_agent.engines.native.device import upload
from lorakeet_node_agent.engines.native.host_memory import pin_while_alive
from lorakeet_node_agent.engines.native.layers import slot_spans
from lorakeet_node_agent.engines.native.scheduler import Chunk
from lorakeet_node_agent.model.config import (
    EMBEDDING,
    FUSED_PROJECTIONS,
    HEAD,
    MODULES,
    ModelConfig,
)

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

    def rank_of(self, module: str) -> int:
        return self.shrink[module].shape[1] if module in self.shrink else 0

    def tensors(self) -> list[Tensor]:
        extras = self.extras.tensors() if self.extras else ()
        return [*self.shrink.values(), *self.expand.values(), *extras]

    @property
    def extras_bytes(self) -> int:
        return self.extras.nbytes if self.extras else 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())


class Slots(ABC):
    """The adapters that a batch can use, by slot number."""

    def __init__(self, count: int) -> None:
        self.extras: list[Extras | None] = [None] * count

    @abstractmethod
    def load(self, slot: int, weights: LoraWeights) -> None: ...

    def unload(self, slot: int) -> None:
        self.extras[slot] = None

    def extras_of(self, chunks: Iterable[Chunk], *, one_row_each: bool = False) -> list[ExtrasSpan]:
        """Return where extras apply among the rows of the chunks' tokens, or of their logits."""
        if not any(self.extras):
            return []
        return [
            (extras, slice(first_row, first_row + rows))
            for slot, first_row, rows in slot_spans(chunks, one_row_each=one_row_each)
            if (extras := self.extras[slot])
        ]


class LoraSlots(Slots):
    """Slots that are allocated once, so their addresses stay valid in captured CUDA graphs.

    An adapter fills only the leading rows of its slot, and nothing reads the rest: it pays for its
    own rank and modules, not for `max_rank`. Extras take their memory when they are loaded, since
    few adapters have any.
    """

    def __init__(
        self,
        config: ModelConfig,
        count: int,
        max_rank: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        def allocate(rows: int, width: int) -> Tensor:
            return torch.empty((count, config.layers, rows, width), dtype=dtype, device=device)

        super().__init__(count)
        shapes = config.projection_shapes
        self.max_rank = max_rank
        self.shrink = {
            fused: allocate(len(modules) * max_rank, shapes[modules[0]][1])
            for fused, modules in FUSED_PROJECTIONS.items()
        }
        """LoRA A by fused projection. Each module's rows follow the last one's, with no gap."""
        self.expand = {module: allocate(max_rank, shape[0]) for module, shape in shapes.items()}
        self.ranks = [dict.fromkeys(MODULES, 0)] * count
        self.rank_table = torch.zeros((count, len(MODULES)), dtype=torch.int32, device=device)
        """A copy of `ranks` on the device, for kernels to read."""

    def load(self, slot: int, weights: LoraWeights) -> None:
        """Copy an adapter in. A GPU only queues the copies, so keep `weights` until they end."""
        device = self.rank_table.device
        self.extras[slot] = None  # The old extras are freed first, to make room.
        if device.type == "cuda":
            # The weights stay pinned while cached, so that only the first load pays for pinning.
            pin_while_alive(weights, weights.tensors())
        ranks = {module: weights.rank_of(module) for module in MODULES}
        for fused, modules in FUSED_PROJECTIONS.items():
            row = 0
            for module in filter(ranks.get, modules):
                rank = ranks[module]
                shrink = self.shrink[fused][slot, :, row : row + rank]
                shrink.copy_(weights.shrink[module], non_blocking=True)
                self.expand[module][slot, :, :rank].copy_(weights.expand[module], non_blocking=True)
                row += rank
        self.ranks[slot] = ranks
        self.rank_table[slot].copy_(upload(list(ranks.values()), device, torch.int32))
        self.extras[slot] = weights.extras and weights.extras.to(device)
