"""Follows the state streams of a changing set of agents."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import aclosing

from lorakeet_core.agent_client import AgentClient
from lorakeet_core.agent_state import AgentState, apply_update
from lorakeet_core.catalog import AgentAddress
from lorakeet_core.errors import LorakeetError

RECONNECT_SECONDS = 0.25

log = logging.getLogger(__name__)


class AgentWatch:
    def __init__(
        self, client: AgentClient, on_change: Callable[[], None], *, serving: bool
    ) -> None:
        self.live: dict[AgentAddress, AgentState] = {}
        """The agents whose stream is open."""
        self._client = client
        self._on_change = on_change
        self._serving = serving
        self._followers: dict[AgentAddress, asyncio.Task[None]] = {}

    def follow(self, agents: Iterable[AgentAddress]) -> None:
        """Follow exactly these from now on."""
        urls = {agent: agent.url for agent in agents if agent.url}
        for agent in self._followers.keys() - urls.keys():
            self._followers.pop(agent).cancel()
            self.live.pop(agent, None)
        for agent in urls.keys() - self._followers.keys():
            self._followers[agent] = asyncio.create_task(self._follow(agent, urls[agent]))

    async def _follow(self, agent: AgentAddress, url: str) -> None:
        while True:
            try:
                async with aclosing(self._client.state(url, serving=self._serving)) as updates:
                    async for update in updates:
                        self.live[agent] = apply_update(self.live.get(agent), update)
                        self._on_change()
            except LorakeetError as error:
                log.debug("state stream of %s: %s", agent.name, error)
            if self.live.pop(agent, None):
                self._on_change()
            await asyncio.sleep(RECONNECT_SECONDS)
