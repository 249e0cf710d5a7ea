"""The agent's HTTP routes. Bodies are the messages of `lorakeet_core.protocol`."""

import asyncio
import socket
from contextlib import aclosing, suppress
from pathlib import Path
from typing import NoReturn

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import choose_encoder

from lorakeet_core.errors import BadRequest, NotFound, ProtocolError, RequestError
from lorakeet_core.names import DEFAULT_POOL
from lorakeet_core.protocol.auth import ClusterToken, as_token
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.codec import MAX_MESSAGE_BYTES, decode, encode
from lorakeet_core.protocol.common import (
    DESIRED_PATH,
    LINK_PATH,
    REVISIONS_PATH,
    SAMPLING_DEFAULTS_PATH,
    STATE_PATH,
    TOKENIZERS_PATH,
)
from lorakeet_core.protocol.desired_state import DesiredChange, DesiredState
from lorakeet_core.protocol.digests import revision_files
from lorakeet_core.protocol.link import UPGRADE
from lorakeet_core.transport.site import require_member, start_site
from lorakeet_core.transport.tls import Tls
from lorakeet_node_agent.agent import Agent
from lorakeet_node_agent.metrics import AgentMetrics
from lorakeet_node_agent.requests.link import RouterLink

CONTENT_TYPE = "application/msgpack"
LIVENESS_PATH = "/healthz"
READINESS_PATH = "/readyz"
METRICS_PATH = "/metrics"


async def start_server(
    agent: Agent,
    token: ClusterToken | str,
    host: str,
    port: int,
    pool: str = DEFAULT_POOL,
    tls: Tls | None = None,
) -> web.AppRunner:
    accepted = as_token(token)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            require_member(request, accepted, tls, "an agent")
            return await handler(request)
        except ProtocolError as error:
            return _reply(BadRequest(str(error)).failure, BadRequest.status)
        except RequestError as error:
            return _reply(error.failure, error.status)

    routes = _Routes(agent, AgentMetrics(agent, pool))
    app = web.Application(middlewares=[guard], client_max_size=MAX_MESSAGE_BYTES)
    app.router.add_get(LIVENESS_PATH, routes.liveness)
    app.router.add_get(READINESS_PATH, routes.readiness)
    app.router.add_get(METRICS_PATH, routes.metrics)
    app.router.add_put(DESIRED_PATH, routes.desired)
    app.router.add_patch(DESIRED_PATH, routes.desired_change)
    app.router.add_get(LINK_PATH, routes.link, allow_head=False)
    app.router.add_get(STATE_PATH, routes.state)
    app.router.add_post(TOKENIZERS_PATH, routes.tokenizer_of)
    app.router.add_get(TOKENIZERS_PATH + "/{digest}", routes.tokenizer)
    app.router.add_post(SAMPLING_DEFAULTS_PATH, routes.sampling_defaults)
    app.router.add_get(REVISIONS_PATH + "/{digest}", routes.revision)
    app.router.add_get(REVISIONS_PATH + "/{digest}/{file:.+}", routes.revision_file)
    # Cancelling a handler when its caller hangs up is what ends a stream or a link.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    await start_site(runner, socket.create_server((host, port), family=family), tls)
    return runner


async def serve_link(request: web.Request, link: RouterLink) -> NoReturn:
    """Give the request's connection to `link`, until the router hangs up or the server stops."""
    if request.headers.get("Upgrade") != UPGRADE or request.transport is None:
        raise BadRequest(f"a link is opened with the header Upgrade: {UPGRADE}")
    link.take_over(request.transport)
    try:
        while True:
            await asyncio.Future()
    finally:
        link.close()


class _Routes:
    def __init__(self, agent: Agent, metrics: AgentMetrics) -> None:
        self._agent = agent
        self._metrics = metrics

    async def liveness(self, _: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def readiness(self, _: web.Request) -> web.Response:
        cause = self._agent.not_ready_because()
        return web.Response(text=cause or "ready", status=503 if cause else 200)

    async def metrics(self, request: web.Request) -> web.Response:
        render, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=render(self._metrics), headers={"Content-Type": content_type})

    async def desired(self, request: web.Request) -> web.Response:
        await self._agent.reconciler.apply(decode(DesiredState, await request.read()))
        return web.Response(status=204)

    async def desired_change(self, request: web.Request) -> web.Response:
        await self._agent.reconciler.apply_change(decode(DesiredChange, await request.read()))
        return web.Response(status=204)

    async def link(self, request: web.Request) -> web.StreamResponse:
        return await serve_link(request, RouterLink(self._agent.requests))

    async def state(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": CONTENT_TYPE})
        updates = self._agent.feed.updates(serving="serving" in request.query)
        with suppress(ConnectionError):
            await response.prepare(request)
            async with aclosing(updates):
                async for update in updates:
                    await response.write(encode(update))
        return response

    async def tokenizer_of(self, request: web.Request) -> web.Response:
        return _reply(await self._agent.tokenizers.find(decode(RevisionId, await request.read())))

    async def tokenizer(self, request: web.Request) -> web.StreamResponse:
        if (digest := request.match_info["digest"]) == self._agent.info.tokenizer:
            return _reply(self._agent.tokenizer)
        if not (path := self._agent.tokenizers.checker.file(digest)):
            raise NotFound("the agent has no such tokenizer")
        return web.FileResponse(path)

    async def sampling_defaults(self, request: web.Request) -> web.Response:
        checked = await self._agent.pool.checked(decode(RevisionId, await request.read()))
        return _reply(checked.sampling_defaults or self._agent.info.sampling_defaults)

    async def revision(self, request: web.Request) -> web.Response:
        return _reply({name: path.stat().st_size for name, path in self._files(request).items()})

    async def revision_file(self, request: web.Request) -> web.FileResponse:
        if not (path := self._files(request).get(request.match_info["file"])):
            raise NotFound("the revision has no such file")
        return web.FileResponse(path)

    def _files(self, request: web.Request) -> dict[str, Path]:
        digest = request.match_info["digest"]
        store = self._agent.store
        if digest not in store:
            raise NotFound("the agent has no such revision")
        return revision_files(store.path(digest))


def _reply(message: object, status: int = 200) -> web.Response:
    return web.Response(body=encode(message), status=status, content_type=CONTENT_TYPE)
