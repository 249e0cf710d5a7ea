"""The cluster that is to be simulated."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from lorakeet_cli.simulator.profile import Profile
from lorakeet_core.block_keys import BLOCK_TOKENS
from lorakeet_core.errors import SetupError
from lorakeet_core.names import DEFAULT_POOL
from lorakeet_core.quantities import format_size
from lorakeet_core.schema import Schema
from lorakeet_core.settings import GIB, PoolSettings, Settings
from lorakeet_node_agent.kv.options import DiskOptions, TierOptions
from lorakeet_node_agent.tier_settings import live_tier_options

# Those of a GPU server. The settings' own defaults are for a small machine.
RAM_BYTES, ADAPTER_RAM_BYTES, ADAPTER_DISK_BYTES = 256 * GIB, 16 * GIB, 1024 * GIB
MOST_BLOCKS = 2**22
_LEAST_PIECE_BLOCKS = 16


@dataclass(frozen=True)
class Scenario:
    settings: Settings
    profile: Profile
    agents: int
    block_tokens: int = BLOCK_TOKENS
    """The real tokens that one simulated block stands for."""
    state_delay: float = 0.02
    pinned: tuple[str, ...] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        if self.settings.pools.keys() != {DEFAULT_POOL}:
            raise SetupError(f"one pool is simulated, so have only the one named {DEFAULT_POOL}")
        if self.pool.engine != "torch":
            raise SetupError("only the built-in engine is simulated: drop engine=vllm")
        if not 1 < self.device_blocks <= MOST_BLOCKS:
            raise SetupError(
                f"kv.device.size must hold from 2 to {MOST_BLOCKS:,} blocks, "
                f"and one is {format_size(self.block_bytes)}"
            )

    @cached_property
    def pool(self) -> PoolSettings:
        return self.settings.pools[DEFAULT_POOL]

    @property
    def grain(self) -> int:
        return self.block_tokens // BLOCK_TOKENS

    @property
    def block_bytes(self) -> int:
        return self.block_tokens * self.profile.kv_token_bytes

    @property
    def device_blocks(self) -> int:
        return (self.pool.kv.device.size or self.profile.device_bytes) // self.block_bytes

    @property
    def longest_request(self) -> int:
        # A block less, since both prompt and reply are rounded up to the grain.
        fitting = (self.device_blocks - 1) * self.block_tokens
        return min(fitting, self.pool.max_model_len or fitting)

    @property
    def adapter_ram_bytes(self) -> int:
        return _size(self.pool.adapters, "ram_size", ADAPTER_RAM_BYTES)

    @property
    def adapter_disk_bytes(self) -> int:
        return _size(self.pool.adapters, "disk_size", ADAPTER_DISK_BYTES)

    @cached_property
    def tiers(self) -> TierOptions:
        """A disk needs no path here: a size is enough."""
        kv, real = self.pool.kv, live_tier_options(self.pool, "")
        ram_bytes = kv.ram.enabled * _size(kv.ram, "size", RAM_BYTES)
        disks = tuple(
            DiskOptions(
                name, Path(), d.size, d.min_tokens // self.grain, d.daily_write_budget, d.ttl
            )
            for name, d in kv.all_disks.items()
            if d.enabled is not False and (d.path or d.model_fields_set)
        )
        piece = _LEAST_PIECE_BLOCKS * self.block_bytes
        return replace(
            real,
            ram=replace(real.ram, size=ram_bytes, min_tokens=kv.ram.min_tokens // self.grain),
            disks=disks,
            run_bytes=max(real.run_bytes, piece),
            read_bytes=max(real.read_bytes, piece),
            slab_bytes=max(real.slab_bytes, piece),
        )


def _size(settings: Schema, key: str, unless_set: int) -> int:
    return getattr(settings, key) if key in settings.model_fields_set else unless_set
