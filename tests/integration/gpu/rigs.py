"""Small models on the GPU if there is one, and otherwise in Triton's interpreter."""

import contextlib
import math
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native.kernels.reference.layers import ReferenceLayers
from lorakeet_node_agent.engines.native.kernels.self_check import TOLERANCE, RandomWeights
from lorakeet_node_agent.engines.native.kv_cache import allocate_blocks, block_shape
from lorakeet_node_agent.engines.native.layers import row_order
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.lora import LoraWeights
from lorakeet_node_agent.engines.native.scheduler import Chunk, Sequence, blocks_for
from lorakeet_node_agent.engines.native.slots import PageLayout, with_own_pages
from lorakeet_node_agent.model.config import MODULES, ModelConfig, Rope
from lorakeet_node_agent.model.layout import Layout

pytest.importorskip("triton")

from lorakeet_node_agent.engines.native.kernels.triton import attention
from lorakeet_node_agent.engines.native.kernels.triton.cuda_graphs import GraphedLayers
from lorakeet_node_agent.engines.native.kernels.triton.layers import TritonLayers

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
HALF = torch.bfloat16 if HAS_GPU else torch.float16
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")


def shaped(head_size=16, windows=(None,), **changes):
    config = ModelConfig(
        vocab_size=200,
        hidden_size=48,
        intermediate_size=80,
        layers=len(windows),
        heads=2,
        kv_heads=1,
        head_size=head_size,
        max_positions=8192,
        norm_epsilon=1e-5,
        rope=Rope(500_000.0, (1.0,) * (head_size // 2)),
        tied_embeddings=False,
        biased=frozenset(),
        has_head_norms=False,
        layout=Layout(),
        windows=windows,
    )
    return replace(config, **changes)


LLAMA_3_8B_LAYERS = shaped(
    128, (None, None), hidden_size=4096, intermediate_size=14_336, heads=32, kv_heads=8
)


@contextlib.contextmanager
def running_kernels():
    if HAS_GPU:
        yield
        return
    from integration.gpu.without_gpu import interpreted

    # The interpreter runs one program after another, so it gets the fewest splits.
    with interpreted(), mock.patch.object(attention, "_DECODE_PROGRAMS", 0):
        yield


def graphed(layers, max_seqs, max_model_len):
    """Without a GPU, a replay does the work again, over the same fixed buffers."""
    return GraphedLayers(layers, max_seqs, max_model_len, None if HAS_GPU else lambda work: work)


def spoiled_slots(config, count, max_rank, dtype):
    layout = PageLayout.around(config, math.prod(block_shape(config)))
    pages = count * layout.most_pages(max_rank)
    slots = with_own_pages(layout, count, max_rank, pages, dtype, DEVICE)
    slots.free = shuffled(pages)
    spoil(slots, 0)
    return slots


def spoil(slots, slot):
    """Empty a slot, and fill every free page with NaN."""
    slots.unload(slot)
    slots.pages[slots.free] = torch.nan
    if HAS_GPU:
        torch.cuda.synchronize()  # Adapters may load on another stream.


def sequence_of(tokens, slot, free_blocks):
    sequence = Sequence(EngineRequest("", tokens, SamplingParams(1), b"", slot))
    sequence.blocks.extend(free_blocks.pop() for _ in range(blocks_for(len(tokens))))
    return sequence


def shuffled(count):
    return random.Random(0).sample(range(count), count)


def assert_near(actual, expected, tolerance):
    assert actual.shape == expected.shape
    errors = (actual.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
    assert (errors <= tolerance).all(), errors


class Rig:
    """The kernels beside the reference, on random weights. All unused memory holds NaN."""

    def __init__(self, config, dtype=torch.float32, slots=2, max_rank=20, blocks=32):
        self.config = config
        self.dtype = dtype
        self.weights = RandomWeights(dtype, DEVICE, dtype)
        self.model = Llama(config, self.weights)
        self.slots = spoiled_slots(config, slots, max_rank, dtype)
        self.blocks = allocate_blocks(config, blocks, dtype, DEVICE)
        self.layers = TritonLayers(self.model, self.blocks, self.slots)

    def load(self, slot, ranks):
        """Load a random adapter, given a rank for each module."""
        shrink = {}
        expand = {}
        values = self.weights.values
        for module, rank in zip(MODULES, ranks, strict=True):
            outputs, inputs = self.config.projection_shapes[module]
            if rank:
                shrink[module] = (values(self.config.layers, rank, inputs) / inputs**0.5).cpu()
                expand[module] = (
                    values(self.config.layers, rank, outputs) / (4 * rank) ** 0.5
                ).cpu()
        spoil(self.slots, slot)
        self.slots.load(slot, LoraWeights(shrink, expand, None, self.config.vocab_size, None))

    def step(self, spans, unfinished=()):
        """Return a step's inputs from each (slot, start, end). `unfinished` ones do not sample."""
        free = shuffled(len(self.blocks))
        chunks = []
        self.blocks.fill_(torch.nan)
        for index, (slot, start, end) in enumerate(spans):
            sequence = sequence_of([0] * (end + (index in unfinished)), slot, free)
            for first, block in zip(range(0, start, 16), sequence.blocks, strict=False):
                cached = self.blocks[block, :, :, : start - first]
                cached.copy_(self.weights.values(*cached.shape))
            chunks.append(Chunk(sequence, start, end))
        hidden = self.weights.values(sum(chunk.size for chunk in chunks), self.config.hidden_size)
        return hidden, sorted(chunks, key=row_order)

    def assert_equals_reference(self, spans, layers=None, unfinished=()):
        hidden, chunks = self.step(spans, unfinished)
        # The reference counts on having cleared the rest of a block in an earlier step.
        reference_blocks = self.blocks.nan_to_num()
        tolerance = TOLERANCE[self.dtype]
        expected = ReferenceLayers(self.model, reference_blocks, self.slots).run(
            hidden.clone(), chunks
        )
        assert_near((layers or self.layers).run(hidden, chunks), expected, tolerance)
        kv, reference_kv = (
            b.movedim(3, 1).flatten(2).flatten(0, 1) for b in (self.blocks, reference_blocks)
        )
        is_written = ~kv.isnan().all(1)
        assert is_written.sum() == sum(chunk.end for chunk in chunks), "KV went somewhere else"
        assert_near(kv[is_written], reference_kv[is_written], tolerance)
