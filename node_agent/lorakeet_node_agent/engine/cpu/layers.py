"""Hands a whole step to the kernels in one call, during which Python's lock is free."""

import weakref
from array import array
from collections.abc import Mapping, Sequence
from ctypes import Array, addressof
from typing import cast

from torch import Tensor

from lorakeet_node_agent.engine.cpu import abi
from lorakeet_node_agent.engine.cpu.abi import address
from lorakeet_node_agent.engine.cpu.packed import PackedLinear
from lorakeet_node_agent.engine.cpu.team import Team
from lorakeet_node_agent.engine.extras import Extras
from lorakeet_node_agent.engine.llama import Llama
from lorakeet_node_agent.engine.lora_slots import MODULES, LoraSlots
from lorakeet_node_agent.engine.model_config import (
    ATTENTION_NORM,
    FUSED_PROJECTIONS,
    KEY_NORM,
    MLP_NORM,
    QUERY_NORM,
    layer_path,
)
from lorakeet_node_agent.engine.scheduler import Chunk
from lorakeet_node_agent.engine.uploads import upload

_NORMS = (ATTENTION_NORM, MLP_NORM, QUERY_NORM, KEY_NORM)
_NO_WINDOW = 2**31 - 1


class CompiledLayers:
    def __init__(self, team: Team, model: Llama, blocks: Tensor, slots: LoraSlots) -> None:
        self._team, self._model, self._blocks, self._slots = team, model, blocks, slots
        config = model.config
        layers = [_describe_layer(model, index) for index in range(config.layers)]
        self._layers = (abi.Layer * len(layers))(*layers)
        self._description = abi.Model(
            layer_count=config.layers,
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            max_rank=slots.max_rank,
            epsilon=config.norm_epsilon,
            layers=addressof(self._layers),
            blocks=address(blocks),
            shrink=tuple(address(slots.shrink[fused]) for fused in FUSED_PROJECTIONS),
            expand=tuple(address(slots.expand[module]) for module in MODULES),
            ranks=address(slots.rank_table),
        )
        self._forward = team.library.new_forward(team.handle, addressof(self._description))
        weakref.finalize(self, team.library.delete_forward, self._forward).atexit = False
        self._extras: dict[int, tuple[weakref.ref[Extras], Array[abi.LayerExtras]]] = {}

    def run(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        tables = [array("i", chunk.sequence.blocks) for chunk in chunks]
        described = (abi.Chunk * len(chunks))(*map(self._describe_chunk, chunks, tables))
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        waves = self._model.rotation(upload(positions, hidden.device))
        state, cos, sin = (tensor.float().contiguous() for tensor in (hidden, *waves))
        self._team.library.run_layers(
            self._forward, described, len(chunks), address(state), address(cos), address(sin)
        )
        return state[: sum(chunk.samples for chunk in chunks)].to(hidden.dtype)

    def _describe_chunk(self, chunk: Chunk, table: "array[int]") -> abi.Chunk:
        slot = chunk.sequence.request.slot
        return abi.Chunk(
            start=chunk.start,
            end=chunk.end,
            slot=-1 if slot is None else slot,
            samples=chunk.samples,
            blocks=table.buffer_info()[0],
            extras=None if slot is None else self._extras_of(slot),
        )

    def _extras_of(self, slot: int) -> int | None:
        if (extras := self._slots.extras[slot]) is None:
            return None
        if slot not in self._extras or self._extras[slot][0]() is not extras:
            layers = [_describe_extras(extras, index) for index in range(len(self._layers))]
            self._extras[slot] = weakref.ref(extras), (abi.LayerExtras * len(layers))(*layers)
        return addressof(self._extras[slot][1])


def _describe_layer(model: Llama, index: int) -> abi.Layer:
    projections = [cast(PackedLinear, model.layers[index][fused]) for fused in FUSED_PROJECTIONS]
    return abi.Layer(
        weights=tuple(address(projection.panels) for projection in projections),
        biases=tuple(address(projection.bias) for projection in projections),
        norms=_addresses(model.norms, index, _NORMS),
        window=min(model.config.windows[index] or _NO_WINDOW, _NO_WINDOW),
    )


def _describe_extras(extras: Extras, index: int) -> abi.LayerExtras:
    return abi.LayerExtras(
        gains=_addresses(extras.gains, index, list(FUSED_PROJECTIONS)),
        offsets=_addresses(extras.offsets, index, list(FUSED_PROJECTIONS)),
        norms=_addresses(extras.norms, index, _NORMS),
    )


def _addresses(
    tensors: Mapping[str, Tensor], layer: int, modules: Sequence[str]
) -> tuple[int | None, ...]:
    return tuple(address(tensors.get(layer_path(layer, module))) for module in modules)
