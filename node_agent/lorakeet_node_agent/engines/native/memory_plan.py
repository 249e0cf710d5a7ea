"""Divides the memory that the weights leave between the KV cache and adapters, and allocates it.

By default the two share one allocation: an adapter's pages are blocks that the KV cache lends it.
A fixed `slots` or `kv.device.size` gives each its own. The C++ kernels need no pages.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from lorakeet_core.errors import SetupError
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.quantities import format_size
from lorakeet_node_agent.admission.adapter_memory import (
    MAX_SLOTS,
    MIN_AUTO_SLOTS,
    AdapterMemory,
    shared_lora_bytes,
)
from lorakeet_node_agent.engines.native.kernels.base import REFERENCE, Kernels
from lorakeet_node_agent.engines.native.kv_cache import allocate_blocks, block_bytes, block_shape
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.engines.native.scheduler import blocks_for
from lorakeet_node_agent.engines.native.slots import PagedSlots, PageLayout, Slots, with_own_pages
from lorakeet_node_agent.kv.options import DEFAULT_DEVICE_BYTES
from lorakeet_node_agent.model.config import ModelConfig

# Each block has metadata in host memory, and a tiny model would get millions.
_MAX_BLOCKS = 2**19
# This much of a GPU is kept for activations, logits, CUDA graphs and adapters' extras.
_RESERVE_SHARE = 0.1
_MIN_RESERVE_BYTES = 2 * 1024**3
# This fits DoRA and biases in many slots, even if no memory is left for caching adapters.
_MIN_EXTRAS_BYTES = 64 * 1024**2


@dataclass(frozen=True)
class DeviceMemory:
    blocks: Tensor
    slots: Slots
    lora_bytes: int
    largest_bytes: int
    is_shared: bool = False

    @property
    def kv_bytes(self) -> int:
        """The memory that KV has, however many adapters are loaded."""
        return self.blocks.nbytes - (self.lora_bytes if self.is_shared else 0)

    @contextmanager
    def pages_on_loan(self) -> Iterator[None]:
        """Give the slots all their pages, for use before there is a KV cache to ask."""
        assert isinstance(self.slots, PagedSlots)
        if self.is_shared:
            self.slots.free += range(self.kv_bytes // self.slots.page_bytes, len(self.blocks))
        yield
        if self.is_shared:
            self.slots.take_free()

    def for_adapters(self, options: NativeOptions) -> AdapterMemory:
        """Describe the adapters' part. Call it last: on a GPU, extras get what is then left."""
        extras = extras_bytes(options, self.blocks.device)
        size = options.adapter_device_bytes or self.lora_bytes + extras
        room = Footprint(size, self.lora_bytes, min(extras, size), options.slots or MAX_SLOTS)
        token_bytes = self.blocks[0].nbytes // BLOCK_TOKENS if self.is_shared else 0
        if self.blocks.is_cuda or self.is_shared:
            return AdapterMemory(room, self.largest_bytes, token_bytes)
        is_automatic = not (options.slots or options.adapter_device_bytes)
        return AdapterMemory(
            room,
            self.largest_bytes,
            is_host_ram=True,
            idle_bytes=options.adapter_ram_bytes if is_automatic else math.inf,
        )


def allocate(
    config: ModelConfig,
    options: NativeOptions,
    kernels: Kernels,
    dtype: torch.dtype,
    device: torch.device,
) -> DeviceMemory:
    """Allocate the KV blocks and the slots. Call it once the weights are loaded."""
    bytes_per_block = block_bytes(config, dtype)
    layout = PageLayout.around(config, math.prod(block_shape(config)))
    page_bytes = layout.page_size * dtype.itemsize
    if kernels.host_slots:
        widths = sum(map(sum, config.projection_shapes.values()))
        largest = config.layers * options.max_rank * widths * dtype.itemsize
    else:
        largest = layout.most_pages(options.max_rank) * page_bytes
    lora_bytes = options.adapter_device_bytes or (options.slots or MIN_AUTO_SLOTS) * largest
    if device.type == "cpu" and not (options.adapter_device_bytes or options.slots):
        lora_bytes = max(lora_bytes, options.adapter_ram_bytes)
    count = options.slots or MAX_SLOTS

    def kv_bytes() -> int:
        return free_kv_bytes(options, device, bytes_per_block, is_reference=kernels is REFERENCE)

    if kernels.host_slots:
        blocks = allocate_blocks(config, kv_bytes() // bytes_per_block, dtype, device)
        return DeviceMemory(blocks, kernels.host_slots(config), lora_bytes, largest)
    if options.slots or options.kv_bytes is not None or page_bytes != bytes_per_block:
        pages = lora_bytes // page_bytes
        slots = with_own_pages(layout, count, options.max_rank, pages, dtype, device)
        blocks = allocate_blocks(config, kv_bytes() // bytes_per_block, dtype, device)
        return DeviceMemory(blocks, slots, pages * page_bytes, largest)
    size = kv_bytes()
    if device.type == "cpu" or kernels is REFERENCE:
        size += lora_bytes
    elif options.adapter_device_bytes is None:
        context_blocks = blocks_for(options.max_model_len or config.max_positions)
        lora_bytes = shared_lora_bytes(size, largest, context_blocks * bytes_per_block)
    elif lora_bytes >= size:
        raise SetupError(
            f"adapters.deviceSize is {format_size(lora_bytes)}, and the GPU has "
            f"{format_size(size)} for both adapters and KV"
        )
    blocks = allocate_blocks(config, size // bytes_per_block, dtype, device)
    slots = PagedSlots(layout, count, options.max_rank, blocks.flatten(1))
    return DeviceMemory(
        blocks, slots, lora_bytes - lora_bytes % page_bytes, largest, is_shared=True
    )


def free_kv_bytes(
    options: NativeOptions, device: torch.device, block_bytes: int, *, is_reference: bool
) -> int:
    """Return the KV cache's size, given what has been allocated so far."""
    if options.kv_bytes is not None:
        return options.kv_bytes
    # The reference attention takes gigabytes over a long prompt, so it needs the memory.
    if device.type != "cuda" or is_reference:
        return DEFAULT_DEVICE_BYTES
    return min(spare_bytes(*_gpu_memory(options, device)), _MAX_BLOCKS * block_bytes)


def extras_bytes(options: NativeOptions, device: torch.device) -> int:
    """Return the memory for extras. On a GPU they share the reserve with steps."""
    if device.type != "cuda":
        return max(options.adapter_device_bytes or options.adapter_ram_bytes, _MIN_EXTRAS_BYTES)
    free, share, taken = _gpu_memory(options, device)
    return max(min(free, share - taken) - _reserve_bytes(share) // 2, _MIN_EXTRAS_BYTES)


def spare_bytes(free: int, share: int, taken: int) -> int:
    """Return what the KV cache may take. Agents start at once, so free memory may be another's."""
    spare = min(free, share - taken) - _reserve_bytes(share)
    return max(spare, min(DEFAULT_DEVICE_BYTES, free // 2))


def _gpu_memory(options: NativeOptions, device: torch.device) -> tuple[int, int, int]:
    """Return the GPU's free bytes, this agent's share of the total, and what it has taken."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    sharers = len(range(device.index, options.agents, torch.cuda.device_count()))
    return free, total // max(sharers, 1), torch.cuda.memory_reserved(device)


def _reserve_bytes(share: int) -> int:
    return max(int(share * _RESERVE_SHARE), _MIN_RESERVE_BYTES)
