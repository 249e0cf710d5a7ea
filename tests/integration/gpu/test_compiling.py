"""Every kernel compiles for an A100, an L4 and an H100, as Llama-3-8B launches it."""

import math
import os
import re
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from integration.gpu.rigs import HAS_GPU, LLAMA_3_8B_LAYERS, TritonLayers, sequence_of
from lorakeet_node_agent.engines.native.kernels.triton.elementwise import add_noise
from lorakeet_node_agent.engines.native.kv_cache import allocate_blocks, block_shape
from lorakeet_node_agent.engines.native.layers import row_order
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.scheduler import Chunk
from lorakeet_node_agent.engines.native.slots import PageLayout, with_own_pages
from support.paths import ROOT

pytestmark = pytest.mark.skipif(HAS_GPU, reason="the other tests compile for the GPU at hand")

CPU = torch.device("cpu")
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
VARIANTS = {
    "_add_and_norm": 2,  # The first layer has nothing to add.
    "_silu_multiply": 1,
    "_rotate_and_store": 1,
    "_attend_prompt": 1,
    "_attend_split": 1,
    "_merge_splits": 1,
    "_shrink": 1,
    "_expand": 1,
    "_add_noise": 1,
}
STEPS = [
    [(None, 0, 1)],
    [(0, 0, 16)],
    [(row % 3, row, row + 1) for row in range(16)],
    [(None, 7, 8), (1, 99, 100), (1, 30, 163), (None, 0, 3)],
]


class NoWeights:
    """Only shapes matter here, so matrices take no memory."""

    def __init__(self, dtype):
        self.dtype = dtype
        self.device = CPU

    def __contains__(self, key):
        return False

    def take(self, key, outputs, inputs=None):
        return torch.empty((outputs, 0) if inputs else outputs, dtype=self.dtype)


def no_projection(weight, bias):
    return lambda inputs: inputs.new_empty((len(inputs), len(weight)))


def launch_steps(config, dtype, max_rank):
    model = Llama(config, NoWeights(dtype), no_projection)
    layout = PageLayout.around(config, math.prod(block_shape(config)))
    slots = with_own_pages(layout, 3, max_rank, 1, dtype, CPU)
    layers = TritonLayers(model, allocate_blocks(config, 1, dtype, CPU), slots)
    for spans in STEPS:
        chunks = [Chunk(sequence_of([0] * e, slot, [0] * e), s, e) for slot, s, e in spans]
        hidden = torch.empty((sum(c.size for c in chunks), config.hidden_size), dtype=dtype)
        layers.run(hidden, sorted(chunks, key=row_order))
    for width in (10_001, 128_256):
        add_noise(torch.empty((2, width)), [0, 2**62])


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_each_kernel_compiles_once_and_fits(capability):
    from integration.gpu.without_gpu import compiled_for

    with compiled_for(capability) as variants:
        # As in the self-check, and then as in serving.
        launch_steps(replace(LLAMA_3_8B_LAYERS, layers=1, windows=(24,)), torch.bfloat16, 1)
        launch_steps(
            replace(LLAMA_3_8B_LAYERS, layers=3, windows=(None, 1, 4096)), torch.bfloat16, 64
        )
    assert {name: len(kernels) for name, kernels in variants.items()} == VARIANTS
    for name, kernels in variants.items():
        for kernel in kernels:
            code = kernel.asm["ptx"]
            assert f".target sm_{capability}" in code and kernel.asm["cubin"]
            assert kernel.metadata.shared <= SHARED_MEMORY[capability], name
            assert not re.search(r"\b(atom|red)\.", code), f"{name} is not repeatable"
            if name in ("_attend_prompt", "_attend_split", "_shrink", "_expand"):
                assert re.search(r"mma.*bf16", code), f"{name} does not use the tensor cores"
            if name != "_rotate_and_store":
                narrow_loads = re.findall(r"ld\.global\.b16", code)
                assert not narrow_loads, f"{name} reads one element at a time"


def test_that_was_with_the_triton_of_the_agents_image():
    constraints = (ROOT / "constraints.txt").read_text().splitlines()
    assert f"triton=={version('triton')}" in constraints


def test_they_also_compile_with_the_oldest_triton():
    folder = Path(sys.prefix) / "oldest-triton"
    assert (folder / "triton").is_dir(), "`make test` installs it"
    script = (
        "from integration.gpu.test_compiling import *; test_each_kernel_compiles_once_and_fits(90)"
    )
    path = os.pathsep.join([str(folder), str(ROOT / "tests")])
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}, check=True
    )
