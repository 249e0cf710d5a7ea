"""Hands a whole step to the kernels in one call, during which Python's lock is free."""

import weakref
from collections.abc import Sequence
from ctypes import addressof
from typing import cast

from torch import Tensor

from lorakeet_node_agent.engine.cpu import abi
from lorakeet_node_agent.engine.cpu.abi import address
from lorakeet_node_agent.engine.cpu.packed import PackedLinear
from lorakeet_node_agent.engine.cpu.slots import HeldAdapter, SharedSlots
from lorakeet_node_agent.engine.cpu.team import Team
from lorakeet_node_agent.engine.layers import row_positions
from lorakeet_node_agent.engine.llama import Llama
from lorakeet_node_agent.engine.model_config import FUSED_PROJECTIONS
from lorakeet_node_agent.engine.scheduler import Chunk
from lorakeet_node_agent.engine.uploads import upload

_NO_WINDOW = 2**31 - 1


class CompiledLayers:
    def __init__(self, team: Team, model: Llama, blocks: Tensor, slots: SharedSlots) -> None:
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
            epsilon=config.norm_epsilon,
            layers=addressof(self._layers),
            blocks=address(blocks),
        )
        self._forward = team.library.new_forward(team.handle, addressof(self._description))
        weakref.finalize(self, team.library.delete_forward, self._forward).atexit = False

    def run(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        adapters = [self._slots.held(chunk.sequence.request.slot) for chunk in chunks]
        described = (abi.Chunk * len(chunks))(*map(_describe_chunk, chunks, adapters))
        waves = self._model.rotation(upload(row_positions(chunks), hidden.device))
        state, cos, sin = (tensor.float().contiguous() for tensor in (hidden, *waves))
        self._team.library.run_layers(
            self._forward, described, len(chunks), address(state), address(cos), address(sin)
        )
        return state[: sum(chunk.samples for chunk in chunks)].to(hidden.dtype)


def _describe_chunk(chunk: Chunk, adapter: HeldAdapter | None) -> abi.Chunk:
    return abi.Chunk(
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
