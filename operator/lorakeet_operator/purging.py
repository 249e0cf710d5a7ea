"""The operator's part in a purge: its own files, the orders to others, and the report."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import replace

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.desired_state import DesiredState
from lorakeet_core.protocol.purges import NOT_HEARD, Confirmation, Purges
from lorakeet_core.runtime.tasks import wait_for_event
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_operator.archive_gc import ArchiveGC
from lorakeet_operator.planner.model import Tombstone
from lorakeet_operator.purges import PurgeRecord, SavedPurges

TICK_SECONDS = 10.0

log = logging.getLogger(__name__)


class Purging:
    """Follows the reconciler's passes. Each carries out the record as it was when it began."""

    def __init__(self, record: PurgeRecord, archive_gc: ArchiveGC | None) -> None:
        self.record = record
        self.planned = SavedPurges()
        """The record that the last pass carried out."""
        self.router_stamps: Callable[[], Mapping[str, Stamp]] = dict
        """Returns the newest catalog that each router in another process has acknowledged."""
        self._archive_gc = archive_gc
        self._published_at: dict[str, Stamp] = {}
        """The first of this leader's catalogs to have each purge, by the purge's id."""
        self._is_state_saved = False
        self._sent: dict[AgentAddress, tuple[DesiredState, DesiredState]] = {}
        self._archive_faults: dict[str, str] = {}
        self._outage = OutageLog(log, "purging the archive")
        self._due = asyncio.Event()

    def with_orders(
        self, planned: Mapping[AgentAddress, DesiredState], orders: Purges | None
    ) -> dict[AgentAddress, DesiredState]:
        """Add the purges to desired states. One that has not changed stays the same object."""
        before = self._sent
        self._sent = {}
        for agent, state in planned.items():
            source, sent = before.get(agent, (None, state))
            if source is not state or sent.purges is not orders:
                sent = replace(state, purges=orders)
            self._sent[agent] = state, sent
        return {agent: sent for agent, (_, sent) in self._sent.items()}

    def note_pass(self, saved: SavedPurges, catalog: Stamp, *, is_state_saved: bool) -> None:
        if saved is self.planned and is_state_saved == self._is_state_saved:
            return
        ids = (purge.id for purge in saved.purges.values())
        self._published_at = {each: self._published_at.get(each, catalog) for each in ids}
        self.planned = saved
        self._is_state_saved = is_state_saved
        self._due.set()

    def note_keys_changed(self) -> None:
        self._due.set()

    async def run(self, callers: Callable[[], Set[str] | None]) -> None:
        """`callers` returns the namespaces that can call routers, or None if that is in doubt."""
        while True:
            await wait_for_event(self._due, TICK_SECONDS)
            if self.record.orders is None:
                await self.record.refresh()
            elif (namespaces := callers()) is not None:
                await self.record.note_callers(namespaces, time.time())
            await self.erase_files()

    async def erase_files(self) -> None:
        """Erase the archives of the deleted Adapters whose tombstones a pass has dropped."""
        faults = {}
        for namespace, purge in self.planned.purges.items() if self._is_state_saved else ():
            if not purge.has_files_left or self.record.saved.purges.get(namespace) != purge:
                continue
            try:
                if self._archive_gc:
                    await self._archive_gc.purge(namespace)
            except AdapterRefused as error:
                faults[namespace] = str(error)
                self._outage.begins(error)
            else:
                await self.record.note_files_erased(namespace, purge)
        self._archive_faults = faults
        if not faults:
            self._outage.ends()

    def confirmations(
        self, namespace: str, pools: Set[str], agents: Mapping[AgentAddress, AgentState | None]
    ) -> Iterator[Confirmation]:
        purge = self.record.saved.purges[namespace]
        for agent, state in agents.items():
            if state is None:
                yield Confirmation("agent", agent.name, False, "it is not up")
            elif state.purging.done.ids.get(namespace) == purge.id:
                yield Confirmation("agent", agent.name, True, state.purging.caveat)
            else:
                cause = state.purging.waits_for
                message = f"it waits for {cause}" if cause else "it has not answered yet"
                yield Confirmation("agent", agent.name, False, message)
        for pool in sorted(pools - {agent.pool for agent in agents}):
            yield Confirmation("pool", pool, False, "it has no agent, and its disks may have KV")
        published_at = self._published_at.get(purge.id)
        for router, stamp in sorted(self.router_stamps().items()):
            has_heard = published_at is not None and stamp >= published_at
            message = "" if has_heard else NOT_HEARD
            yield Confirmation("router", router, has_heard, message)
        message = ""
        if purge.has_files_left:
            fault = self._archive_faults.get(namespace)
            message = f"the archive cannot be erased: {fault}" if fault else "it has not finished"
        yield Confirmation("operator", "operator", not purge.has_files_left, message)


def without_purged(tombstones: dict[str, Tombstone], saved: SavedPurges) -> dict[str, Tombstone]:
    """Drop the tombstones that keep a purged namespace's files on agents and in the archive."""
    purged = {name for name, purge in saved.purges.items() if purge.has_files_left}
    if not purged:
        return tombstones
    return {name: each for name, each in tombstones.items() if namespace_of(name) not in purged}
