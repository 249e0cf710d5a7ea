"""The cluster that is to be simulated."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

from lorakeet_cli.simulator.memory import DeviceMemory, plan_memory
from lorakeet_cli.simulator.profile import Profile
from lorakeet_core.config.settings import GIB, PoolSettings, Settings
from lorakeet_core.errors import SetupError
from lorakeet_core.names import DEFAULT_POOL
from lorakeet_core.protocol import block_keys
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_core.quantities import format_size
from lorakeet_core.validation import Schema
from lorakeet_node_agent.admission import batch, ticket
from lorakeet_node_agent.kv import eviction
from lorakeet_node_agent.kv.options import DiskOptions, TierOptions
from lorakeet_node_agent.reconcile.kv_settings import live_tier_options

# These sizes are a GPU server's. The settings' own defaults are for a small machine.
RAM_BYTES = 256 * GIB
ADAPTER_RAM_BYTES = 16 * GIB
ADAPTER_DISK_BYTES = 1024 * GIB
MAX_BLOCKS = 2**22
_MIN_TRANSFER_BLOCKS = 16


@dataclass(frozen=True)
class Scenario:
    settings: Settings
    profile: Profile
    agents: int
    block_tokens: int = BLOCK_TOKENS
    """One simulated block stands for this many real tokens."""
    state_delay: float = 0.02
    pinned: tuple[str, ...] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        if self.settings.pools.keys() != {DEFAULT_POOL}:
            raise SetupError(f"one pool is simulated, so have only the one named {DEFAULT_POOL}")
        if self.pool.engine != "torch":
            raise SetupError("only the built-in engine is simulated: drop engine=vllm")
        if self.kept_blocks < 2 or self.device_blocks > MAX_BLOCKS:
            raise SetupError(
                f"kv.device.size must hold from 2 to {MAX_BLOCKS:,} blocks, "
                f"and one is {format_size(self.block_bytes)}"
            )

    @cached_property
    def pool(self) -> PoolSettings:
        return self.settings.pools[DEFAULT_POOL]

    @property
    def grain(self) -> int:
        """Count the real tokens in one simulated token, which makes a block as large as a trace's.

        A trace says nothing finer than its blocks, and tracking 16-token ones would take minutes.
        """
        return self.block_tokens // BLOCK_TOKENS

    @property
    def block_bytes(self) -> int:
        return self.block_tokens * self.profile.kv_token_bytes

    @cached_property
    def memory(self) -> DeviceMemory:
        return plan_memory(self.pool, self.profile, self.grain)

    @property
    def max_seqs(self) -> int:
        return self.pool.fixed_max_seqs or self.profile.max_seqs

    @property
    def device_blocks(self) -> int:
        return self.memory.cache_bytes // self.block_bytes

    @property
    def kept_blocks(self) -> int:
        """Count the blocks that are left for KV when adapters have taken all that they may."""
        lent = self.memory.cache_bytes - self.memory.kv_bytes
        return self.device_blocks - math.ceil(lent / self.block_bytes)

    @property
    def longest_request(self) -> int:
        # One block is left out, since both prompt and reply are rounded up to the grain.
        fitting = (self.kept_blocks - 1) * self.block_tokens
        return min(fitting, self.pool.max_model_len or fitting)

    @property
    def adapter_ram_bytes(self) -> int:
        return _size(self.pool.adapters, "ram_size", ADAPTER_RAM_BYTES)

    @property
    def adapter_disk_bytes(self) -> int:
        return _size(self.pool.adapters, "disk_size", ADAPTER_DISK_BYTES)

    @cached_property
    def tiers(self) -> TierOptions:
        """Return the tiers' options. A disk needs no path here: a size is enough."""
        kv = self.pool.kv
        real = live_tier_options(self.pool, "")
        ram_bytes = _size(kv.ram, "size", RAM_BYTES) if kv.ram.enabled else 0
        disks = tuple(
            DiskOptions(
                name, Path(), d.size, d.min_tokens // self.grain, d.daily_write_budget, d.ttl
            )
            for name, d in kv.all_disks.items()
            if d.enabled is not False and (d.path or d.model_fields_set)
        )
        transfer = _MIN_TRANSFER_BLOCKS * self.block_bytes
        return replace(
            real,
            ram=replace(real.ram, size=ram_bytes, min_tokens=kv.ram.min_tokens // self.grain),
            disks=disks,
            run_bytes=max(real.run_bytes, transfer),
            read_bytes=max(real.read_bytes, transfer),
            slab_bytes=max(real.slab_bytes, transfer),
        )


def _size(settings: Schema, key: str, unless_set: int) -> int:
    return getattr(settings, key) if key in settings.model_fields_set else unless_set


@contextmanager
def coarsened(grain: int) -> Iterator[None]:
    """Scale the constants that count blocks or tokens, so that they mean what they did."""
    spacing = max(block_keys.LANDMARK_SPACING // grain, 1)
    early = tuple(at for at in block_keys.EARLY_LANDMARKS if at + 1 < spacing)
    blocks = max(ticket.PREFIX_CHUNK_TOKENS // block_keys.BLOCK_TOKENS // grain, 1)
    chunk = blocks * block_keys.BLOCK_TOKENS
    with (
        patch.multiple(block_keys, LANDMARK_SPACING=spacing, EARLY_LANDMARKS=early),
        patch.object(eviction, "LARGE_ADDITION_BLOCKS", eviction.LARGE_ADDITION_BLOCKS / grain),
        patch.object(ticket, "PREFIX_CHUNK_TOKENS", chunk),
        patch.object(batch, "PREFIX_CHUNK_TOKENS", chunk),
    ):
        block_keys.landmarks.cache_clear()
        try:
            yield
        finally:
            block_keys.landmarks.cache_clear()
