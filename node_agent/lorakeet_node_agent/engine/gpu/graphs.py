"""Decoding steps as replays of CUDA graphs, which spare the host hundreds of launches."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lorakeet_node_agent.engine.extras import Extras
from lorakeet_node_agent.engine.gpu.capture import Capture, CudaCapture, Work
from lorakeet_node_agent.engine.gpu.layers import TritonLayers
from lorakeet_node_agent.engine.gpu.plan import PackedPlan
from lorakeet_node_agent.engine.gpu.replay_check import check_replays
from lorakeet_node_agent.engine.model_config import EMBEDDING, FINAL_NORM, HEAD
from lorakeet_node_agent.engine.scheduler import Chunk, blocks_for
from lorakeet_node_agent.engine.uploads import upload

_OUTSIDE_LAYERS = frozenset((EMBEDDING, FINAL_NORM, HEAD))


def batch_sizes(max_seqs: int) -> list[int]:
    """Padding costs little while reading the weights takes most of a step."""
    sizes = (1, 2, 4, 8, *range(16, 128, 16), *range(128, max_seqs, 64))
    return [*(size for size in sizes if size < max_seqs), max_seqs]


class GraphedLayers:
    @torch.inference_mode()
    def __init__(
        self,
        layers: TritonLayers,
        max_seqs: int,
        max_model_len: int,
        capture: Capture | None = None,
    ) -> None:
        """No block or slot may be in use. Raises KernelsUnusable if a replay goes wrong."""
        self._layers, self._max_model_len = layers, max_model_len
        blocks = layers.blocks
        # Each sequence of a step writes to a block of its own.
        self._sizes = batch_sizes(most := min(max_seqs, len(blocks)))
        room = len(PackedPlan([], most).numbers) + most * blocks_for(max_model_len)
        self._indices = blocks.new_zeros(room, dtype=torch.int32)
        self._inputs = blocks.new_zeros((most, layers.model.config.hidden_size))
        self._outputs = torch.zeros_like(self._inputs)
        with torch.cuda.device_of(blocks):
            capture = capture or CudaCapture(blocks.device)
            # The largest first, so that the others fit in the memory that it leaves in the pool.
            self._replays = {
                (rows, with_lora): self._capture(capture, rows, with_lora)
                for rows in reversed(self._sizes)
                for with_lora in ((True, False) if layers.slots.ranks else (False,))
            }
            check_replays(layers, self._replay, list(self._replays))

    def run(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        if 0 < len(chunks) <= self._sizes[-1] and all(map(self._fits_a_graph, chunks)):
            return self._replay(hidden, chunks)
        return self._layers.run(hidden, chunks)

    def _fits_a_graph(self, chunk: Chunk) -> bool:
        slot = chunk.sequence.request.slot
        extras = None if slot is None else self._layers.slots.extras[slot]
        return chunk.size == 1 and chunk.end <= self._max_model_len and not _changes_layers(extras)

    @torch.inference_mode()
    def _replay(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        rows = self._sizes[bisect_left(self._sizes, len(chunks))]
        with_lora = any(chunk.sequence.request.slot is not None for chunk in chunks)
        packed = PackedPlan(chunks, rows)
        with torch.cuda.device_of(self._indices):
            self._send(packed)
            self._inputs[: len(hidden)].copy_(hidden)
            self._replays[rows, with_lora]()
            sampling = sum(chunk.samples for chunk in chunks)
            # A copy, since the next replay overwrites the outputs.
            return self._outputs.index_select(
                0, packed.over(self._indices).sampling_rows[:sampling]
            )

    def _capture(self, capture: Capture, rows: int, with_lora: bool) -> Work:
        self._send(only_padding := PackedPlan([], rows))
        plan = only_padding.over(self._indices)
        if not with_lora:
            plan = replace(plan, lora_tiles=plan.lora_tiles[:0])
        layers, inputs, outputs = self._layers, self._inputs[:rows], self._outputs[:rows]
        return capture(lambda: outputs.copy_(layers.forward(inputs, plan, [])))

    def _send(self, packed: PackedPlan) -> None:
        """In the stream's order, so that a step which is still running keeps its own indices."""
        uploaded = upload(packed.numbers, self._indices.device, torch.int32)
        self._indices[: len(uploaded)].copy_(uploaded)


def _changes_layers(extras: Extras | None) -> bool:
    groups = (extras.gains, extras.offsets, extras.norms) if extras else ()
    return not all(group.keys() <= _OUTSIDE_LAYERS for group in groups)
