"""Watches one kind with kopf, on a thread of its own: kopf takes over the loop that it runs in."""
# MERGED Keeps a mirror current: a watch for speed, and lists for whatever the watch misses.
# MERGED Our copy of all objects of one kind. It takes news in any order, and never goes back in time.

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import kopf

from lorakeet_core.errors import Unreachable
from lorakeet_core.runtime.tasks import wait_for_event
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_core.types import Json
from lorakeet_operator.kube.client import (
    CALL_SECONDS,
    PAGE_SIZE,
    Api,
    ResourceKind,
    load_credentials,
)

RESTART_SECONDS = 1.0

log = logging.getLogger(__name__)

T = TypeVar("T")

PAUSE_SECONDS = 1.0
PAGE_SECONDS = 30.0
# It logs every retry as an error. An outage is logged once, by the calls that we make ourselves.
logging.getLogger("kopf").setLevel(logging.CRITICAL)


class Watcher:
    def __init__(
        self,
        kind: ResourceKind,
        namespace: str | None,
        selector: str,
        on_event: Callable[[str | None, Json], None],
    ) -> None:
        """`on_event` runs in the caller's loop. The event's type is None for a listed object."""
        self._kind = kind
        self._namespace = namespace
        self._selector = selector
        self._on_event = on_event
        self._home = asyncio.get_running_loop()
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        threading.Thread(target=self._run, name=f"watch-{kind.plural}", daemon=True).start()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)

    def _run(self) -> None:
        self._loop.set_exception_handler(_report_unless_from_closing)
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._keep_watching())

    async def _keep_watching(self) -> None:
        outage = OutageLog(log, f"watching {self._kind.plural}")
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
        registry = kopf.OperatorRegistry()
        kind = self._kind
        kopf.on.login(registry=registry)(_login)

        # Only `event` handlers add neither annotations nor a finalizer to the object.
        @kopf.on.event(kind.group, kind.version, kind.plural, registry=registry)
        async def forward(event: kopf.RawEvent, **_: Any) -> None:
            self._home.call_soon_threadsafe(self._on_event, event["type"], dict(event["object"]))

        return registry

    def _settings(self) -> kopf.OperatorSettings:
        settings = kopf.OperatorSettings()
        kind = self._kind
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


def key_of(body: Json) -> str:
    return f"{body['metadata']['namespace']}/{body['metadata']['name']}"


def version_of(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])


class Mirror(Generic[T]):
    def __init__(self, parse: Callable[[Json], T], on_change: Callable[[str], None]) -> None:
        self.objects: dict[str, T] = {}
        """By `namespace/name`."""
        self.parse = parse
        self._on_change = on_change
        # Also of those deleted since the last list.
        self._versions: dict[str, int] = {}
        self._listed_at = 0
        self._fresh: set[str] = set()

    def take(self, body: Json, *, deleted: bool = False) -> None:
        key = key_of(body)
        version = version_of(body)
        known = max(self._versions.get(key, 0), self._listed_at)
        # Removing a last finalizer deletes an object with the same version as it changes it.
        if version > known or (deleted and version == self._versions.get(key)):
            self._versions[key] = version
            self._fresh.add(key)
            self._set(key, None if deleted else self.parse(body))

    def begin_list(self) -> None:
        self._fresh = set()

    def is_current(self, body: Json) -> bool:
        key = key_of(body)
        return key in self.objects and self._versions[key] == version_of(body)

    def end_list(self, listed: Mapping[str, tuple[int, T]], at: int) -> bool:
        """Whether the list held any news."""
        # Only what came meanwhile may be newer, so a server restored from a backup is believed.
        newer = {key for key in self._fresh if self._versions[key] > at}
        self._listed_at = at
        has_news = False
        for key in (self._versions.keys() | listed.keys()) - newer:
            version, value = listed.get(key, (0, None))
            has_news |= self._versions.get(key) != version and (
                key in self.objects or key in listed
            )
            if value is None:
                del self._versions[key]
            else:
                self._versions[key] = version
            self._set(key, value)
        return has_news

    def _set(self, key: str, value: T | None) -> None:
        if self.objects.get(key) is value:
            return
        if value is None:
            del self.objects[key]
        else:
            self.objects[key] = value
        self._on_change(key)


class Follower(Generic[T]):
    def __init__(
        self,
        api: Api,
        kind: ResourceKind,
        mirror: Mirror[T],
        namespace: str | None,
        selector: str = "",
    ) -> None:
        self.listed_at = time.monotonic()
        self._api = api
        self._kind = kind
        self._mirror = mirror
        self._namespace = namespace
        self._selector = selector
        self._outage = OutageLog(log, f"listing {kind.plural}")
        self._watch_relisted = asyncio.Event()
        self._has_heard = False

    async def resync(self) -> bool:
        """Tries until it has a whole list. True if that held news."""
        while True:
            try:
                has_news = await self._list()
            except Unreachable as error:
                self._outage.begins(error)
                await asyncio.sleep(PAUSE_SECONDS)
            else:
                self._outage.ends()
                self.listed_at = time.monotonic()
                return has_news

    async def run(self, resync_seconds: float) -> None:
        while True:
            watcher = Watcher(self._kind, self._namespace, self._selector, self._on_event)
            try:
                await self._resync_until_the_watch_fails(resync_seconds)
            finally:
                watcher.stop()
            log.warning("the watch on %s has missed changes: opening another", self._kind.plural)

    async def _resync_until_the_watch_fails(self, period: float) -> None:
        while True:
            self._has_heard = False
            # When kopf lists anew, it does not say what has gone meanwhile.
            await wait_for_event(self._watch_relisted, period - PAUSE_SECONDS)
            has_news = await self.resync()
            await asyncio.sleep(PAUSE_SECONDS)
            if has_news and not self._has_heard:
                return

    def _on_event(self, kind: str | None, body: Json) -> None:
        self._has_heard = True
        if kind is None:
            self._watch_relisted.set()
        self._mirror.take(body, deleted=kind == "DELETED")

    async def _list(self) -> bool:
        mirror = self._mirror
        path = self._kind.path(self._namespace)
        query = {"limit": str(PAGE_SIZE), "labelSelector": self._selector}
        listed: dict[str, tuple[int, T]] = {}
        mirror.begin_list()
        while True:
            page = await self._api.call("GET", path, query=query, seconds=PAGE_SECONDS)
            for body in page["items"]:
                key = key_of(body)
                value = mirror.objects[key] if mirror.is_current(body) else mirror.parse(body)
                listed[key] = version_of(body), value
            if not page["metadata"].get("continue"):
                return mirror.end_list(listed, version_of(page))
            query["continue"] = page["metadata"]["continue"]
