"""Slots that point at adapters in host RAM: a load copies nothing, and takes no more memory."""

from ctypes import addressof

from lorakeet_node_agent.engine.cpu import abi
from lorakeet_node_agent.engine.lora_slots import Slots
from lorakeet_node_agent.engine.lora_weights import LoraWeights
from lorakeet_node_agent.engine.model_config import FUSED_PROJECTIONS, MODULES, ModelConfig


class HeldAdapter:
    """Keeps alive all that its description points at."""

    def __init__(self, weights: LoraWeights, layers: int) -> None:
        self._weights = weights
        self.description = abi.Adapter(
            shrink=abi.addresses(weights.shrink, MODULES),
            expand=abi.addresses(weights.expand, MODULES),
            ranks=tuple(weights.rank_of(module) for module in MODULES),
        )
        if extras := weights.extras:
            self._extras = (abi.LayerExtras * layers)()
            for index, layer in enumerate(self._extras):
                layer.gains = abi.in_layer(extras.gains, index, FUSED_PROJECTIONS)
                layer.offsets = abi.in_layer(extras.offsets, index, FUSED_PROJECTIONS)
                layer.norms = abi.in_layer(extras.norms, index, abi.NORMS)
            self.description.extras = addressof(self._extras)


class SharedSlots(Slots):
    def __init__(self, config: ModelConfig, count: int) -> None:
        super().__init__(count)
        self._layers = config.layers
        self._held: dict[int, HeldAdapter] = {}

    def load(self, slot: int, weights: LoraWeights) -> None:
        self._held[slot], self.extras[slot] = HeldAdapter(weights, self._layers), weights.extras

    def unload(self, slot: int) -> None:
        super().unload(slot)
        self._held.pop(slot, None)

    def held(self, slot: int | None) -> HeldAdapter | None:
        return None if slot is None else self._held[slot]
