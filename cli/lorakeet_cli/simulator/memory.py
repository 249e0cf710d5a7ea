"""Divides a simulated device between KV and adapters, by the rules of the built-in engine."""

from dataclasses import dataclass

from lorakeet_cli.simulator.profile import Profile
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import SetupError
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.quantities import format_size
from lorakeet_node_agent.admission.adapter_memory import (
    MAX_SLOTS,
    MIN_AUTO_SLOTS,
    AdapterMemory,
    shared_lora_bytes,
)


@dataclass(frozen=True)
class DeviceMemory:
    cache_bytes: int
    """The size of the KV cache while it has lent nothing."""
    adapters: AdapterMemory

    @property
    def is_shared(self) -> bool:
        return bool(self.adapters.kv_token_bytes)

    @property
    def kv_bytes(self) -> int:
        """The memory that KV has, however many adapters are loaded."""
        return self.cache_bytes - (self.adapters.room.bytes if self.is_shared else 0)


def plan_memory(pool: PoolSettings, profile: Profile, grain: int) -> DeviceMemory:
    """Divide the memory. A simulated token stands for `grain` real ones."""
    total = profile.total_bytes
    largest = profile.bytes_at(pool.max_rank)
    fixed = pool.adapters.device_size or (pool.fixed_slots or 0) * largest
    own_kv = pool.kv.device.size or (profile.device_bytes if profile.adapter_room else None)
    is_shared = not (own_kv or pool.fixed_slots)
    if is_shared:
        context = (pool.max_model_len or 0) * profile.kv_token_bytes
        size = fixed or shared_lora_bytes(total, largest, context)
    else:
        size = fixed or profile.adapter_room or MIN_AUTO_SLOTS * largest
    if size >= total and not own_kv:
        remedy = "adapters.deviceSize" if pool.adapters.device_size else "slots or maxRank"
        raise SetupError(
            f"adapters would take {format_size(size)}, and the profile's device has "
            f"{format_size(total)} for both them and KV: lower {remedy}"
        )
    room = Footprint(size, size, 0, pool.fixed_slots or MAX_SLOTS)
    if is_shared:
        return DeviceMemory(total, AdapterMemory(room, largest, profile.kv_token_bytes * grain))
    return DeviceMemory(own_kv or total - size, AdapterMemory(room, largest))
