"""The cluster that is to be simulated, and how long work takes on one of its agents."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any
from unittest.mock import patch

from pydantic import Field, ValidationError

from lorakeet_core.config.settings import GIB, PoolSettings, Settings, Size
from lorakeet_core.config.user_files import read_json_object
from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.names import DEFAULT_POOL
from lorakeet_core.protocol import block_keys
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_core.quantities import format_size
from lorakeet_core.validation import Schema, explain
from lorakeet_node_agent.kv import eviction
from lorakeet_node_agent.kv.options import DiskOptions, TierOptions
from lorakeet_node_agent.reconcile.kv_settings import live_tier_options

Seconds = Annotated[float, Field(ge=0, le=3600)]
Bytes = Annotated[Size, Field(ge=1)]
_ADAPTER_RATES = {"adapterFetch": "fetch", "adapterRead": "read", "adapterCopy": "copy"}

# These sizes are a GPU server's. The settings' own defaults are for a small machine.
RAM_BYTES = 256 * GIB
ADAPTER_RAM_BYTES = 16 * GIB
ADAPTER_DISK_BYTES = 1024 * GIB
MAX_BLOCKS = 2**22
_MIN_TRANSFER_BLOCKS = 16


class Profile(Schema):
    """The defaults estimate Llama-3-8B on an H100. docs/guides/sizing.md derives them."""

    step: Annotated[Seconds, Field(gt=0)] = 7e-3
    decode_token: Seconds = 70e-6
    context_token: Seconds = 52e-9
    prefill_token: Annotated[Seconds, Field(gt=0)] = 32e-6
    prefill_pair: Seconds = 1.3e-9
    overhead: Seconds = 5e-3
    step_tokens: int = Field(default=4096, ge=BLOCK_TOKENS, le=2**20)
    kv_token_bytes: Annotated[Bytes, Field(ge=256, le=GIB)] = 128 * 1024
    device_bytes: Bytes = 50 * GIB
    ram_bandwidth: Bytes = 25 * 10**9
    fast_bandwidth: Bytes = 6 * 10**9
    cold_bandwidth: Bytes = 10**9
    adapter_bytes: Bytes = 80 * 1024**2
    adapter_fetch: Seconds = 0.5
    adapter_read: Seconds = 0.2
    adapter_copy: Seconds = 0.01

    def step_seconds(self, prefill: int, pairs: float, decoding: int, context: int) -> float:
        """Time a step. Reading the weights hides behind the arithmetic, if there is enough."""
        weights = self.step - self.decode_token if decoding else self.step
        products = max(weights, prefill * self.prefill_token)
        attention = pairs * self.prefill_pair + context * self.context_token
        return products + decoding * self.decode_token + attention


def read_profile(path: Path) -> Profile:
    """Read a profile's own keys, or the output of `lorakeet status --json`."""
    try:
        content = read_json_object(path)
        return Profile.model_validate(_measured(content) if "agents" in content else content)
    except ValidationError as error:
        cause = explain(error)
    except ValueError as error:
        cause = str(error)
    except (LookupError, TypeError):
        cause = "it is not the state of this release of Lorakeet"
    raise SetupError(f"the profile {quoted(str(path))} cannot be used: {cause}")


def _measured(state: dict[str, Any]) -> dict[str, Any]:
    """Make a profile from agents' rates, which already include attention at their usual lengths."""
    if not (agents := [agent for agent in state["agents"] if agent["ready"]]):
        raise ValueError("it has no agent that is up")
    if len({agent["pool"] for agent in agents}) > 1:
        raise ValueError("it has several pools: keep the agents of one")

    def mean(values: list[float | None]) -> float | None:
        return fmean(known) if (known := [value for value in values if value]) else None

    def rate(name: str) -> float | None:
        return mean([agent["rates"][name] for agent in agents])

    tiers = agents[0]["tiers"]
    if not (token_bytes := tiers["ram"]["blockBytes"] // BLOCK_TOKENS):
        raise ValueError("its engine is not the built-in one, which alone is simulated")
    profile = {name: rate(name) for name in ("step", "decodeToken", "prefillToken")}
    # What has not been measured yet is None, and keeps the estimate.
    profile |= {key: rate(name) for key, name in _ADAPTER_RATES.items()}
    for tier in ("ram", "fast", "cold"):
        seconds = mean([agent["tiers"][tier]["restoreToken"] for agent in agents])
        profile[f"{tier}Bandwidth"] = seconds and round(token_bytes / seconds)
    sizes = {"kvTokenBytes": token_bytes, "deviceBytes": tiers["device"]["size"]}
    steps = {"contextToken": 0, "prefillPair": 0, "stepTokens": agents[0]["stepTokens"]}
    return profile | sizes | steps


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
        if not 1 < self.device_blocks <= MAX_BLOCKS:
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

    @property
    def device_blocks(self) -> int:
        return (self.pool.kv.device.size or self.profile.device_bytes) // self.block_bytes

    @property
    def longest_request(self) -> int:
        # One block is left out, since both prompt and reply are rounded up to the grain.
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
    """Scale the constants that count blocks, so that they mean as many real tokens as before."""
    spacing = max(block_keys.LANDMARK_SPACING // grain, 1)
    early = tuple(at for at in block_keys.EARLY_LANDMARKS if at + 1 < spacing)
    with (
        patch.multiple(block_keys, LANDMARK_SPACING=spacing, EARLY_LANDMARKS=early),
        patch.object(eviction, "LARGE_ADDITION_BLOCKS", eviction.LARGE_ADDITION_BLOCKS / grain),
    ):
        block_keys.landmarks.cache_clear()
        try:
            yield
        finally:
            block_keys.landmarks.cache_clear()
