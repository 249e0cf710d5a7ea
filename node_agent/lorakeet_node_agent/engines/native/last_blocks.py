"""Keeps the last KV block of recent prompts, so that a repeated prompt runs only its last token.

The prefix cache has only full blocks, and never gives a prompt the one with its last token. Running
that block's tokens again takes a CPU up to three times as long as running one.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from torch import Tensor

_MAX_BLOCKS = 64
_MAX_BYTES = 32 * 1024**2


class LastBlocks:
    """Copies blocks out of the KV cache and back in. Call it only between steps."""

    def __init__(self, blocks: Tensor, before_writing: Callable[[list[int]], None]) -> None:
        self._blocks = blocks
        self._before_writing = before_writing
        self._capacity = min(_MAX_BLOCKS, _MAX_BYTES // blocks[0].nbytes)
        self._copies: OrderedDict[Hashable, Tensor] = OrderedDict()

    def save(self, key: Hashable, block: int) -> None:
        if key not in self._copies:
            self._copies[key] = self._blocks[block].clone()
        self._copies.move_to_end(key)
        if len(self._copies) > self._capacity:
            self._copies.popitem(last=False)

    def clear(self) -> None:
        self._copies.clear()

    def restore(self, key: Hashable, block: int) -> bool:
        if (copy := self._copies.get(key)) is None:
            return False
        self._before_writing([block])
        self._blocks[block] = copy
        return True
