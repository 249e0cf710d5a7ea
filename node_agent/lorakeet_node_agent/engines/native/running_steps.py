"""What the steps that are still on a GPU use, so that other threads wait only when they must."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from lorakeet_node_agent.engines.native.device import DeviceEvent
from lorakeet_node_agent.engines.native.model_runner import Step


class _Use(NamedTuple):
    end: DeviceEvent
    blocks: NDArray[numpy.int32]
    slots: set[int | None]


class RunningSteps:
    """With overlap, a step may go on using a block or a slot after its request has left."""

    def __init__(self, block_count: int) -> None:
        self._block_count = block_count
        self._uses: tuple[_Use, ...] = ()

    def note(self, step: Step) -> None:
        """Remember a launched step. Call it before any of its blocks or slots is given up."""
        block_tables = b"".join([chunk.sequence.blocks for chunk in step.chunks])
        slots = {chunk.slot for chunk in step.chunks}
        use = _Use(step.end, numpy.frombuffer(block_tables, numpy.int32), slots)
        # At most two steps are running at once.
        self._uses = (*self._uses[-1:], use)

    def wait_for_blocks(self, blocks: Sequence[int]) -> None:
        is_wanted = numpy.zeros(self._block_count, bool)
        is_wanted[list(blocks)] = True
        for use in self._uses:
            if is_wanted[use.blocks].any():
                use.end.wait()

    def wait_for_slot(self, slot: int) -> None:
        for use in self._uses:
            if slot in use.slots:
                use.end.wait()
