"""Sends each agent its newest desired state: whole at first, and then only what has changed."""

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
from lorakeet_core.runtime.tasks import Notifier, TaskSet

RESEND_SECONDS = 0.5

AgentProcess = tuple[AgentAddress, str]
"""An agent's address and epoch. A restart is a new process, which may have forgotten everything."""
Revisions = tuple[KnownRevision, ...]

log = logging.getLogger(__name__)


class _RevisionDiff:
    def __init__(self, old: Revisions, new: Revisions) -> None:
        self._compared = old, new  # Holding both keeps their ids, our cache key, from being reused.
        before: dict[RevisionId, KnownRevision] = {known.id: known for known in old}
        self.changed = tuple(known for known in new if before.pop(known.id, None) != known)
        self.dropped = tuple(before)


class AgentSync:
    """Runs one sending task for each agent, so that a slow agent delays no other."""

    def __init__(self, client: AgentClient) -> None:
        self._client = client
        self._stamp = Stamp()
        self._desired: Mapping[AgentProcess, DesiredState] = {}
        self._delivered: dict[AgentProcess, Stamp] = {}
        self._diffs: dict[tuple[int, int], _RevisionDiff] = {}
        self._changed = Notifier()
        self._senders = TaskSet(self._keep_synced)

    def send(self, desired: Mapping[AgentProcess, DesiredState], stamp: Stamp) -> None:
        self._desired = desired
        self._stamp = stamp
        self._diffs = {}
        self._delivered = {process: self._delivered.get(process, Stamp()) for process in desired}
        self._senders.set_keys(desired)
        self._changed.notify()

    @property
    def delivered(self) -> Stamp:
        """The newest stamp that every live agent's desired state has reached."""
        return min(self._delivered.values(), default=self._stamp)

    async def _keep_synced(self, process: AgentProcess) -> None:
        agent, _ = process
        held: DesiredState | None = None
        last_error = ""
        while True:
            desired = replace(self._desired[process], stamp=self._stamp)
            started = time.monotonic()
            try:
                held = await self._update(agent.url, held, desired)
            except RequestError as error:
                # An agent that did not take a change is sent the whole state at once.
                if held is None:
                    if not error.retryable and error.code != last_error:
                        log.warning("%s did not take its orders: %s", agent.name, error)
                    last_error = error.code
                    await asyncio.sleep(RESEND_SECONDS)
                held = None
                continue
            last_error = ""
            self._delivered[process] = desired.stamp
            # An agent that is slow to answer gets fewer updates, and keeps time to act on them.
            await asyncio.sleep(min(4 * (time.monotonic() - started), RESEND_SECONDS))
            if desired.stamp == self._stamp:
                await self._changed.wait()

    async def _update(
        self, url: str, held: DesiredState | None, desired: DesiredState
    ) -> DesiredState:
        """Send an agent what it lacks, and return the state that it now holds."""
        if held is None:
            await self._client.put_desired(url, desired)
            return desired
        # A pool's agents share one long list of revisions, so it is compared once for them all.
        key = id(held.revisions), id(desired.revisions)
        if key not in self._diffs:
            self._diffs[key] = _RevisionDiff(held.revisions, desired.revisions)
        diff = self._diffs[key]
        change = replace(desired, revisions=diff.changed)
        if not diff.dropped and change == replace(held, stamp=desired.stamp, revisions=()):
            return replace(desired, stamp=held.stamp)
        await self._client.change_desired(url, DesiredChange(held.stamp, change, diff.dropped))
        return desired
