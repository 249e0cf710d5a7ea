"""Adapter weights on the device."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor

from lorakeet_node_agent.engine.extras import Extras, Stretch, stretches
from lorakeet_node_agent.engine.lora_weights import LoraWeights
from lorakeet_node_agent.engine.model_config import FUSED_PROJECTIONS, MODULES, ModelConfig
from lorakeet_node_agent.engine.pinning import pin_while_alive
from lorakeet_node_agent.engine.scheduler import Chunk
from lorakeet_node_agent.engine.uploads import upload


class Slots(ABC):
    def __init__(self, count: int) -> None:
        self.extras: list[Extras | None] = [None] * count

    @abstractmethod
    def load(self, slot: int, weights: LoraWeights) -> None: ...

    def unload(self, slot: int) -> None:
        self.extras[slot] = None

    def extras_of(self, chunks: Iterable[Chunk]) -> list[Stretch]:
        """Among the rows of the chunks' tokens."""
        return self._stretches((chunk.sequence.request.slot, chunk.size) for chunk in chunks)

    def extras_of_sampling(self, chunks: Iterable[Chunk]) -> list[Stretch]:
        """Among the rows of the chunks' logits."""
        return self._stretches((c.sequence.request.slot, 1) for c in chunks if c.samples)

    def _stretches(self, segments: Iterable[tuple[int | None, int]]) -> list[Stretch]:
        if not any(self.extras):
            return []
        return stretches((None if s is None else self.extras[s], rows) for s, rows in segments)


class LoraSlots(Slots):
    """Allocated once, so a slot's address never changes and a captured graph stays valid.

    An adapter fills only the leading rows of its slot, and nothing reads the rest: it pays for
    its own rank and modules, not for `max_rank`. Extras take their memory when they are loaded,
    since few adapters have any.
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
        """The rows of each module follow those of the last, with no gap."""
        self.expand = {module: allocate(max_rank, shape[0]) for module, shape in shapes.items()}
        self.ranks = [dict.fromkeys(MODULES, 0)] * count
        self.rank_table = torch.zeros((count, len(MODULES)), dtype=torch.int32, device=device)
        """The same, for kernels."""

    def load(self, slot: int, weights: LoraWeights) -> None:
        """On a GPU, the copies are only queued: keep `weights` until the stream has done them."""
        device = self.rank_table.device
        self.extras[slot] = None  # The old ones make room first.
        if device.type == "cuda":
            # They stay pinned while they are cached, so that only the first load pays for it.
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
