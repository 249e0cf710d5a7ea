"""The tiers' settings, as plain data. Sizes are in bytes, and a tier of size 0 is off."""

import math
from dataclasses import dataclass
from pathlib import Path

MIB = 1024**2
# This is the default for an engine that does not size its KV cache from a GPU's free memory.
DEFAULT_DEVICE_BYTES = 2048 * MIB
# O_DIRECT wants offsets, lengths and addresses in multiples of this.
ALIGNMENT = 4096


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class RamOptions:
    size: int = 0
    min_tokens: int = 0
    slots: float = math.inf


@dataclass(frozen=True)
class DiskOptions:
    name: str
    folder: Path
    """The folder that belongs to this agent alone."""
    size: int
    min_tokens: int = 0
    daily_write_budget: int | None = None
    ttl: float = math.inf


@dataclass(frozen=True)
class TierOptions:
    ram: RamOptions = RamOptions()
    disks: tuple[DiskOptions, ...] = ()
    """The disks, fastest first. Their names and folders never change after the start."""
    free_floor: int = 0
    idle_after: float = 300.0
    always_restore: bool = False
    device_size: int | None = None
    """The most that stays cached on the device, if that is less than the device has."""
    max_model_len: float = math.inf
    """The tokens of the longest conversation, once the engine has said."""
    is_provisional: bool = False
    """Whether an override may yet raise a size or a ttl. If so, disks keep the files they find."""
    queue_bytes: int = 1024 * MIB
    """The host memory that each disk may take for blocks that wait to be written."""
    run_bytes: int = 64 * MIB
    """The most data in one file."""
    read_bytes: int = 3 * MIB
    """The most data in one read."""
    slab_bytes: int = 32 * MIB
    """Host memory is taken, pinned and given back in pieces of this size."""
