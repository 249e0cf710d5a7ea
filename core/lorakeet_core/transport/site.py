"""The port of an agent or an operator. With TLS, only probes and scrapers may do without it."""

import asyncio
import socket
from typing import cast

from aiohttp import web

from lorakeet_core.errors import TlsRefused
from lorakeet_core.protocol.auth import ClusterToken, require_token
from lorakeet_core.transport.listener import BACKLOG, Listener, PortTls
from lorakeet_core.transport.tls import Tls

# The kubelet and Prometheus have neither the token nor the CA.
OPEN_PATHS = ("/healthz", "/readyz", "/metrics")


def require_member(request: web.Request, token: ClusterToken, tls: Tls | None, callee: str) -> None:
    """Raise unless the path is open, or the caller is one of the installation's services."""
    if request.path in OPEN_PATHS:
        return
    require_token(request.headers, token, callee)
    if tls and not request.secure:
        raise TlsRefused(f"{callee} accepts calls only over TLS, which the caller has turned off")


async def start_site(runner: web.AppRunner, listening: socket.socket, tls: Tls | None) -> None:
    site = (
        _TlsSite(runner, listening, tls)
        if tls
        else web.SockSite(runner, listening, backlog=BACKLOG)
    )
    await site.start()


class _TlsSite(web.SockSite):
    def __init__(self, runner: web.AppRunner, listening: socket.socket, tls: Tls) -> None:
        super().__init__(runner, listening)
        self._port = PortTls(lambda: tls.server)

    async def start(self) -> None:
        await web.BaseSite.start(self)
        assert self._runner.server
        self._server = cast(asyncio.Server, Listener(self._sock, self._runner.server, self._port))
