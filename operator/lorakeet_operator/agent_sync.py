"""Brings each agent its newest orders. One courier for each, so a slow agent delays no other."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import replace

from lorakeet_core.client.agent import AgentClient
from lorakeet_core.errors import RequestError
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.desired_state import DesiredChange, DesiredState, KnownRevision
from lorakeet_core.runtime.tasks import Signal, TaskSet

RESEND_SECONDS = 0.5

Process = tuple[AgentAddress, str]
"""One run of an agent, known by its epoch: one that restarts may have forgotten everything."""
Revisions = tuple[KnownRevision, ...]

log = logging.getLogger(__name__)


class AgentSync:
    def __init__(self, client: AgentClient) -> None:
        self._client = client
        self._stamp = Stamp()
        self._orders: Mapping[Process, DesiredState] = {}
        self._delivered: dict[Process, Stamp] = {}
        self._differences: dict[tuple[int, int], _Difference] = {}
        self._changed = Signal()
        self._agent_sync = TaskSet(self._deliver)

    def send(self, orders: Mapping[Process, DesiredState], stamp: Stamp) -> None:
        self._orders = orders
        self._stamp = stamp
        self._differences = {}
        self._delivered = {process: self._delivered.get(process, Stamp()) for process in orders}
        self._agent_sync.want(orders)
        self._changed.notify()

    @property
    def delivered(self) -> Stamp:
        """Every live agent has orders that are at least this new."""
        return min(self._delivered.values(), default=self._stamp)

    async def _deliver(self, process: Process) -> None:
        agent, _ = process
        held: DesiredState | None = None
        complaint = ""
        while True:
            desired = replace(self._orders[process], stamp=self._stamp)
            started = time.monotonic()
            try:
                held = await self._update(agent.url, held, desired)
            except RequestError as error:
                # An agent that did not take a change is sent the whole state at once.
                if held is None:
                    if not error.retryable and error.code != complaint:
                        log.warning("%s did not take its orders: %s", agent.name, error)
                    complaint = error.code
                    await asyncio.sleep(RESEND_SECONDS)
                held = None
                continue
            complaint = ""
            self._delivered[process] = desired.stamp
            # An agent that is slow to take orders gets fewer, and keeps time to carry them out.
            await asyncio.sleep(min(4 * (time.monotonic() - started), RESEND_SECONDS))
            if desired.stamp == self._stamp:
                await self._changed.wait()

    async def _update(
        self, url: str, held: DesiredState | None, desired: DesiredState
    ) -> DesiredState:
        """Returns what the agent now holds."""
        if held is None:
            await self._client.put_desired(url, desired)
            return desired
        difference = self._difference(held.revisions, desired.revisions)
        news = replace(desired, revisions=difference.changed)
        if not difference.dropped and news == replace(held, stamp=desired.stamp, revisions=()):
            return replace(desired, stamp=held.stamp)
        await self._client.change_desired(url, DesiredChange(held.stamp, news, difference.dropped))
        return desired

    def _difference(self, old: Revisions, new: Revisions) -> "_Difference":
        """A pool's agents share one long list, so it is compared once and not for each."""
        key = id(old), id(new)
        if key not in self._differences:
            self._differences[key] = _Difference(old, new)
        return self._differences[key]


class _Difference:
    def __init__(self, old: Revisions, new: Revisions) -> None:
        self._compared = old, new  # Kept, so that their ids stay theirs.
        before: dict[RevisionId, KnownRevision] = {known.id: known for known in old}
        self.changed = tuple(known for known in new if before.pop(known.id, None) != known)
        self.dropped = tuple(before)
