"""`lorakeet up` with a second router, which shares the first one's catalog and usage log.

Traffic has steps of a second, so it is soon older than what the dashboard's polls ask for.
"""

import asyncio
import re
import sys
from dataclasses import replace

COMMAND = [sys.executable, "-m", "support.two_routers"]


def second_url(cluster):
    """Return the second router's address for clients."""
    return re.search(r"second router: (\S+)", cluster.output)[1]


def _url(listening):
    return f"http://127.0.0.1:{listening.getsockname()[1]}"


class _WithRouters:
    def __init__(self, catalogs, routers):
        self._catalogs = catalogs
        self._routers = routers

    async def watch(self):
        async for catalog in self._catalogs.watch():
            yield replace(catalog, routers=self._routers)


def _main():
    from lorakeet_cli.host import listen
    from lorakeet_cli.main import main
    from lorakeet_cli.up import command
    from lorakeet_router.admin import traffic
    from lorakeet_router.telemetry import request_history

    class TwoRouters(command.Router):
        def __init__(self, client, catalogs, **options):
            self._admin_urls = {}
            feed = _WithRouters(catalogs, self._admin_urls)
            super().__init__(client, feed, name="first", **options)
            self._second = TwoRouters.__base__(client, feed, name="second", **options)

        def not_ready_because(self):
            return super().not_ready_because() or self._second.not_ready_because()

        async def run(self, client_sockets, admin_sockets):
            for_clients = listen(0, "")
            for_admins = listen(0, "")
            self._admin_urls.update(first=_url(admin_sockets[0]), second=_url(for_admins))
            print(f"second router: {_url(for_clients)}", flush=True)
            second = self._second.run([for_clients], [for_admins])
            await asyncio.gather(super().run(client_sockets, admin_sockets), second)

    traffic.STEP_SECONDS = 1
    request_history.STEP_SECONDS = 1
    command.Router = TwoRouters
    main()


if __name__ == "__main__":
    _main()
