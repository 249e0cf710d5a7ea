"""Puts the pool's overrides of the tier settings in force, and says what became of them."""

import asyncio
import logging
from collections.abc import Callable

from lorakeet_core.overrides import DEVICE_SIZE, configured, overridden, sift
from lorakeet_core.quantities import parse_size, size_text
from lorakeet_core.settings import PoolSettings
from lorakeet_core.wire import Overrides, Tuning
from lorakeet_node_agent.engine.interface import Engine
from lorakeet_node_agent.tier_settings import live_tier_options

log = logging.getLogger(__name__)


class Tuner:
    def __init__(self, engine: Engine, settings: PoolSettings, kv_folder: str) -> None:
        self.on_change: Callable[[Tuning], None] = lambda _: None
        self._tuning = Tuning()
        self._engine, self._settings, self._kv_folder = engine, settings, kv_folder
        self._configured = configured(settings)
        self._wanted: Overrides | None = None
        self._is_due = asyncio.Event()

    def follow(self, overrides: Overrides | None) -> None:
        """None is not known yet. Until they are, the engine keeps all that its disks hold."""
        if overrides != self._wanted:
            self._wanted = overrides
            self._is_due.set()

    async def run(self) -> None:
        while await self._is_due.wait():
            self._is_due.clear()
            tuning = self._judge(self._wanted or {})
            settings = overridden(self._settings, tuning.applied)
            await self._engine.set_tiers(live_tier_options(settings, self._kv_folder))
            self._log(tuning)
            self._tuning = tuning
            self.on_change(tuning)

    def _judge(self, overrides: Overrides) -> Tuning:
        usable, refusals = sift(self._settings, overrides)
        size, allocated = usable.get(DEVICE_SIZE, "auto"), self._engine.info.device_bytes
        if size != "auto" and parse_size(size) > allocated:
            del usable[DEVICE_SIZE]
            refusals[DEVICE_SIZE] = (
                f"this agent allocated {size_text(allocated)} at its start: "
                f"for more, configure {DEVICE_SIZE} and restart"
            )
        needless = tuple(key for key, value in usable.items() if value == self._configured[key])
        return Tuning(usable, needless, refusals)

    def _log(self, tuning: Tuning) -> None:
        before, after = (self._configured | each.applied for each in (self._tuning, tuning))
        for key, value in after.items():
            if value != before[key]:
                why = "overridden" if key in tuning.applied else "as configured"
                log.info("%s goes from %s to %s, %s", key, before[key], value, why)
        for key, cause in tuning.refusals.items() - self._tuning.refusals.items():
            log.warning("the override of %r is refused: %s", key, cause)
