"""Lets one simulated token stand for several, so that a block is as large as a trace's.

A trace says nothing finer than its blocks, and the books of 16-token ones would take minutes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from lorakeet_core import block_keys
from lorakeet_node_agent.kv import history


@contextmanager
def coarsened(grain: int) -> Iterator[None]:
    """Within it, the constants that count blocks mean as many real tokens as they did."""
    spacing = max(block_keys.LANDMARK_SPACING // grain, 1)
    early = tuple(at for at in block_keys.EARLY_LANDMARKS if at + 1 < spacing)
    with (
        patch.multiple(block_keys, LANDMARK_SPACING=spacing, EARLY_LANDMARKS=early),
        patch.object(history, "LARGE_ADDITION_BLOCKS", history.LARGE_ADDITION_BLOCKS / grain),
    ):
        block_keys.landmarks.cache_clear()
        try:
            yield
        finally:
            block_keys.landmarks.cache_clear()
