"""Live overrides of each pool's KV tier settings. Each takes effect only once it is saved."""

import asyncio
import logging
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from lorakeet_core.config.overrides import (
    DEVICE_SIZE,
    LIVE_SETTINGS,
    configured,
    device_size_fault,
    validate_overrides,
)
from lorakeet_core.config.settings import Settings
from lorakeet_core.errors import SetupError, Unreachable, quoted
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.catalog import PoolTiers, Problem
from lorakeet_core.protocol.common import Overrides
from lorakeet_core.protocol.desired_state import OverrideRequest
from lorakeet_core.telemetry.logs import OutageLog

PoolAgents = Sequence[AgentState | None]
"""The state of each agent of a pool, or None for an agent that is down."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedOverrides:
    pools: dict[str, Overrides] = field(default_factory=dict)


class OverrideStore(Protocol):
    """Both calls raise Unreachable for a fault that may pass, and SetupError for any other."""

    async def read(self) -> SavedOverrides: ...

    async def write(self, saved: SavedOverrides) -> None: ...


class OverrideManager:
    """Validates and saves overrides, and holds what agents and routers are told of them."""

    def __init__(
        self, settings: Settings, store: OverrideStore, on_change: Callable[[], None]
    ) -> None:
        self.for_agents: dict[str, Overrides] = {}
        self.are_known = False
        """Whether the store has been read. Until then, agents must ignore `for_agents`."""
        self.tiers: dict[str, PoolTiers] = {}
        self.problems: list[Problem] = []
        self._pools = settings.pools
        self._store = store
        self._on_change = on_change
        self._saved = SavedOverrides()
        self._lock = asyncio.Lock()
        self._outage = OutageLog(log, "keeping the overrides")
        self._apply(self._saved)

    @property
    def is_failing(self) -> bool:
        return self._outage.is_on

    async def refresh(self) -> bool:
        """Read the store, or keep the last values. Return False if the failure is worth a retry."""
        async with self._lock:
            try:
                await self._read()
            except SetupError as error:
                self._outage.begins(error)
                self._apply(self._saved, Problem("overrides", str(error)))
            except Unreachable as error:
                self._outage.begins(error)
                return False
        return True

    async def change(self, request: OverrideRequest, agents: PoolAgents) -> dict[str, str]:
        """Make every change or none. Return the refusals by setting, or raise the store's error."""
        resettable = LIVE_SETTINGS.keys() | self.tiers[request.pool].ignored
        wanted = {
            key: value
            for key, value in request.changes.items()
            if value is not None or key not in resettable
        }
        usable, refusals = validate_overrides(self._pools[request.pool], wanted)
        own = self.tiers[request.pool].configured
        changed = {key: value for key, value in usable.items() if value != own[key]}
        if changed.get(DEVICE_SIZE) == LIVE_SETTINGS[DEVICE_SIZE].unset:
            del changed[DEVICE_SIZE]  # No cap is all that was allocated, just as after a reset.
        if DEVICE_SIZE in changed and (fault := device_size_fault(changed[DEVICE_SIZE], agents)):
            refusals[DEVICE_SIZE] = fault
        if refusals:
            return refusals
        # What is saved must come into force, even if the caller has hung up.
        await asyncio.shield(self._replace(request.pool, request.changes, changed))
        return {}

    async def drop_needless(self, agents: Mapping[str, PoolAgents]) -> None:
        """Drop the overrides that equal the settings, once no agent has the old settings."""
        async with self._lock:
            left = {pool: self._needed(pool, agents.get(pool, ())) for pool in self._pools}
            changed = {pool: own for pool, own in left.items() if own != self.for_agents[pool]}
            try:
                if changed and await self._store.read() == self._saved:
                    await self._save({p: self.tiers[p].ignored | own for p, own in changed.items()})
            except (SetupError, Unreachable) as error:
                self._outage.begins(error)

    async def _read(self) -> None:
        self._apply(await self._store.read())
        self._outage.ends()
        if not self.are_known:
            self.are_known = True
            self._on_change()

    async def _replace(self, pool: str, keys: Container[str], changed: Overrides) -> None:
        async with self._lock:
            await self._read()
            # An override that cannot apply now may do so after a rollback, so only a reset ends it.
            saved = self.tiers[pool].ignored | self.for_agents[pool]
            kept = {key: value for key, value in saved.items() if key not in keys}
            await self._save({pool: kept | changed})
        log.info("pool %s now overrides %s", pool, self.for_agents[pool] or "nothing")

    def _needed(self, pool: str, agents: PoolAgents) -> Overrides:
        return {
            key: value
            for key, value in self.for_agents[pool].items()
            if key in self.tiers[pool].overrides
            or not (agents and all(agent and key in agent.tuning.needless for agent in agents))
        }

    async def _save(self, changed: Mapping[str, Overrides]) -> None:
        pools = {**self._saved.pools, **changed}
        saved = SavedOverrides({pool: pools[pool] for pool in self._pools if pools.get(pool)})
        await self._store.write(saved)
        for pool in sorted(pools.keys() - self._pools):
            log.warning("pool %s is gone, and so are its overrides: %s", pool, pools[pool])
        self._apply(saved)

    def _apply(self, saved: SavedOverrides, *problems: Problem) -> None:
        before = self._saved, self.problems
        self._saved = saved
        self.problems = list(problems)
        self.tiers = {}
        for pool, settings in self._pools.items():
            own = configured(settings)
            stored = saved.pools.get(pool, {})
            self.for_agents[pool], refusals = validate_overrides(settings, stored)
            active = {
                key: value for key, value in self.for_agents[pool].items() if own[key] != value
            }
            self.tiers[pool] = PoolTiers(
                own, active, {key: stored[key] for key in refusals}, refusals
            )
            self.problems += (
                Problem(f"pool {pool}", f"the override of {quoted(key)} is ignored: {cause}")
                for key, cause in refusals.items()
            )
        if before != (saved, self.problems):
            self._on_change()
