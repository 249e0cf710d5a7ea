"""Keeps what the check of a revision has proved, so that reading it again is little but a copy."""

from collections.abc import Container
from pathlib import Path
from typing import Protocol, runtime_checkable

from lorakeet_core.runtime.fair_cache import FairLru
from lorakeet_node_agent.engines.base import HostAdapter

PLANS_BYTES = 128 * 1024**2
# A plan with large extras would push out those of thousands of plain adapters.
_LARGEST_SHARE = 1 / 16


class ReadPlan(Protocol):
    @property
    def nbytes(self) -> int: ...

    async def read(self, folder: Path) -> HostAdapter | None:
        """Return the adapter, or None unless its files still have the bytes that were checked."""


@runtime_checkable
class Plannable(Protocol):
    """A `HostAdapter` that can be read again without its engine's checks."""

    def read_plan(self) -> ReadPlan | None: ...


class ReadPlans:
    """Plans by digest. A tenant that is over its share of their memory loses its plans first."""

    def __init__(self, limit: int = PLANS_BYTES) -> None:
        self._limit = limit
        self._plans: dict[str, ReadPlan] = {}
        self._order: FairLru[str] = FairLru()

    def get(self, digest: str) -> ReadPlan | None:
        self._order.touch(digest)
        return self._plans.get(digest)

    def note(self, digest: str, adapter: HostAdapter, tenant: str) -> None:
        if digest in self._plans or not isinstance(adapter, Plannable):
            return
        if (plan := adapter.read_plan()) and (size := plan.nbytes) <= _LARGEST_SHARE * self._limit:
            self._plans[digest] = plan
            self._order.put(digest, tenant, size)
            while victim := self._order.victim(self._limit):
                self.remove(victim)

    def remove(self, digest: str) -> None:
        self._plans.pop(digest, None)
        self._order.discard(digest)

    def keep_only(self, digests: Container[str]) -> None:
        for digest in [digest for digest in self._plans if digest not in digests]:
            self.remove(digest)
