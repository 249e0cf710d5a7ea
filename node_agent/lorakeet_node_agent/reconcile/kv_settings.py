"""Passes the pool's KV settings, their live overrides and the cache policy on to the engine."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from lorakeet_core.config.overrides import DEVICE_SIZE, configured, overridden, validate_overrides
from lorakeet_core.config.settings import DiskTierSettings, PoolSettings
from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.common import Overrides
from lorakeet_core.protocol.desired_state import DesiredState
from lorakeet_core.protocol.state_stream import OverrideStatus
from lorakeet_core.quantities import parse_size, size_text
from lorakeet_node_agent.adapters.pool import AdapterPool
from lorakeet_node_agent.engines.base import CachePolicy, Engine
from lorakeet_node_agent.kv.options import DiskOptions, RamOptions, TierOptions
from lorakeet_node_agent.reconcile.reconciler import Reconciler

log = logging.getLogger(__name__)

# Adding this to a pin's priority puts it above every unpinned revision.
PIN_RANK = 10_000
# An operator that has just started may still be reading sources, and list too few revisions.
SETTLING_SECONDS = 60.0
UPDATE_SECONDS = 1.0


def tier_options(settings: PoolSettings, own_folder: str) -> TierOptions:
    """Return the options that the tiers start with, until the agent knows its overrides."""
    options = live_tier_options(settings, own_folder)
    if options.disks and (own_folder in ("", "..") or Path(own_folder).name != own_folder):
        raise SetupError(f"{quoted(own_folder)} cannot name a folder: set --kv-folder")
    for name, disk in settings.kv.all_disks.items():
        if disk.enabled is None and disk.path is None and vars(disk) != vars(DiskTierSettings()):
            log.warning("kv.%s has settings but no path, so it is off", name)
    return replace(options, is_provisional=True)


def live_tier_options(settings: PoolSettings, own_folder: str) -> TierOptions:
    """Convert the settings. A disk with a path is listed even if off, as it may be switched on."""
    kv = settings.kv
    ram = kv.ram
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


@dataclass(eq=False)
class OverrideApplier:
    """Puts the overrides of the tier settings in force, and reports what became of each."""

    engine: Engine
    settings: PoolSettings
    kv_folder: str
    on_change: Callable[[OverrideStatus], None]

    def __post_init__(self) -> None:
        self._status = OverrideStatus()
        self._configured = configured(self.settings)
        self._wanted: Overrides | None = None
        self._is_due = asyncio.Event()

    def follow(self, overrides: Overrides | None) -> None:
        """Set the overrides. While they are unknown (None), the engine keeps all KV on disk."""
        if overrides != self._wanted:
            self._wanted = overrides
            self._is_due.set()

    async def run(self) -> None:
        while await self._is_due.wait():
            self._is_due.clear()
            status = self._check(self._wanted or {})
            settings = overridden(self.settings, status.applied)
            options = live_tier_options(settings, self.kv_folder)
            max_model_len = self.engine.info.max_model_len
            await self.engine.set_tiers(replace(options, max_model_len=max_model_len))
            self._log(status)
            self._status = status
            self.on_change(status)

    def _check(self, overrides: Overrides) -> OverrideStatus:
        usable, refusals = validate_overrides(self.settings, overrides)
        if cause := self.engine.info.no_tiers_because:
            refusals |= dict.fromkeys(usable, f"this agent has no lower tiers, since {cause}")
            usable = {}
        size = usable.get(DEVICE_SIZE, "auto")
        allocated = self.engine.info.device_bytes
        if size != "auto" and parse_size(size) > allocated:
            del usable[DEVICE_SIZE]
            refusals[DEVICE_SIZE] = (
                f"this agent allocated {size_text(allocated)} at its start: "
                f"for more, configure {DEVICE_SIZE} and restart"
            )
        needless = tuple(key for key, value in usable.items() if value == self._configured[key])
        return OverrideStatus(usable, needless, refusals)

    def _log(self, status: OverrideStatus) -> None:
        before = self._configured | self._status.applied
        for key, value in (self._configured | status.applied).items():
            if value != before[key]:
                why = "overridden" if key in status.applied else "as configured"
                log.info("%s goes from %s to %s, %s", key, before[key], value, why)
        for key, cause in status.refusals.items() - self._status.refusals.items():
            log.warning("the override of %r is refused: %s", key, cause)


def ranks_of(desired: DesiredState) -> dict[RevisionId, int]:
    ranks = {revision.id: revision.priority for revision in desired.revisions if revision.priority}
    return ranks | {pin: ranks.get(pin, 0) + PIN_RANK for pin in desired.pin}


class CachePolicyFeed:
    """Tells the engine whose KV to keep longest, and whose to erase."""

    def __init__(self, engine: Engine, pool: AdapterPool, reconciler: Reconciler) -> None:
        self._engine = engine
        self._pool = pool
        self._reconciler = reconciler
        self._policy = CachePolicy()
        self._settled_at = math.inf
        self._seen: set[RevisionId] = set()
        self._is_stopping = False
        self._basis: object = None

    async def run(self) -> None:
        while True:
            await asyncio.sleep(UPDATE_SECONDS)
            self._update()

    def prepare_to_stop(self) -> None:
        """End retired revisions' grace, or their KV would lie on disk while no agent runs."""
        self._is_stopping = True
        self._update()

    def _update(self) -> None:
        if (desired := self._reconciler.received) is None:
            return
        self._settled_at = min(self._settled_at, time.monotonic() + SETTLING_SECONDS)
        is_settled = time.monotonic() >= self._settled_at
        # Between two desired states revisions are only forgotten, so their count shows any change.
        basis = desired, len(self._pool.known), is_settled, self._is_stopping
        if basis == self._basis:
            return
        self._basis = basis
        ranks = ranks_of(desired)
        listed = (revision.id for revision in desired.revisions)
        known = frozenset(listed if self._is_stopping else self._pool.known)
        if is_settled:
            policy = CachePolicy(ranks, known)
        else:
            self._seen.update(self._pool.known)
            policy = CachePolicy(ranks, retired=frozenset(self._seen - known))
        if policy != self._policy:
            self._policy = policy
            self._engine.set_cache_policy(policy)
