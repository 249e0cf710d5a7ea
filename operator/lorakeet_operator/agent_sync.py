"""Sends each agent its newest desired state: whole at first, and then only what has changed."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from operator import is_not

from lorakeet_core.client.agent import AgentClient
from lorakeet_core.errors import RequestError
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.desired_state import DesiredChange, DesiredState, KnownRevision
from lorakeet_core.runtime.tasks import TaskSet, wait_for_event

RESEND_SECONDS = 0.5
# The more revisions one update changes, the more are on their way, so the next waits for them.
REST_SECONDS_EACH = 0.025
# An agent goes through all its revisions at each update. So news of demand alone, which only
# starts spare copies, waits this long for each of them after the last update.
DEMAND_SECONDS_EACH = 0.0001

AgentProcess = tuple[AgentAddress, str]
"""An agent's address and epoch. A restart is a new process, which may have forgotten everything."""
Revisions = tuple[KnownRevision, ...]

log = logging.getLogger(__name__)


class _RevisionDiff:
    def __init__(self, old: Revisions, new: Revisions) -> None:
        self._compared = old, new  # Holding both keeps their ids, our cache key, from being reused.
        before, after = ({known.id: known for known in own} for own in _unshared(old, new))
        self.changed = tuple(known for key, known in after.items() if before.get(key) != known)
        self.dropped = tuple(key for key in before if key not in after)
        self.is_only_demand = not self.dropped and all(
            before.get(known.id) == replace(known, in_demand=not known.in_demand)
            for known in self.changed
        )


def _unshared(old: Revisions, new: Revisions) -> tuple[list[KnownRevision], list[KnownRevision]]:
    """Leave out of each what is the very same object in the other, as nearly all the rest are."""
    if old is new:
        return [], []
    if len(old) == len(new):
        places = list(compress(range(len(new)), map(is_not, old, new)))
        return [old[place] for place in places], [new[place] for place in places]
    shared = set(map(id, old)).intersection(map(id, new))
    return [k for k in old if id(k) not in shared], [k for k in new if id(k) not in shared]


@dataclass
class _Link:
    """How far one agent's process has been synced."""

    due: asyncio.Event = field(default_factory=asyncio.Event)
    held: DesiredState | None = None
    """What the agent has, but for its stamp, which is `sent`."""
    sent: Stamp = field(default_factory=Stamp)
    sent_at: float = 0.0
    served: DesiredState | None = None
    """The last state that was given to `send` and that the agent can serve by."""
    delivered: Stamp = field(default_factory=Stamp)


class AgentSync:
    """Runs one sending task for each agent, so that a slow agent delays no other."""

    def __init__(self, client: AgentClient) -> None:
        self._client = client
        self._stamp = Stamp()
        self._desired: Mapping[AgentProcess, DesiredState] = {}
        self._links: dict[AgentProcess, _Link] = {}
        self._diffs: dict[tuple[int, int], _RevisionDiff] = {}
        self._senders = TaskSet(self._keep_synced)

    def send(self, desired: Mapping[AgentProcess, DesiredState], stamp: Stamp) -> None:
        self._desired = desired
        self._stamp = stamp
        current = {id(state.revisions) for state in desired.values()}
        self._diffs = {key: diff for key, diff in self._diffs.items() if key[1] in current}
        self._links = {process: self._links.get(process) or _Link() for process in desired}
        self._senders.set_keys(desired)
        for process, link in self._links.items():
            if link.served is desired[process]:
                link.delivered = stamp
            else:
                link.due.set()

    @property
    def delivered(self) -> Stamp:
        """The newest stamp that every live agent's desired state has reached."""
        return min((link.delivered for link in self._links.values()), default=self._stamp)

    async def _keep_synced(self, process: AgentProcess) -> None:
        agent, _ = process
        link = self._links[process]
        last_error = ""
        while True:
            link.due.clear()
            link.served = None
            state = self._desired[process]
            stamp = self._stamp
            try:
                rest, postponed = await self._update(agent.url, link, state, stamp)
            except RequestError as error:
                # An agent that did not take a change is sent the whole state at once.
                if link.held is None:
                    if not error.retryable and error.code != last_error:
                        log.warning("%s did not take its orders: %s", agent.name, error)
                    last_error = error.code
                    await asyncio.sleep(RESEND_SECONDS)
                link.held = None
                continue
            last_error = ""
            link.served = state
            link.delivered = self._stamp if state is self._desired[process] else stamp
            if postponed:
                await wait_for_event(link.due, rest)
            else:
                await asyncio.sleep(min(rest, RESEND_SECONDS))
                await link.due.wait()

    async def _update(
        self, url: str, link: _Link, desired: DesiredState, stamp: Stamp
    ) -> tuple[float, bool]:
        """Send an agent what it lacks. Return how long to rest, and whether some news waits."""
        started = time.monotonic()
        changes = 0
        if (held := link.held) is None:
            await self._client.put_desired(url, replace(desired, stamp=stamp))
        else:
            diff = self._diff(held.revisions, desired.revisions)
            changes = len(diff.changed)
            if diff.is_only_demand and replace(desired, revisions=held.revisions) == held:
                if not changes:
                    link.held = desired
                    return 0.0, False
                due_at = link.sent_at + DEMAND_SECONDS_EACH * len(desired.revisions)
                if started < due_at:
                    return due_at - started, True
            change = replace(desired, stamp=stamp, revisions=diff.changed)
            await self._client.change_desired(url, DesiredChange(link.sent, change, diff.dropped))
        link.held = desired
        link.sent = stamp
        link.sent_at = time.monotonic()
        # An agent that is slow to answer gets fewer updates, and keeps time to act on them.
        return 4 * (link.sent_at - started) + REST_SECONDS_EACH * max(changes - 1, 0), False

    def _diff(self, old: Revisions, new: Revisions) -> _RevisionDiff:
        # A pool's agents share one long list of revisions, so it is compared once for them all.
        key = id(old), id(new)
        if key not in self._diffs:
            self._diffs[key] = _RevisionDiff(old, new)
        return self._diffs[key]
