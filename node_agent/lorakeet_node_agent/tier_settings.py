"""From a pool's settings to the tiers' options, which need no pydantic."""

import logging
from dataclasses import replace
from pathlib import Path

from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.settings import DiskTierSettings, PoolSettings
from lorakeet_node_agent.kv.options import DiskOptions, RamOptions, TierOptions

log = logging.getLogger(__name__)


def tier_options(settings: PoolSettings, own_folder: str) -> TierOptions:
    """Those to start with, until the agent knows its overrides."""
    options = live_tier_options(settings, own_folder)
    if options.disks and (own_folder in ("", "..") or Path(own_folder).name != own_folder):
        raise SetupError(f"{quoted(own_folder)} cannot name a folder: set --kv-folder")
    for name, disk in settings.kv.all_disks.items():
        if disk.enabled is None and disk.path is None and vars(disk) != vars(DiskTierSettings()):
            log.warning("kv.%s has settings but no path, so it is off", name)
    return replace(options, is_provisional=True)


def live_tier_options(settings: PoolSettings, own_folder: str) -> TierOptions:
    """A disk that is off is among them if it has a path, since it may be switched on."""
    kv, ram = settings.kv, settings.kv.ram
    return TierOptions(
        RamOptions(ram.size if ram.enabled else 0, ram.min_tokens, ram.slots),
        tuple(
            DiskOptions(
                name,
                Path(disk.path).expanduser().absolute() / own_folder / name,
                disk.size if name in kv.disks else 0,
                disk.min_tokens,
                disk.daily_write_budget,
                disk.ttl,
            )
            for name, disk in kv.all_disks.items()
            if disk.path
        ),
        device_size=kv.device.size,
        free_floor=ram.free_floor,
        idle_after=settings.idle_after,
        always_restore=kv.restore == "always",
    )
