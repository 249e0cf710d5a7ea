"""Adapters are copied from pinned memory, and no thread spins while it waits for the GPU."""

import time
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch

from integration.gpu.rigs import DEVICE, HALF, HAS_GPU, LLAMA_3_8B_LAYERS, needs_gpu, spoiled_slots
from lorakeet_node_agent.engines.native import host_memory
from lorakeet_node_agent.engines.native.device import DeviceEvent
from lorakeet_node_agent.engines.native.host_memory import contiguous_zeros
from lorakeet_node_agent.engines.native.lora import LoraWeights

MODULE = "mlp.up_proj"


def large_adapter():
    shrink, expand = contiguous_zeros([(2, 64, 4096), (2, 64, 14_336)], HALF)
    return LoraWeights({MODULE: shrink.normal_()}, {MODULE: expand.normal_()}, None, 200, None)


@pytest.mark.skipif(HAS_GPU, reason="the next test asks the real driver")
def test_an_allocation_is_pinned_once_and_for_as_long_as_its_adapter_lives(monkeypatch):
    pinned = []
    unpinned = SimpleQueue()
    driver = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: pinned.append((address, size)) or 0,
        cudaHostUnregister=unpinned.put,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda own: own.data_ptr() in dict(pinned))
    adapter = large_adapter()
    address = adapter.shrink[MODULE].data_ptr()
    for _ in range(2):
        host_memory.pin_while_alive(adapter, [*adapter.tensors(), torch.ones(9)])
    assert pinned == [(address, adapter.nbytes)] and unpinned.empty()
    del adapter
    assert unpinned.get(timeout=60) == address


@needs_gpu
def test_a_load_is_only_queued_and_arrives_whole():
    slots = spoiled_slots(LLAMA_3_8B_LAYERS, 2, 128, HALF)
    adapter = large_adapter()
    slots.load(0, adapter)
    torch.cuda.synchronize()
    assert all(tensor.is_pinned() for tensor in adapter.tensors())
    torch.cuda._sleep(2 * 10**9)  # Clock cycles: about a second.
    awake = torch.cuda.current_stream().record_event()
    slots.load(1, adapter)
    assert not awake.query(), "the load waited for the device"
    assert torch.equal(slots.matrices(1, MODULE, 1)[1].cpu(), adapter.expand[MODULE][1])


@needs_gpu
def test_memory_that_cannot_be_pinned_fails_no_later_kernel():
    (memory,) = contiguous_zeros([(2**22,)], torch.uint8)
    assert host_memory.pin(memory) and not host_memory.pin(memory)
    assert torch.ones(3, device=DEVICE).sum() == 3
    host_memory.unpin(memory)


@needs_gpu
def test_waiting_for_a_step_takes_no_cpu():
    torch.cuda._sleep(2 * 10**9)
    cpu_before = time.thread_time()
    started = time.monotonic()
    DeviceEvent(DEVICE).wait()
    assert time.thread_time() - cpu_before < (time.monotonic() - started) / 2
