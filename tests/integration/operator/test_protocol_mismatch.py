"""An agent that speaks another protocol version is left alone, and named among the problems."""

import asyncio
import contextlib

from aiohttp import web

from lorakeet_core.catalog.store import LocalCatalogStore
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.config.settings import Settings
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.codec import PROTOCOL_VERSION, encode
from lorakeet_core.protocol.common import DESIRED_PATH, STATE_PATH
from lorakeet_core.protocol.state_stream import AgentInfo, Gauges, StateUpdate
from lorakeet_operator.local.operator import StateFile
from lorakeet_operator.overrides import SavedOverrides
from lorakeet_operator.reconciler import Reconciler
from support.waiting import until

SNAPSHOT = encode(StateUpdate("epoch", 0, Gauges(), AgentInfo(1, "model", "", 100, 100, 4, 2, 1)))


class ScriptedAgent:
    def __init__(self, version):
        self.version = version
        self.streams = 0
        self.desired_states = 0

    async def state(self, request):
        self.streams += 1
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(SNAPSHOT[:1] + bytes([self.version]) + SNAPSHOT[2:])
        await asyncio.Event().wait()

    async def desired(self, _):
        self.desired_states += 1
        return web.Response()


async def test_it_gets_no_desired_state_until_it_is_replaced(tmp_path):
    agent = ScriptedAgent(PROTOCOL_VERSION + 1)
    app = web.Application()
    app.router.add_get(STATE_PATH, agent.state)
    app.router.add_route("*", DESIRED_PATH, agent.desired)
    server = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    settings = Settings.model_validate({"pools": {"default": {"model": "any"}}})
    async with contextlib.aclosing(AgentClient("token")) as client:
        publish = LocalCatalogStore().publish
        overrides = StateFile(tmp_path / "overrides", SavedOverrides)
        reconciler = Reconciler(settings, client, 1, publish, overrides)
        url = f"http://127.0.0.1:{server.addresses[0][1]}"
        reconciler.set_agents([AgentAddress("newer", "default", url)])
        reconciler.inputs.has_synced = True
        running = asyncio.create_task(reconciler.run())

        await until(lambda: agent.streams > 1 and reconciler.published.problems)
        (problem,) = reconciler.published.problems
        assert problem.where == "agent newer"
        assert f"speaks protocol {PROTOCOL_VERSION + 1}, not {PROTOCOL_VERSION}" in problem.message
        assert not reconciler.agent_watch.live and not agent.desired_states

        agent.version = PROTOCOL_VERSION
        await until(lambda: agent.desired_states and not reconciler.published.problems)
        running.cancel()
        await asyncio.wait([running])
    await server.cleanup()
