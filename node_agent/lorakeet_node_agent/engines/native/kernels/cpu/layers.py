"""Hands a whole step to the kernels in one call, during which Python's lock is free."""
# MERGED The base model's matrices, in the layout of source/projection.h.
# MERGED Slots that point at adapters in host RAM: a load copies nothing, and takes no more memory.
# MERGED Sampling on all of the team's threads, with the tokens of the plain sampler.

import weakref
from collections.abc import Sequence
from ctypes import addressof
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorakeet_node_agent.engines.native.device import upload
from lorakeet_node_agent.engines.native.host_memory import HugePages
from lorakeet_node_agent.engines.native.kernels.cpu import abi
from lorakeet_node_agent.engines.native.kernels.cpu.abi import address
from lorakeet_node_agent.engines.native.kernels.cpu.build import Team
from lorakeet_node_agent.engines.native.layers import row_positions
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.lora import LoraWeights, Slots
from lorakeet_node_agent.engines.native.sampler import Draw, noise_seed, top_k_of
from lorakeet_node_agent.engines.native.scheduler import Chunk
from lorakeet_node_agent.model.config import FUSED_PROJECTIONS, MODULES, ModelConfig

_SLAB_BYTES = 2**30

_NO_WINDOW = 2**31 - 1


class Packer:
    """Lays matrices end to end in huge pages, from which they stream faster."""

    def __init__(self, team: Team, dtype: torch.dtype) -> None:
        self._team = team
        self._dtype = dtype
        self._free = torch.empty(0, dtype=torch.uint8)

    def __call__(self, weight: Tensor, bias: Tensor | None) -> "PackedLinear":
        (outputs, inputs), panel = weight.shape, self._team.library.panel_outputs()
        pair = 2 if weight.dtype == torch.bfloat16 else 1
        whole = pad(weight, (0, 0, 0, spare)) if (spare := -outputs % panel) else weight
        if len(self._free) < whole.nbytes:
            self._free = HugePages(max(_SLAB_BYTES, whole.nbytes)).bytes
        memory = self._free[: whole.nbytes]
        self._free = self._free[whole.nbytes :]
        # A pair moves as one number, which is several times faster.
        unit = torch.int32 if pair * weight.itemsize == 4 else torch.int16
        units = whole.view(unit).view(-1, panel, inputs // pair).mT
        memory.view(unit).view(units.shape).copy_(units)
        panels = memory.view(weight.dtype).view(*units.shape, pair)
        return PackedLinear(self._team, panels, outputs, bias, self._dtype)


class PackedLinear:
    def __init__(
        self, team: Team, panels: Tensor, outputs: int, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        self.panels = panels
        self.bias = bias
        self._by_output = panels.transpose(1, 2)
        self._team = team
        self._outputs = outputs
        self._dtype = dtype

    def __call__(self, inputs: Tensor) -> Tensor:
        team = self._team
        wide = inputs.float().contiguous()
        (rows, depth), padded = wide.shape, len(self.panels) * self.panels.shape[2]
        product = wide.new_empty((rows, padded))
        team.library.run_projection(
            team.handle, address(product), address(wide), rows, address(self.panels), padded, depth
        )
        product = product[:, : self._outputs]
        return (product if self.bias is None else product + self.bias).to(self._dtype)

    def with_weight(self, inputs: Tensor, weight: Tensor) -> Tensor:
        assert weight.dtype == self._dtype
        team = self._team
        wide = inputs.float().contiguous()
        weight = weight.contiguous()
        product = wide.new_empty((len(wide), len(weight)))
        team.library.run_unpacked(
            team.handle, address(product), address(wide), len(wide), address(weight), *weight.shape
        )
        return product.to(self._dtype)

    def __getitem__(self, rows: Tensor) -> Tensor:
        panel = self.panels.shape[2]
        return self._by_output[rows // panel, rows % panel].flatten(1)

    def dense_weight(self) -> Tensor:
        return self._by_output.flatten(2).flatten(0, 1)[: self._outputs].to(self._dtype)

    def as_table(self, weight: Tensor) -> "PackedLinear":
        return self


class HeldAdapter:
    """Keeps alive all that its description points at."""

    def __init__(self, weights: LoraWeights, layers: int) -> None:
        self._weights = weights
        self.description = abi.AdapterStruct(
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
        self._held[slot] = HeldAdapter(weights, self._layers)
        self.extras[slot] = weights.extras

    def unload(self, slot: int) -> None:
        super().unload(slot)
        self._held.pop(slot, None)

    def held(self, slot: int | None) -> HeldAdapter | None:
        return None if slot is None else self._held[slot]


class CompiledLayers:
    def __init__(self, team: Team, model: Llama, blocks: Tensor, slots: SharedSlots) -> None:
        self._team = team
        self._model = model
        self._blocks = blocks
        self._slots = slots
        config = model.config
        layers = [_describe_layer(model, index) for index in range(config.layers)]
        self._layers = (abi.Layer * len(layers))(*layers)
        self._description = abi.ModelStruct(
            layer_count=config.layers,
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=config.heads,
            kv_heads=config.kv_heads,
            epsilon=config.norm_epsilon,
            layers=addressof(self._layers),
            blocks=address(blocks),
        )
        self._forward = team.library.new_forward(team.handle, addressof(self._description))
        weakref.finalize(self, team.library.delete_forward, self._forward).atexit = False

    def run(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        adapters = [self._slots.held(chunk.sequence.request.slot) for chunk in chunks]
        described = (abi.ChunkStruct * len(chunks))(*map(_describe_chunk, chunks, adapters))
        waves = self._model.rotation(upload(row_positions(chunks), hidden.device))
        state, cos, sin = (tensor.float().contiguous() for tensor in (hidden, *waves))
        self._team.library.run_layers(
            self._forward, described, len(chunks), address(state), address(cos), address(sin)
        )
        return state[: sum(chunk.samples for chunk in chunks)].to(hidden.dtype)


def _describe_chunk(chunk: Chunk, adapter: HeldAdapter | None) -> abi.ChunkStruct:
    return abi.ChunkStruct(
        start=chunk.start,
        end=chunk.end,
        samples=chunk.samples,
        blocks=chunk.sequence.blocks.buffer_info()[0],
        adapter=adapter and addressof(adapter.description),
    )


def _describe_layer(model: Llama, index: int) -> abi.Layer:
    projections = [cast(PackedLinear, model.layers[index][fused]) for fused in FUSED_PROJECTIONS]
    return abi.Layer(
        weights=tuple(address(projection.panels) for projection in projections),
        biases=tuple(address(projection.bias) for projection in projections),
        norms=abi.in_layer(model.norms, index, abi.NORMS),
        window=min(model.config.windows[index] or _NO_WINDOW, _NO_WINDOW),
    )


def sample_on(team: Team, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    wide = logits.float()
    (rows, width) = logits.shape
    assert wide.stride(1) == 1 and rows == len(draws)
    described = (abi.Draw * rows)()
    for own, (how, position) in zip(described, draws, strict=True):
        if not how.is_greedy:
            own.temperature = how.temperature
            own.top_p = how.top_p
            own.top_k = top_k_of(how, width)
            own.seed = noise_seed(how, position)
    tokens = torch.empty(rows, dtype=torch.long)
    team.library.run_sampler(
        team.handle, tokens.data_ptr(), wide.data_ptr(), wide.stride(0), width, described, rows
    )
    return tokens
