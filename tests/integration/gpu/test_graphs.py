"""Decoding over fixed buffers: CUDA graphs at Llama-3-8B's shape, or their logic on a CPU."""

import threading
from unittest import mock

import pytest
import torch

from integration.gpu.rigs import (
    HALF,
    HAS_GPU,
    LLAMA_3_8B_LAYERS,
    GraphedLayers,
    Rig,
    assert_near,
    graphed,
    needs_gpu,
    running_kernels,
    shaped,
)
from lorakeet_node_agent.engines.native.kernels.base import KernelsUnusable
from lorakeet_node_agent.engines.native.kernels.reference.layers import ReferenceLayers
from lorakeet_node_agent.engines.native.kernels.self_check import TOLERANCE
from lorakeet_node_agent.engines.native.kernels.triton.cuda_graphs import batch_sizes
from lorakeet_node_agent.engines.native.lora import Extras
from lorakeet_node_agent.model.config import FINAL_NORM, HEAD
from lorakeet_node_agent.model.layout import layer_path

MAX_SEQS, MAX_MODEL_LEN = (40, 256) if HAS_GPU else (4, 48)


@pytest.fixture(scope="module", autouse=True)
def kernels():
    with running_kernels():
        yield


@pytest.fixture(scope="module")
def rig(kernels):
    rig = Rig(
        LLAMA_3_8B_LAYERS if HAS_GPU else shaped(), HALF, blocks=MAX_SEQS * MAX_MODEL_LEN // 16
    )
    rig.graphs = graphed(rig.layers, MAX_SEQS, MAX_MODEL_LEN)
    assert not rig.slots.rows, "the check of the replays leaves no adapter behind"
    rig.load(0, [8] * 7)
    rig.load(1, (3, 0, 17, 8, 0, 1, 5))
    return rig


def assert_replays(rig, spans, **options):
    with mock.patch.object(rig.layers, "run", side_effect=AssertionError("it was not replayed")):
        rig.assert_equals_reference(spans, rig.graphs, **options)


@pytest.mark.parametrize(
    ("max_seqs", "sizes"),
    [(1, [1]), (3, [1, 2, 3]), (32, [1, 2, 4, 8, 16, 32]), (40, [1, 2, 4, 8, 16, 32, 40])],
)
def test_batch_sizes_end_at_the_largest_batch(max_seqs, sizes):
    assert batch_sizes(max_seqs) == sizes


def test_padding_keeps_nothing_of_a_fuller_step(rig):
    assert_replays(rig, [(row % 2, MAX_MODEL_LEN - 1, MAX_MODEL_LEN) for row in range(MAX_SEQS)])
    assert_replays(rig, [((None, 1)[row % 2], row, row + 1) for row in range(MAX_SEQS - 1)])
    assert_replays(rig, [(None, 16, 17)] * 3)


@pytest.mark.parametrize("size", [1, 5], ids=["replayed", "eager"])
def test_every_row_of_a_scored_prompt_comes_back(rig, size):
    hidden, chunks = rig.step([(None, 3, 4), (0, 7, 8), (1, 20, 20 + size)], unfinished={1, 2})
    chunks[2].sequence.unscored = range(20 + size)
    reference = ReferenceLayers(rig.model, rig.blocks.nan_to_num(), rig.slots)
    expected = reference.run(hidden.clone(), chunks)
    assert len(expected) == 1 + size
    assert_near(rig.graphs.run(hidden, chunks), expected, TOLERANCE[HALF])


def test_only_the_rows_that_sample_come_back(rig):
    assert_replays(rig, [(None, 3, 4), (None, 20, 21), (1, 7, 8)], unfinished={1})
    assert_replays(rig, [(None, 3, 4)], unfinished={0})


def test_a_swapped_adapter_needs_no_new_capture(rig):
    for ranks in ((20, 0, 0, 1, 19, 20, 0), (0, 2, 3, 0, 0, 4, 20)):
        rig.load(0, ranks)
        assert_replays(rig, [(0, 30, 31)])


