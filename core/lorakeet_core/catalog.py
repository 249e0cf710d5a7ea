"""The catalog: what the operator tells routers, and the store that carries it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Protocol

from lorakeet_core.adapter import AdapterStatus
from lorakeet_core.signals import Signal
from lorakeet_core.wire import Stamp


@dataclass(frozen=True)
class AgentAddress:
    name: str
    pool: str
    url: str | None = None
    """None while the agent is starting."""


@dataclass(frozen=True)
class CatalogEntry:
    pool: str
    priority: int
    created: float
    status: AdapterStatus


@dataclass(frozen=True)
class Problem:
    """Input that is wrong and cannot be laid at any one adapter's door."""

    where: str
    message: str


@dataclass(frozen=True)
class Catalog:
    stamp: Stamp = field(default_factory=Stamp)
    base_models: dict[str, str] = field(default_factory=dict)
    """The pool of each served base model name."""
    agents: tuple[AgentAddress, ...] = ()
    adapters: dict[str, CatalogEntry] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()


class CatalogStore(Protocol):
    async def publish(self, catalog: Catalog) -> bool:
        """False, and no change, if the store holds one as new already."""

    def watch(self) -> AsyncIterator[Catalog]:
        """The newest catalog, then each newer one. A slow reader skips those in between."""


class LocalCatalogStore:
    """The store for an operator and a router that share a process."""

    def __init__(self) -> None:
        self._catalog: Catalog | None = None
        self._changed = Signal()

    async def publish(self, catalog: Catalog) -> bool:
        if self._catalog is not None and catalog.stamp <= self._catalog.stamp:
            return False
        self._catalog = catalog
        self._changed.notify()
        return True

    async def watch(self) -> AsyncIterator[Catalog]:
        seen = None
        while True:
            while self._catalog is None or self._catalog is seen:
                await self._changed.wait()
            seen = self._catalog
            yield seen
