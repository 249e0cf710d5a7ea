"""The Triton kernels against the reference kernels."""

import pytest
import torch

from integration.gpu.rigs import (
    DEVICE,
    HALF,
    HAS_GPU,
    LLAMA_3_8B_LAYERS,
    Rig,
    TritonLayers,
    needs_gpu,
    running_kernels,
    shaped,
)
from lorakeet_node_agent.engines.native.kernels.base import Kernels, KernelsUnusable
from lorakeet_node_agent.engines.native.kernels.self_check import check_kernels

DTYPES = [torch.float32, torch.float16, torch.bfloat16] if HAS_GPU else [torch.float16]


@pytest.fixture(autouse=True)
def kernels():
    with running_kernels():
        yield


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_self_check_passes_and_is_no_formality(dtype):
    config = LLAMA_3_8B_LAYERS if HAS_GPU else shaped()
    check_kernels(Kernels("triton", TritonLayers), config, 16, dtype, DEVICE)

    def with_other_blocks(model, blocks, slots):
        return TritonLayers(model, torch.zeros_like(blocks), slots)

    with pytest.raises(KernelsUnusable, match="differs from plain torch"):
        check_kernels(Kernels("triton", with_other_blocks), config, 16, dtype, DEVICE)


@pytest.mark.parametrize("windows", [(None, 70), (70, None)], ids=str)
def test_attention_over_many_tiles_and_splits(windows):
    # The second layer's KV shows whether every row of a prompt was right in the first.
    rig = Rig(shaped(24, windows, heads=3), blocks=64)
    spans = [(0, 1), (15, 16), (16, 17), (300, 301), (0, 2), (100, 170)]
    rig.assert_equals_reference([(None, *span) for span in spans], unfinished={1})


def test_more_heads_than_a_tile_holds():
    rig = Rig(shaped(8, heads=36, kv_heads=2, has_head_norms=True))
    rig.assert_equals_reference([(None, 20, 21)])


def test_mixed_ranks_over_many_tiles_and_splits():
    rig = Rig(shaped(intermediate_size=1100), slots=3, max_rank=100)
    rig.load(0, (1, 0, 17, 0, 0, 3, 2))
    rig.load(2, (70, 100, 30, 16, 5, 0, 20))
    rig.assert_equals_reference([(None, 3, 4), (0, 5, 6), (2, 0, 1), (0, 0, 17), (0, 0, 2)])


def test_an_adapter_that_overflows_spoils_no_other_row():
    rig = Rig(shaped())
    for slot in (0, 1):
        rig.load(slot, [4] * 7)
    hidden, chunks = rig.step([(None, 3, 4), (0, 5, 6), (1, 7, 8)])
    healthy = rig.layers.run(hidden.clone(), chunks)
    rig.slots.matrices(0, "self_attn.q_proj", 0)[0].fill_(torch.nan)
    spoiled = rig.layers.run(hidden, chunks)
    assert spoiled[1].isnan().all() and torch.equal(spoiled[::2], healthy[::2])


def far_copy(tensor, count):
    """Its last entry is the first of `tensor`. A CPU commits only the pages that are touched."""
    far = tensor.new_empty((count, *tensor.shape[1:]))
    far[-1] = tensor[0]
    return far


def test_a_block_beyond_two_billion_elements():
    rig = Rig(shaped(), HALF, blocks=1)
    hidden, chunks = rig.step([(None, 5, 6)])
    blocks = far_copy(rig.blocks, 2**31 // rig.blocks.numel() + 2)
    expected = rig.layers.run(hidden.clone(), chunks)
    chunks[0].sequence.blocks[0] = len(blocks) - 1
    assert torch.equal(TritonLayers(rig.model, blocks, rig.slots).run(hidden, chunks), expected)


def test_a_page_beyond_two_billion_elements():
    rig = Rig(shaped(), HALF, slots=1)
    rig.load(0, [4] * 7)
    hidden, chunks = rig.step([(0, 0, 1)])
    expected = rig.layers.run(hidden.clone(), chunks)
    slots = rig.slots
    near = slots.pages
    slots.pages = far_copy(near, 2**31 // near.shape[1] + 1 + len(near))
    slots.pages[-len(near) :] = near
    slots.page_table += len(slots.pages) - len(near)
    assert torch.equal(TritonLayers(rig.model, rig.blocks, slots).run(hidden, chunks), expected)


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_shape_of_llama_3_8b(dtype):
    rig = Rig(LLAMA_3_8B_LAYERS, dtype, slots=64, max_rank=64, blocks=1024)
    for slot in range(64):
        rig.load(slot, [(slot + 7 * module) % 65 for module in range(7)])
    rig.assert_equals_reference([(5, 8000, 8001)])
    rig.assert_equals_reference([(slot, 3 * slot, 3 * slot + 1) for slot in range(64)])
    rig.assert_equals_reference([(1, 40, 41), (None, 0, 1000), (63, 2000, 2777), (7, 0, 3)])


@needs_gpu
@pytest.mark.parametrize("head_size", [64, 80, 96, 256])
def test_other_head_sizes_at_the_highest_rank(head_size):
    config = shaped(head_size, (100, None), hidden_size=896, heads=14, kv_heads=2)
    rig = Rig(config, HALF, max_rank=1024, blocks=128)
    rig.load(1, (1024, 1000, 1024, 3, 0, 1024, 513))
    rig.assert_equals_reference([(1, 700, 701), (None, 5, 6), (1, 200, 500)])


@needs_gpu
def test_a_step_is_repeatable_to_the_bit():
    rig = Rig(LLAMA_3_8B_LAYERS, HALF, blocks=256)
    rig.load(0, [16] * 7)
    hidden, chunks = rig.step([(0, 2000, 2001), (None, 9, 10), (0, 100, 400)])
    first, *later = (rig.layers.run(hidden.clone(), chunks) for _ in range(10))
    assert all(torch.equal(result, first) for result in later)