def test_a_result_outlives_the_next_replay(rig):
    hidden, chunks = rig.step([(None, 4, 5)])
    result = rig.graphs.run(hidden.clone(), chunks)
    kept = result.clone()
    assert not torch.equal(rig.graphs.run(-hidden, chunks), kept)
    assert torch.equal(result, kept)


@pytest.mark.parametrize(
    "spans",
    [
        [(None, 0, 1), (None, 0, 2)],
        [(None, 0, 1)] * (MAX_SEQS + 1),
        [(None, MAX_MODEL_LEN, MAX_MODEL_LEN + 1)],
    ],
    ids=["a prompt", "too many", "too long"],
)
def test_other_steps_run_eagerly(rig, spans):
    with mock.patch.object(rig.layers, "run") as eager:
        assert rig.graphs.run(*rig.step(spans)) is eager.return_value


@pytest.mark.parametrize(
    ("group", "path", "is_eager"),
    [
        ("gains", layer_path(0, "qkv"), True),
        ("offsets", layer_path(0, "down"), True),
        ("norms", layer_path(0, "input_layernorm"), True),
        ("gains", HEAD, False),
        ("norms", FINAL_NORM, False),
    ],
)
def test_only_extras_inside_the_layers_rule_out_a_graph(rig, group, path, is_eager):
    extras = Extras(rig.config.vocab_size, **{group: {path: torch.ones(1)}})
    with (
        mock.patch.object(rig.slots, "extras", {1: extras}),
        mock.patch.object(rig.layers, "run") as eager,
    ):
        rig.graphs.run(*rig.step([(1, 0, 1)]))
    assert eager.called == is_eager


def test_a_graph_that_goes_wrong_is_refused():
    with pytest.raises(KernelsUnusable, match="graph for a batch of 1 with LoRA differs"):
        GraphedLayers(Rig(shaped()).layers, 1, 16, capture=lambda work: lambda: None)


def test_a_cache_of_one_block():
    rig = Rig(shaped(), blocks=1)
    rig.graphs = graphed(rig.layers, 32, 16)
    assert_replays(rig, [(None, 15, 16)])


@needs_gpu
def test_the_host_runs_ahead_and_each_step_keeps_its_own_inputs(rig):
    spans = [(None, 9, 10), (0, 100, 101), (1, 33, 34), (1, 0, 70)]
    hidden, chunks = rig.step(spans)
    steps = [(hidden[first:last], chunks[first:last]) for first, last in ((0, 3), (1, 2), (0, 1))]
    steps += [(hidden, chunks), (hidden[2:3], chunks[2:3])]
    expected = [rig.graphs.run(rows.clone(), some).cpu() for rows, some in steps]
    for _ in range(2):  # The first round pins host memory, which may wait for the device.
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)  # Clock cycles: about a second.
        awake = torch.cuda.current_stream().record_event()
        results = [rig.graphs.run(rows.clone(), some) for rows, some in steps]
    assert not awake.query(), "a step waited for the device"
    for result, alone in zip(results, expected, strict=True):
        torch.testing.assert_close(result.cpu(), alone, atol=0.1, rtol=0.05)


@needs_gpu
def test_another_thread_may_copy_on_its_own_stream(rig):
    stop = threading.Event()
    copies = []

    def copy():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            while not (stop.is_set() and copies):
                on_device = torch.ones(2**20, pin_memory=True).cuda(non_blocking=True)
                stream.synchronize()
                copies.append(bool(on_device.all()))

    (copier := threading.Thread(target=copy)).start()
    try:
        for count in (1, 5, 17, 33):
            assert_replays(rig, [(row % 2, 5 * row, 5 * row + 1) for row in range(count)])
    finally:
        stop.set()
        copier.join()
    assert copies and all(copies)
