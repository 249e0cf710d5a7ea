"""The Python side of the C++ kernels: packed weights, adapter slots, the layers and sampling."""

import weakref
from collections.abc import Sequence
from ctypes import addressof
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorakeet_core.protocol.footprint import Footprint
from lorakeet_node_agent.engines.native.device import upload
from lorakeet_node_agent.engines.native.host_memory import HugePages
from lorakeet_node_agent.engines.native.kernels.cpu import abi
from lorakeet_node_agent.engines.native.kernels.cpu.abi import ThreadPool, address
from lorakeet_node_agent.engines.native.layers import row_positions
from lorakeet_node_agent.engines.native.linear import Projection
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.lora import LoraWeights
from lorakeet_node_agent.engines.native.sampler import Draw, noise_seed, top_k_of
from lorakeet_node_agent.engines.native.scheduler import Chunk
from lorakeet_node_agent.engines.native.slots import Slots
from lorakeet_node_agent.model.config import FUSED_PROJECTIONS, MODULES, ModelConfig

_SLAB_BYTES = 2**30
_NO_WINDOW = 2**31 - 1


class WeightPacker:
    """Packs matrices for source/projection.h, end to end in huge pages, which stream faster."""

    def __init__(self, pool: ThreadPool, dtype: torch.dtype) -> None:
        self._pool = pool
        self._dtype = dtype
        self._free = torch.empty(0, dtype=torch.uint8)

    def __call__(self, weight: Tensor, bias: Tensor | None) -> "PackedLinear":
        outputs, inputs = weight.shape
        panel = self._pool.library.panel_outputs()
        pair = 2 if weight.dtype == torch.bfloat16 else 1
        whole = pad(weight, (0, 0, 0, -outputs % panel)) if outputs % panel else weight
        if len(self._free) < whole.nbytes:
            self._free = HugePages(max(_SLAB_BYTES, whole.nbytes)).bytes
        memory = self._free[: whole.nbytes]
        self._free = self._free[whole.nbytes :]
        # A pair moves as one number, which is several times faster.
        unit = torch.int32 if pair * weight.itemsize == 4 else torch.int16
        units = whole.view(unit).view(-1, panel, inputs // pair).mT
        memory.view(unit).view(units.shape).copy_(units)
        panels = memory.view(weight.dtype).view(*units.shape, pair)
        return PackedLinear(self._pool, panels, outputs, bias, self._dtype)


@dataclass(eq=False)
class PackedLinear(Projection):
    _pool: ThreadPool
    panels: Tensor
    _outputs: int
    bias: Tensor | None
    _dtype: torch.dtype

    def __post_init__(self) -> None:
        self._by_output = self.panels.transpose(1, 2)

    def __call__(self, inputs: Tensor) -> Tensor:
        pool = self._pool
        wide = inputs.float().contiguous()
        rows, depth = wide.shape
        padded = len(self.panels) * self.panels.shape[2]
        product = wide.new_empty((rows, padded))
        pool.library.run_projection(
            pool.handle, address(product), address(wide), rows, address(self.panels), padded, depth
        )
        product = product[:, : self._outputs]
        return (product if self.bias is None else product + self.bias).to(self._dtype)

    def multiply_alone(self, inputs: Tensor, outputs: slice) -> Tensor:
        """Return some outputs in float32, with no bias. Any thread may call this, amid a step."""
        wide = inputs.float().contiguous()
        rows, depth = wide.shape
        panel = self.panels.shape[2]
        first, skipped = divmod(outputs.start, panel)
        panels = self.panels[first : -(-outputs.stop // panel)]
        product = wide.new_empty((rows, len(panels) * panel))
        self._pool.library.run_projection(
            None, address(product), address(wide), rows, address(panels), product.shape[1], depth
        )
        return product[:, skipped : skipped + outputs.stop - outputs.start]

    def with_weight(self, inputs: Tensor, weight: Tensor) -> Tensor:
        assert weight.dtype == self._dtype
        pool = self._pool
        wide = inputs.float().contiguous()
        weight = weight.contiguous()
        product = wide.new_empty((len(wide), len(weight)))
        pool.library.run_unpacked(
            pool.handle, address(product), address(wide), len(wide), address(weight), *weight.shape
        )
        return product.to(self._dtype)

    def __getitem__(self, rows: Tensor) -> Tensor:
        panel = self.panels.shape[2]
        return self._by_output[rows // panel, rows % panel].flatten(1)

    def dense_weight(self) -> Tensor:
        return self._by_output.flatten(2).flatten(0, 1)[: self._outputs].to(self._dtype)

    def as_table(self, weight: Tensor) -> "PackedLinear":
        return self


class AdapterHandle:
    """An adapter's description for C++, which keeps alive every tensor that it points at."""

    def __init__(self, weights: LoraWeights, layers: int) -> None:
        self._weights = weights
        self.description = abi.AdapterStruct(
            shrink=abi.addresses(weights.shrink, MODULES),
            expand=abi.addresses(weights.expand, MODULES),
            ranks=tuple(weights.rank_of(module) for module in MODULES),
        )
        if extras := weights.extras:
            self._extras = (abi.LayerExtrasStruct * layers)()
            for index, layer in enumerate(self._extras):
                layer.gains = abi.in_layer(extras.gains, index, FUSED_PROJECTIONS)
                layer.offsets = abi.in_layer(extras.offsets, index, FUSED_PROJECTIONS)
                layer.norms = abi.in_layer(extras.norms, index, abi.NORMS)
            self.description.extras = addressof(self._extras)


class SharedSlots(Slots):
    """Slots that point at adapters in host RAM, so a load copies and allocates nothing."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._layers = config.layers
        self._handles: dict[int, AdapterHandle] = {}

    def footprint_of(self, weights: LoraWeights) -> Footprint:
        return Footprint.of_adapter(weights.nbytes - weights.extras_bytes, weights.extras_bytes)

    def load(self, slot: int, weights: LoraWeights) -> None:
        self.unload(slot)
        self._handles[slot] = AdapterHandle(weights, self._layers)
        self.sizes[slot] = weights.nbytes
        if weights.extras:
            self.extras[slot] = weights.extras

    def unload(self, slot: int) -> None:
        super().unload(slot)
        self._handles.pop(slot, None)

    def adapter_in(self, slot: int | None) -> AdapterHandle | None:
        return None if slot is None else self._handles[slot]


class CompiledLayers:
    """Hands a whole step to C++ in one call, during which the GIL is free."""

    def __init__(self, pool: ThreadPool, model: Llama, blocks: Tensor, slots: SharedSlots) -> None:
        self._pool = pool
        self._model = model
        self._blocks = blocks
        self._slots = slots
        config = model.config
        layers = [_describe_layer(model, index) for index in range(config.layers)]
        self._layers = (abi.LayerStruct * len(layers))(*layers)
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
        self._forward = pool.library.new_forward(pool.handle, addressof(self._description))
        weakref.finalize(self, pool.library.delete_forward, self._forward).atexit = False

    def run(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        adapters = [self._slots.adapter_in(chunk.slot) for chunk in chunks]
        described = (abi.ChunkStruct * len(chunks))(*map(_describe_chunk, chunks, adapters))
        rotation = self._model.rotation(upload(row_positions(chunks), hidden.device))
        state, cos, sin = (tensor.float().contiguous() for tensor in (hidden, *rotation))
        self._pool.library.run_layers(
            self._forward, described, len(chunks), address(state), address(cos), address(sin)
        )
        return state[: sum(chunk.kept_rows for chunk in chunks)].to(hidden.dtype)


def _describe_chunk(chunk: Chunk, adapter: AdapterHandle | None) -> abi.ChunkStruct:
    return abi.ChunkStruct(
        start=chunk.start,
        end=chunk.end,
        kept_rows=chunk.kept_rows,
        blocks=chunk.sequence.blocks.buffer_info()[0],
        adapter=adapter and addressof(adapter.description),
    )


def _describe_layer(model: Llama, index: int) -> abi.LayerStruct:
    projections = [cast(PackedLinear, model.layers[index][fused]) for fused in FUSED_PROJECTIONS]
    return abi.LayerStruct(
        weights=tuple(address(projection.panels) for projection in projections),
        biases=tuple(address(projection.bias) for projection in projections),
        norms=abi.in_layer(model.norms, index, abi.NORMS),
        window=min(model.config.windows[index] or _NO_WINDOW, _NO_WINDOW),
    )


def sample_on(pool: ThreadPool, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Sample on all the pool's threads. The tokens are those that `sampler.sample` gives."""
    wide = logits.float()
    rows, width = logits.shape
    assert wide.stride(1) == 1 and rows == len(draws)
    described = (abi.DrawStruct * rows)()
    for own, (params, position) in zip(described, draws, strict=True):
        if not params.is_greedy:
            own.temperature = params.temperature
            own.top_p = params.top_p
            own.top_k = top_k_of(params, width)
            own.seed = noise_seed(params, position)
    tokens = torch.empty(rows, dtype=torch.long)
    pool.library.run_sampler(
        pool.handle, tokens.data_ptr(), wide.data_ptr(), wide.stride(0), width, described, rows
    )
    return tokens


def score_on(pool: ThreadPool, logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Do what `prompt_scores.score` does, on all the pool's threads."""
    wide = logits.float()
    rows, width = logits.shape
    assert wide.stride(1) == 1 and rows == len(tokens) and count <= width
    values = wide.new_empty((rows, count + 1))
    numbers = tokens.new_empty((rows, count + 1))
    addresses = address(values), address(numbers), address(tokens), wide.data_ptr()
    pool.library.run_scorer(pool.handle, *addresses, wide.stride(0), width, count, rows)
    return values, numbers
