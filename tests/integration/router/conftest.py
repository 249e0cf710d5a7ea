"""A real router in front of scripted agents, for orders of events that real ones rarely show."""

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
from aiohttp import web

from lorakeet_cli.host import listen
from lorakeet_core.catalog.store import LocalCatalogStore
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.errors import Unavailable
from lorakeet_core.protocol.block_keys import unpack_tokens
from lorakeet_core.protocol.catalog import Access, AgentAddress, Catalog, TenantLimits
from lorakeet_core.protocol.codec import encode
from lorakeet_core.protocol.common import LINK_PATH, STATE_PATH, TOKENIZERS_PATH
from lorakeet_core.protocol.generate import Output
from lorakeet_core.protocol.state_stream import AgentInfo, Gauges, Rates, StateUpdate
from lorakeet_core.runtime.tasks import spawn
from lorakeet_core.text.vocabulary import bundle_digest
from lorakeet_node_agent.requests.link import RouterLink
from lorakeet_node_agent.server import serve_link
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
from lorakeet_router.http import server as http_server
from lorakeet_router.inference import dispatcher
from lorakeet_router.router import Router
from lorakeet_router.text.tokenizer import Tokenizer
from support.text import encode_text

GAUGES = Gauges(rates=Rates(prefill_token=0.001))
# With `verify`, each client would read every CA's certificate.
PLAIN_HTTP = {"timeout": 120, "trust_env": False, "verify": False}


@pytest.fixture
def chat_template():
    return None


@pytest.fixture
def route(tiny_model, chat_template, monkeypatch):
    """Each call to any agent runs the next script, which gets a function that sends text."""
    monkeypatch.setattr(dispatcher, "LOSS_NOTICE_SECONDS", 0.01)
    # State streams get no heartbeats here, and a slow machine is no reason to give up on an agent.
    for limit in (
        "lorakeet_core.client.agent.SILENCE_SECONDS",
        "lorakeet_core.client.link.SILENCE_SECONDS",
        "lorakeet_router.inference.dispatcher.ACCEPT_SECONDS",
        "lorakeet_router.inference.suspects.TURN_WAIT_SECONDS",
        "lorakeet_router.routing.agent.SUSPECT_SECONDS",
    ):
        monkeypatch.setattr(limit, 600)
    bundle = read_base_tokenizer(tiny_model, chat_template).bundle
    # The second agent is of another release, or has another chatTemplate.
    bundles = {"1": replace(bundle, chat_template="{{ messages }}")}

    held = defaultdict(tuple)
    updates = defaultdict(asyncio.Queue)
    snapshots = []
    told = {}

    async def state(request):
        digest = bundle_digest(bundles.get(request.match_info["agent"], bundle))
        info = replace(AgentInfo(1, "model", digest, 384, 100, 4, 2, 1), **told)
        response = web.StreamResponse()
        await response.prepare(request)
        name = request.match_info["agent"]
        snapshots.append(name)
        await response.write(encode(StateUpdate("epoch", 0, GAUGES, info, blocks=held[name])))
        while True:
            await response.write(encode(await updates[name].get()))

    async def tokenizer(request):
        return web.Response(body=encode(bundles.get(request.match_info["agent"], bundle)))

    @contextlib.asynccontextmanager
    async def route(*scripts, agents=1, adapters=None, deaf=(), access=None, guard=None, **info):
        scripts = list(scripts)
        calls = []
        told.update(info)

        async def run_script(active, asked, die):
            async def send(text="", **fields):
                tokens = await encode_text(Tokenizer.of_base(bundle), text, 1000)
                active.send(Output(tuple(tokens), **fields))

            send.die = die
            send.request = asked
            await scripts.pop(0)(send)
            await send(failure=Unavailable("the agent dropped it").failure)

        async def link(request):
            name = request.match_info["agent"]
            transport = request.transport

            def die():
                end.flush()
                transport.abort()

            def submit(asked):
                asked = replace(asked, prompt=unpack_tokens(asked.packed_prompt))
                calls.append((name, asked))
                active = SimpleNamespace(task=None)
                if name not in deaf:
                    active.task = spawn(run_script(active, asked, die))
                return active

            def cancel(active):
                if active.task:
                    # A script that has yet to start must still be taken from the list.
                    asyncio.get_running_loop().call_soon(active.task.cancel)

            end = RouterLink(SimpleNamespace(submit=submit, cancel=cancel))
            if name in deaf:
                end.send = lambda *_: None
            await serve_link(request, end)

        app = web.Application()
        app.router.add_get("/{agent}" + STATE_PATH, state)
        app.router.add_get("/{agent}" + TOKENIZERS_PATH + "/{digest}", tokenizer)
        app.router.add_get("/{agent}" + LINK_PATH, link)
        server = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await server.setup()
        await web.TCPSite(server, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{server.addresses[0][1]}"
        catalogs = LocalCatalogStore()
        addresses = tuple(AgentAddress(str(n), "default", f"{url}/{n}") for n in range(agents))
        await catalogs.publish(
            Catalog(
                base_models={"base": "default"},
                agents=addresses,
                adapters=adapters or {},
                access=access or Access(limits={"*": TenantLimits(max_wait=0.01)}),
            )
        )
        sockets = listen(0, ""), listen(0, "")
        base_url, admin_url = (f"http://127.0.0.1:{s.getsockname()[1]}" for s in sockets)
        async with (
            contextlib.aclosing(AgentClient("token")) as client,
            httpx.AsyncClient(base_url=base_url, **PLAIN_HTTP) as http,
            httpx.AsyncClient(base_url=admin_url, **PLAIN_HTTP) as http.admin,
        ):
            router = Router(client, catalogs, guard=guard)
            running = asyncio.create_task(router.run(sockets[:1], sockets[1:]))
            while router.not_ready_because():
                await router.fleet.changed.wait()
            http.seen = SimpleNamespace(
                router=router, calls=calls, held=held, updates=updates, snapshots=snapshots
            )
            http.catalogs = catalogs
            try:
                yield http
            finally:
                with monkeypatch.context() as patch:
                    patch.setattr(http_server, "SHUTDOWN_GRACE_SECONDS", 0.01)
                    running.cancel()
                    await asyncio.wait([running])
                await server.cleanup()
        assert not scripts, "every script was called"

    return route
