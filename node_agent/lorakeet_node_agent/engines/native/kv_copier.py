"""Copies KV blocks between the device and host memory, on any thread but the engine's."""

import threading
import weakref
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_node_agent.engines.native.device import wait_for_own_stream
from lorakeet_node_agent.engines.native.host_memory import HugePages, pin, unpin
from lorakeet_node_agent.engines.native.running_steps import RunningSteps
from lorakeet_node_agent.engines.threads import prepare_side_thread
from lorakeet_node_agent.kv.host_pool import HostBlock
from lorakeet_node_agent.kv.options import aligned


class HostSlab:
    """Host memory for a number of blocks, each aligned for direct I/O."""

    def __init__(self, blocks: int, block_bytes: int, *, pinned: bool) -> None:
        self._stride = aligned(block_bytes)
        self._block_bytes = block_bytes
        self._memory = HugePages(blocks * self._stride)
        self._rows: Sequence[Tensor] = ()
        self._pinned = pinned
        self._unpin: weakref.finalize[[Tensor], HostSlab] | None = None
        self._lock = threading.Lock()

    def view(self, index: int) -> memoryview:
        return self._memory.view[index * self._stride : (index + 1) * self._stride]

    def row(self, index: int) -> Tensor:
        # Pinning is slow, so it is left to the first worker that needs it.
        with self._lock:
            if not self._rows:
                padded = self._memory.bytes.view(-1, self._stride)
                self._rows = padded[:, : self._block_bytes].unbind()
                if self._pinned and pin(self._memory.bytes):
                    self._unpin = weakref.finalize(self, unpin, self._memory.bytes)
                    self._unpin.atexit = False
        return self._rows[index]

    def close(self) -> None:
        if self._unpin:
            self._unpin()
        self._memory.release()


class KvCopier:
    def __init__(self, blocks: Tensor, steps: RunningSteps) -> None:
        self._blocks = blocks.flatten(1).view(torch.uint8)
        self.block_bytes = self._blocks.shape[1]
        self.block_tokens = BLOCK_TOKENS
        self._steps = steps

    def prepare_thread(self) -> None:
        prepare_side_thread(self._blocks.device)

    def new_slab(self, blocks: int) -> HostSlab:
        return HostSlab(blocks, self.block_bytes, pinned=self._blocks.is_cuda)

    def copy_out(self, blocks: Sequence[int], hosts: Sequence[HostBlock]) -> None:
        self._copy(_rows(hosts), self._when_idle(blocks))

    def copy_in(self, hosts: Sequence[HostBlock], blocks: Sequence[int]) -> None:
        self._copy(self._when_idle(blocks), _rows(hosts))

    def copy_within(self, sources: Sequence[HostBlock], targets: Sequence[HostBlock]) -> None:
        self._copy(_rows(targets), _rows(sources))

    def _when_idle(self, blocks: Sequence[int]) -> list[Tensor]:
        """Return the blocks' memory, once no running step uses any of them."""
        self._steps.wait_for_blocks(blocks)
        return [self._blocks[block] for block in blocks]

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        if targets:
            # With a single call, the GIL changes hands once and not for every block.
            torch._foreach_copy_(targets, sources, non_blocking=True)
            wait_for_own_stream(self._blocks.device)


def _rows(hosts: Sequence[HostBlock]) -> list[Tensor]:
    return [cast(HostSlab, host.slab).row(host.index) for host in hosts]
