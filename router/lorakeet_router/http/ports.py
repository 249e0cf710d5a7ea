"""Which certificates the client port and the admin port serve, and whether they insist on TLS."""

import ssl

from lorakeet_core.transport.listener import PortTls
from lorakeet_core.transport.tls import Tls


def port_tls(own: Tls | None, cluster: Tls | None = None) -> PortTls | None:
    """A port with its `own` certificate takes only TLS. Other routers get that of the `cluster`."""

    def choose_by_name(
        connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object
    ) -> None:
        if cluster and cluster.server and name == cluster.name:
            connection.context = cluster.server

    def own_context() -> ssl.SSLContext | None:
        if context := own and own.server:
            context.sni_callback = choose_by_name
        return context or None

    if own:
        return PortTls(own_context, takes_plain=False)
    return PortTls(lambda: cluster.server) if cluster else None
