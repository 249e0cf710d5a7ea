"""Adapter weights on the device."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor

from lorakeet_node_agent.engine.extras import Extras, Stretch, stretches
from lorakeet_node_agent.engine.lora_weights import LoraWeights
from lorakeet_node_agent.engine.model_config import FUSED_PROJECTIONS, MODULES, ModelConfig


class Slots(ABC):
    def __init__(self, count: int) -> None:
        self.extras: list[Extras | None] = [None] * count

    @abstractmethod
    def load(self, slot: int, weights: LoraWeights) -> None: ...

    def extras_of(self, segments: Iterable[tuple[int | None, int]]) -> list[Stretch]:
        """From the slot and the number of rows of each sequence in turn."""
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
        ranks = {module: weights.rank_of(module) for module in MODULES}
        for fused, modules in FUSED_PROJECTIONS.items():
            row = 0
            for module in filter(ranks.get, modules):
                rank = ranks[module]
                self.shrink[fused][slot, :, row : row + rank].copy_(weights.shrink[module])
                self.expand[module][slot, :, :rank].copy_(weights.expand[module])
                row += rank
        self.ranks[slot] = ranks
        self.rank_table[slot].copy_(torch.tensor(list(ranks.values())))
        self.extras[slot] = None  # The old ones make room first.
        self.extras[slot] = weights.extras and weights.extras.to(self.rank_table.device)
