"""How a GPU's memory is divided between KV and adapters. Nothing is really allocated."""

from dataclasses import replace

import pytest
import torch

from integration.gpu.rigs import LLAMA_3_8B_LAYERS
from lorakeet_core.errors import SetupError
from lorakeet_node_agent.engines.native import memory_plan
from lorakeet_node_agent.engines.native.kernels.base import REFERENCE
from lorakeet_node_agent.engines.native.memory_plan import allocate, spare_bytes
from lorakeet_node_agent.engines.native.options import NativeOptions

GIB = 2**30
LLAMA_3_8B = replace(LLAMA_3_8B_LAYERS, layers=32, windows=(None,) * 32, max_positions=131_072)


@pytest.mark.parametrize(
    ("free", "share", "taken", "kv"),
    [(63, 80, 16, 55), (30, 80, 16, 22), (63, 40, 16, 20), (63, 10, 16, 2), (3, 16, 12, 1.5)],
    ids=["alone", "beside another program", "one of two", "above its share", "nearly full"],
)
def test_a_gpus_kv_takes_what_is_spare(free, share, taken, kv):
    assert spare_bytes(free * GIB, share * GIB, taken * GIB) == kv * GIB


@pytest.fixture
def divide(monkeypatch):
    """Return the GiB that KV has at least, that KV has at most, and that adapters have at most."""

    def divide(total, **options):
        taken = [16 * GIB]
        empty = torch.empty

        def empty_on_meta(*shape, **options):
            tensor = empty(*shape, **options | {"device": "meta"})
            taken.append(tensor.nbytes)
            return tensor

        def gpu_memory(*_):
            return total * GIB - sum(taken), total * GIB, sum(taken)

        monkeypatch.setattr(torch, "empty", empty_on_meta)
        monkeypatch.setattr(memory_plan, "_gpu_memory", gpu_memory)
        options = NativeOptions(**{"kv_bytes": None, "slots": None, "max_rank": 64} | options)
        kernels = replace(REFERENCE, name="triton")
        memory = allocate(LLAMA_3_8B, options, kernels, torch.bfloat16, torch.device("cuda", 0))
        sizes = memory.kv_bytes, memory.blocks.nbytes, memory.lora_bytes
        return tuple(round(size / GIB, 1) for size in sizes)

    return divide


@pytest.mark.parametrize(
    ("total", "options", "sizes"),
    [
        (80, {}, (33.6, 56, 22.4)),
        (40, {}, (16, 20, 4)),
        (40, {"max_model_len": 8192}, (12, 20, 8)),
        (24, {}, (3.1, 5.6, 2.5)),
        (80, {"adapter_device_bytes": 30 * GIB}, (26, 56, 30)),
        (80, {"slots": 8}, (53.5, 53.5, 2.5)),
        (80, {"kv_bytes": 10 * GIB}, (10, 10, 2.5)),
    ],
    ids=[
        "a share",
        "what the longest sequence leaves",
        "a shorter sequence",
        "never less than eight of the highest rank",
        "a set budget",
        "fixed slots",
        "a set KV size takes no more of a shared GPU",
    ],
)
def test_the_adapters_budget_follows_from_the_gpu(divide, total, options, sizes):
    assert divide(total, **options) == sizes


def test_a_budget_that_leaves_no_kv_is_refused(divide):
    with pytest.raises(SetupError, match="deviceSize is 60 GiB, and the GPU has 56 GiB for both"):
        divide(80, adapter_device_bytes=60 * GIB)
