"""From a pool's settings to the tiers' options, which need no pydantic."""

import logging
from pathlib import Path

from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.settings import DiskTierSettings, PoolSettings
from lorakeet_node_agent.kv.options import DiskOptions, RamOptions, TierOptions

log = logging.getLogger(__name__)


def tier_options(settings: PoolSettings, own_folder: str) -> TierOptions:
    kv, ram = settings.kv, settings.kv.ram
    if kv.disks and (own_folder in ("", "..") or Path(own_folder).name != own_folder):
        raise SetupError(f"{quoted(own_folder)} cannot name a folder: set --kv-folder")
    for name, disk in (("fast", kv.fast), ("cold", kv.cold)):
        if disk.enabled is None and disk.path is None and vars(disk) != vars(DiskTierSettings()):
            log.warning("kv.%s has settings but no path, so it is off", name)
    return TierOptions(
        RamOptions(ram.size, ram.min_tokens, ram.slots) if ram.enabled and ram.size else None,
        tuple(
            DiskOptions(
                name,
                Path(disk.path or "").expanduser().absolute() / own_folder / name,
                disk.size,
                disk.min_tokens,
                disk.daily_write_budget,
                disk.ttl,
            )
            for name, disk in kv.disks.items()
        ),
        free_floor=ram.free_floor,
        idle_after=settings.idle_after,
        always_restore=kv.restore == "always",
    )
