"""Watches one kind with kopf, on a thread of its own: kopf takes over the loop that it runs in."""

import asyncio
import logging
import threading
from collections.abc import Callable
from typing import Any

import kopf

from lorakeet_core.outage import Outage
from lorakeet_operator.kube.api import CALL_SECONDS, Json, Kind, load_credentials

RESTART_SECONDS = 1.0

log = logging.getLogger(__name__)
# It logs every retry as an error. An outage is logged once, by the calls that we make ourselves.
logging.getLogger("kopf").setLevel(logging.CRITICAL)


class Watcher:
    def __init__(
        self,
        kind: Kind,
        namespace: str | None,
        selector: str,
        on_event: Callable[[str | None, Json], None],
    ) -> None:
        """`on_event` runs in the caller's loop. The event's type is None for a listed object."""
        self._kind, self._namespace, self._selector = kind, namespace, selector
        self._on_event = on_event
        self._home, self._loop = asyncio.get_running_loop(), asyncio.new_event_loop()
        self._stop = asyncio.Event()
        threading.Thread(target=self._run, name=f"watch-{kind.plural}", daemon=True).start()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)

    def _run(self) -> None:
        self._loop.set_exception_handler(_report_unless_from_closing)
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._keep_watching())

    async def _keep_watching(self) -> None:
        outage = Outage(log, f"watching {self._kind.plural}")
        while not self._stop.is_set():
            try:
                await kopf.operator(
                    registry=self._registry(),
                    settings=self._settings(),
                    standalone=True,
                    clusterwide=self._namespace is None,
                    namespaces=[self._namespace] if self._namespace else [],
                    stop_flag=self._stop,
                )
            except Exception as error:  # kopf gives up after a few failed calls.
                outage.begins(error)
            await asyncio.sleep(RESTART_SECONDS)

    def _registry(self) -> kopf.OperatorRegistry:
        registry, kind = kopf.OperatorRegistry(), self._kind
        kopf.on.login(registry=registry)(_login)

        # Only `event` handlers add neither annotations nor a finalizer to the object.
        @kopf.on.event(kind.group, kind.version, kind.plural, registry=registry)
        async def forward(event: kopf.RawEvent, **_: Any) -> None:
            self._home.call_soon_threadsafe(self._on_event, event["type"], dict(event["object"]))

        return registry

    def _settings(self) -> kopf.OperatorSettings:
        settings, kind = kopf.OperatorSettings(), self._kind
        settings.scanning.disabled = True  # Scanning needs the right to read every CRD.
        settings.posting.enabled = False
        settings.process.ultimate_exiting_timeout = None
        settings.queueing.idle_timeout = 0.5
        settings.networking.error_backoffs = [1, 1, 1]
        settings.networking.connect_timeout = CALL_SECONDS
        settings.watching.server_timeout = 600
        settings.watching.client_timeout = 620
        if self._selector:
            settings.watching.label_selectors[kind.group, kind.version, kind.plural] = (
                self._selector
            )
        return settings


def _report_unless_from_closing(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """kopf may leave nested generators open, which fail if the loop closes the inner one first."""
    if "asyncgen" not in context:
        loop.default_exception_handler(context)


async def _login(**_: Any) -> kopf.ConnectionInfo:
    """kopf calls it again when the token has expired."""
    credentials = await load_credentials()
    scheme, _space, token = credentials.api_key.get("BearerToken", "").partition(" ")
    return kopf.ConnectionInfo(
        server=credentials.host,
        ca_path=credentials.ssl_ca_cert,
        insecure=not credentials.verify_ssl,
        scheme=scheme or None,
        token=token.strip() or None,
        certificate_path=credentials.cert_file,
        private_key_path=credentials.key_file,
    )
