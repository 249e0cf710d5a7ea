"""An adapter in host RAM, in the layout and the precision of a slot."""

from dataclasses import dataclass

from torch import Tensor

from lorakeet_node_agent.engine.extras import Extras


@dataclass(frozen=True)
class LoraWeights:
    """A module has the highest rank that it has in any layer. What a layer lacks is zeros."""

    shrink: dict[str, Tensor]
    """A of each adapted module, as [layers, rank, inputs]."""
    expand: dict[str, Tensor]
    """B, transposed and scaled, as [layers, rank, outputs]."""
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
