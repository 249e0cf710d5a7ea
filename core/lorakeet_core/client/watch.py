"""Follows the state streams of a changing set of agents."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import aclosing

from lorakeet_core.client.agent import AgentClient
from lorakeet_core.errors import LorakeetError, ProtocolMismatch, TlsRefused
from lorakeet_core.protocol.agent_state import AgentState, apply_update
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.state_stream import StateUpdate
from lorakeet_core.runtime.tasks import TaskSet

RECONNECT_SECONDS = 0.25

log = logging.getLogger(__name__)


class AgentWatch:
    def __init__(
        self,
        client: AgentClient,
        on_update: Callable[[AgentAddress, StateUpdate | None], None],
        *,
        serving: bool,
    ) -> None:
        """`on_update` gets each update once it is applied, and None when a stream has ended."""
        self.live: dict[AgentAddress, AgentState] = {}
        """The agents whose stream is open."""
        self.mismatched: dict[AgentAddress, str] = {}
        """The agents with another protocol version or a refused certificate, and the reasons."""
        self._client = client
        self._on_update = on_update
        self._serving = serving
        self._followers = TaskSet(self._follow)

    def follow(self, agents: Iterable[AgentAddress]) -> None:
        """Follow exactly these agents from now on."""
        started = {agent for agent in agents if agent.url}
        self._followers.set_keys(started)
        self.mismatched = {agent: why for agent, why in self.mismatched.items() if agent in started}
        for agent in self.live.keys() - started:
            del self.live[agent]
            self._on_update(agent, None)

    async def _follow(self, agent: AgentAddress) -> None:
        while True:
            mismatch = None
            try:
                updates = self._client.state(agent.url, serving=self._serving)
                async with aclosing(updates):
                    async for update in updates:
                        if update.info and update.info.name not in ("", agent.name):
                            break  # Its pod is gone, and another agent has the address.
                        self.live[agent] = apply_update(self.live.get(agent), update)
                        if update.info:
                            self.mismatched.pop(agent, None)
                        self._on_update(agent, update)
            except LorakeetError as error:
                log.debug("state stream of %s: %s", agent.name, error)
                if isinstance(error, TlsRefused) or isinstance(error.__cause__, ProtocolMismatch):
                    mismatch = f"{error}, so it gets no requests and no desired state"
            is_new_mismatch = self.mismatched.pop(agent, None) != mismatch
            if mismatch:
                self.mismatched[agent] = mismatch
                if is_new_mismatch:
                    log.warning("agent %s: %s", agent.name, mismatch)
            if self.live.pop(agent, None) or is_new_mismatch:
                self._on_update(agent, None)
            await asyncio.sleep(RECONNECT_SECONDS)
