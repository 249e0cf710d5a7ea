"""Runs decode steps as replays of CUDA graphs, which spare the host hundreds of launches."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_node_agent.engines.native.device import upload
from lorakeet_node_agent.engines.native.kernels.base import KernelsUnusable
from lorakeet_node_agent.engines.native.kernels.self_check import (
    RandomWeights,
    dummy_chunk,
    random_adapter,
    worst_error,
)
from lorakeet_node_agent.engines.native.kernels.triton.layers import TritonLayers
from lorakeet_node_agent.engines.native.kernels.triton.plan import PackedPlan
from lorakeet_node_agent.engines.native.lora import Extras
from lorakeet_node_agent.engines.native.scheduler import Chunk, blocks_for
from lorakeet_node_agent.model.config import EMBEDDING, FINAL_NORM, HEAD

Work = Callable[[], object]
Capture = Callable[[Work], Work]
"""A function that records work on tensors of fixed address, and returns what replays it."""

# A replay runs the same kernels on the same shapes as an eager step, so it usually has no error.
_TOLERANCE = 0.02
_OUTSIDE_LAYERS = frozenset((EMBEDDING, FINAL_NORM, HEAD))


class GraphedLayers:
    """Replays a graph for each decode step that fits one, and runs other steps eagerly."""

    @torch.inference_mode()
    def __init__(
        self,
        layers: TritonLayers,
        max_seqs: int,
        max_model_len: int,
        capture: Capture | None = None,
    ) -> None:
        """Capture graphs while no block or slot is in use. Raise KernelsUnusable if one errs.

        The check needs pages for an adapter of rank 1. They may be any blocks but the first ones.
        """
        self._layers = layers
        self._max_model_len = max_model_len
        blocks = layers.blocks
        # Each sequence of a step writes to a block of its own.
        most = min(max_seqs, len(blocks))
        self._sizes = batch_sizes(most)
        room = len(PackedPlan([], most).numbers) + most * blocks_for(max_model_len)
        self._indices = blocks.new_zeros(room, dtype=torch.int32)
        self._inputs = blocks.new_zeros((most, layers.model.config.hidden_size))
        self._outputs = torch.zeros_like(self._inputs)
        with torch.cuda.device_of(blocks):
            capture = capture or CudaCapture(blocks.device)
            # The largest goes first, so that the others fit in what it leaves in the pool.
            self._replays = {
                (rows, with_lora): self._capture(capture, rows, with_lora)
                for rows in reversed(self._sizes)
                for with_lora in (True, False)
            }
            _check_replays(layers, self._replay, list(self._replays))

    def run(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        if 0 < len(chunks) <= self._sizes[-1] and all(map(self._fits_a_graph, chunks)):
            return self._replay(hidden, chunks)
        return self._layers.run(hidden, chunks)

    def _fits_a_graph(self, chunk: Chunk) -> bool:
        extras = None if chunk.slot is None else self._layers.slots.extras.get(chunk.slot)
        return chunk.size == 1 and chunk.end <= self._max_model_len and not _changes_layers(extras)

    @torch.inference_mode()
    def _replay(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        rows = self._sizes[bisect_left(self._sizes, len(chunks))]
        with_lora = any(chunk.slot is not None for chunk in chunks)
        packed = PackedPlan(chunks, rows)
        with torch.cuda.device_of(self._indices):
            self._send(packed)
            self._inputs[: len(hidden)].copy_(hidden)
            self._replays[rows, with_lora]()
            count = sum(chunk.kept_rows for chunk in chunks)
            # The rows are copied, since the next replay overwrites the outputs.
            return self._outputs.index_select(0, packed.over(self._indices).kept_rows[:count])

    def _capture(self, capture: Capture, rows: int, with_lora: bool) -> Work:
        only_padding = PackedPlan([], rows)
        self._send(only_padding)
        plan = only_padding.over(self._indices)
        if not with_lora:
            plan = replace(plan, lora_tiles=plan.lora_tiles[:0])
        layers = self._layers
        inputs = self._inputs[:rows]
        outputs = self._outputs[:rows]
        return capture(lambda: outputs.copy_(layers.forward(inputs, plan, [])))

    def _send(self, packed: PackedPlan) -> None:
        """Upload a plan in stream order, so that a step still running keeps its own indices."""
        uploaded = upload(packed.numbers, self._indices.device, torch.int32)
        self._indices[: len(uploaded)].copy_(uploaded)


class CudaCapture:
    """Captures graphs in one memory pool, so they must run one at a time and keep nothing in it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # Freeing an older graph in the middle of a capture would spoil it.
        gc.collect()

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        # torch.cuda.graph alone would leave the thread on this stream if the capture failed.
        with torch.cuda.stream(self._stream):
            # Kernels load, and cuBLAS takes its workspace for this stream, outside the capture.
            work()
            with torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            ):
                work()
        return graph.replay


def _check_replays(
    layers: TritonLayers,
    replay: Callable[[Tensor, list[Chunk]], Tensor],
    graphs: list[tuple[int, bool]],
) -> None:
    """Compare each (rows, with LoRA) graph with an eager step. This uses blocks and slot 0."""
    model = layers.model
    slots = layers.slots
    generator = torch.Generator(model.device).manual_seed(0)

    def embed(rows: int) -> Tensor:
        size = model.config.vocab_size
        tokens = torch.randint(size, (rows,), generator=generator, device=model.device)
        return model.embed(tokens, [])

    # This compiles the prefill kernel, so that the first request does not wait for that.
    layers.run(embed(2), [dummy_chunk([0], None, 0, 2)])
    weights = RandomWeights(model.dtype, model.device, model.dtype)
    slots.load(0, random_adapter(model.config, weights, max_rank=1, slot=0))
    try:
        for rows, with_lora in graphs:
            layers.blocks[:rows].normal_(generator=generator)
            positions = [(row + 5) % BLOCK_TOKENS for row in range(rows)]
            slot = 0 if with_lora else None
            chunks = [dummy_chunk([row], slot, at, at + 1) for row, at in enumerate(positions)]
            hidden = embed(rows)
            replayed = replay(hidden, chunks)
            expected = layers.run(hidden, chunks)
            if not (error := worst_error(replayed, expected)) <= _TOLERANCE:
                raise KernelsUnusable(
                    f"the CUDA graph for a batch of {rows} {'with' if with_lora else 'without'} "
                    f"LoRA differs from its kernels by {error:.2%}"
                )
    finally:
        slots.unload(0)


def batch_sizes(max_seqs: int) -> list[int]:
    """Return the batch sizes to capture. Padding is cheap while weight reads dominate a step."""
    sizes = (1, 2, 4, 8, *range(16, 128, 16), *range(128, max_seqs, 64))
    return [*(size for size in sizes if size < max_seqs), max_seqs]


def _changes_layers(extras: Extras | None) -> bool:
    groups = (extras.gains, extras.offsets, extras.norms) if extras else ()
    return not all(group.keys() <= _OUTSIDE_LAYERS for group in groups)
