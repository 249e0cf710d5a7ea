"""Arithmetic for grids and tiles. Triton's own versions cost microseconds a call."""


def tiles_for(size: int, tile: int) -> int:
    return -(-size // tile)


def padded(size: int) -> int:
    """A tile's side is a power of two, and at least 16 in a matrix product."""
    return max(1 << (size - 1).bit_length(), 16)
