"""Informers: local caches of Kubernetes objects, kept current by watches and periodic lists.

A watch is fast but can miss changes. kopf, which runs the watches, does not report what was
deleted while one was down. So each informer also lists its objects, which finds whatever it missed.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import kopf
import msgspec

from lorakeet_core.runtime.tasks import wait_for_event
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_core.types import Json
from lorakeet_operator.kube.client import CALL_SECONDS, Api, ResourceKind, load_credentials, retry

PAGE_SIZE = 500
PAGE_SECONDS = 30.0
# After a list, the watch has this long to report the same changes before it counts as broken.
WATCH_LAG_SECONDS = 1.0
RESTART_SECONDS = 1.0

T = TypeVar("T")

log = logging.getLogger(__name__)
# kopf logs every retry as an error. An outage is logged once, by the calls that we make ourselves.
logging.getLogger("kopf").setLevel(logging.CRITICAL)


class _Metadata(msgspec.Struct, rename="camel"):
    resource_version: str
    namespace: str = ""
    name: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class _Header(msgspec.Struct):
    metadata: _Metadata


class _Page(_Header):
    items: list[msgspec.Raw]


class Cache(Generic[T]):
    """The parsed objects of one kind. Events and lists may come in any order: the newest wins."""

    def __init__(self, parse: Callable[[Json], T], on_change: Callable[[str], None]) -> None:
        self.objects: dict[str, T] = {}
        """Each object, by `namespace/name`."""
        self._parse = parse
        self._on_change = on_change
        # An object that was deleted keeps its resourceVersion here until the next list.
        self._versions: dict[str, int] = {}
        self._list_version = 0
        self._updated_during_list: set[str] = set()

    def update(self, body: Json, *, deleted: bool = False) -> None:
        key = _key_of(body)
        version = _version_of(body)
        known = max(self._versions.get(key, 0), self._list_version)
        # Removing a last finalizer deletes an object with the same version as it changes it.
        if version > known or (deleted and version == self._versions.get(key)):
            self._versions[key] = version
            self._updated_during_list.add(key)
            self._set(key, None if deleted else self._parse(body))

    def begin_list(self) -> None:
        self._updated_during_list = set()

    def parse_listed(self, text: msgspec.Raw) -> tuple[str, tuple[int, T]]:
        """Return a listed object's key, version and value. It is parsed only if it has changed."""
        metadata = msgspec.json.decode(text, type=_Header).metadata
        key = f"{metadata.namespace}/{metadata.name}"
        version = int(metadata.resource_version)
        is_cached = key in self.objects and self._versions[key] == version
        value = self.objects[key] if is_cached else self._parse(msgspec.json.decode(text))
        return key, (version, value)

    def end_list(self, listed: Mapping[str, tuple[int, T]], list_version: int) -> bool:
        """Replace the contents with a whole list, and return whether that changed anything."""
        # Only updates since the list began can outrank it, so a restored API server is believed.
        newer = {key for key in self._updated_during_list if self._versions[key] > list_version}
        self._list_version = list_version
        has_changed = False
        for key in (self._versions.keys() | listed.keys()) - newer:
            version, value = listed.get(key, (0, None))
            if self._versions.get(key) != version and (key in self.objects or key in listed):
                has_changed = True
            if value is None:
                del self._versions[key]
            else:
                self._versions[key] = version
            self._set(key, value)
        return has_changed

    def _set(self, key: str, value: T | None) -> None:
        if self.objects.get(key) is value:
            return
        if value is None:
            del self.objects[key]
        else:
            self.objects[key] = value
        self._on_change(key)


@dataclass
class Informer:
    """Fills a cache with the objects of one kind that match a label selector."""

    api: Api
    kind: ResourceKind
    cache: Cache[Any]
    selector: str = ""
    namespace: str | None = None
    listed_at: float = field(default_factory=time.monotonic)
    _watch_relisted: asyncio.Event = field(default_factory=asyncio.Event)
    _has_seen_event: bool = False

    async def resync(self) -> bool:
        """List every object, retrying until that works. Return whether the cache was stale."""
        was_stale = await retry(self._list, OutageLog(log, f"listing {self.kind.plural}"))
        self.listed_at = time.monotonic()
        return was_stale

    async def resync_every(self, seconds: float, watch_broken: asyncio.Event) -> None:
        """Resync periodically, and also whenever the watch has had to start over."""
        while True:
            self._has_seen_event = False
            await wait_for_event(self._watch_relisted, seconds - WATCH_LAG_SECONDS)
            was_stale = await self.resync()
            await asyncio.sleep(WATCH_LAG_SECONDS)
            if was_stale and not self._has_seen_event:
                log.warning("the watch on %s has missed changes: opening another", self.kind.plural)
                watch_broken.set()

    def on_event(self, event_type: str | None, body: Json) -> None:
        self._has_seen_event = True
        if event_type is None:  # kopf gives no type to the objects that it lists at each start.
            self._watch_relisted.set()
        self.cache.update(body, deleted=event_type == "DELETED")

    async def _list(self) -> bool:
        path = self.kind.path(self.namespace)
        query = {"limit": str(PAGE_SIZE), "labelSelector": self.selector}
        listed: dict[str, tuple[int, Any]] = {}
        self.cache.begin_list()
        while True:
            page = await self.api.call_for(_Page, "GET", path, query=query, seconds=PAGE_SECONDS)
            listed.update(map(self.cache.parse_listed, page.items))
            if not page.metadata.next_page:
                return self.cache.end_list(listed, int(page.metadata.resource_version))
            query["continue"] = page.metadata.next_page


async def run_informers(informers: Sequence[Informer], resync_seconds: float) -> None:
    """Keep the informers' caches current until cancelled. They share one `Watch`."""
    watch_broken = asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        for informer in informers:
            tasks.create_task(informer.resync_every(resync_seconds, watch_broken))
        while True:
            with closing(Watch(informers)):
                await watch_broken.wait()
            watch_broken.clear()


class Watch:
    """One `kopf.operator()` that passes events to informers, which must be of one namespace.

    kopf watches all its kinds in the same namespaces, with one label selector for each kind. It
    needs a thread of its own, since it cancels every task of its event loop when it stops.
    """

    def __init__(self, informers: Sequence[Informer]) -> None:
        self._informers = informers
        (self._namespace,) = {informer.namespace for informer in informers}
        self._caller_loop = asyncio.get_running_loop()
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        threading.Thread(target=self._run, name="watch", daemon=True).start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)

    def _run(self) -> None:
        self._loop.set_exception_handler(_report_unless_left_behind)
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._keep_watching())

    async def _keep_watching(self) -> None:
        kinds = " and ".join(informer.kind.plural for informer in self._informers)
        outage = OutageLog(log, f"watching {kinds}")
        while not self._stop.is_set():
            try:
                await self._run_kopf()
            except Exception as error:  # kopf gives up after a few failed calls.
                outage.begins(error)
            await asyncio.sleep(RESTART_SECONDS)

    async def _run_kopf(self) -> None:
        settings = kopf.OperatorSettings()
        settings.scanning.disabled = True  # Scanning needs the right to read every CRD.
        settings.posting.enabled = False
        settings.persistence.diffbase_storage = _NoDiffs()
        settings.persistence.progress_storage = kopf.MultiProgressStorage([])
        settings.process.ultimate_exiting_timeout = None
        settings.queueing.idle_timeout = 0.5
        settings.networking.error_backoffs = [1, 1, 1]
        settings.networking.connect_timeout = CALL_SECONDS
        settings.watching.server_timeout = 600
        settings.watching.client_timeout = 620
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(_login)
        for informer in self._informers:
            # Only `event` handlers add neither annotations nor a finalizer to the object.
            kopf.on.event(*informer.kind, param=informer, registry=registry)(self._forward)
            if informer.selector:
                settings.watching.label_selectors[informer.kind] = informer.selector
        await kopf.operator(
            registry=registry,
            settings=settings,
            standalone=True,
            clusterwide=self._namespace is None,
            namespaces=[self._namespace] if self._namespace else [],
            stop_flag=self._stop,
        )

    async def _forward(self, event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
        """Pass an event to its informer, which kopf gives as `param`, in the caller's loop."""
        self._caller_loop.call_soon_threadsafe(param.on_event, event["type"], dict(event["object"]))


class _NoDiffs(kopf.DiffBaseStorage):
    """Spares kopf the deep copies that it makes at each event, for handlers that we do not have."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        pass


def _report_unless_left_behind(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # kopf may leave nested generators open, which fail if the loop closes the inner one first.
    # It also abandons a task that fails while it stops, as after `helm uninstall`.
    if "asyncgen" not in context and "future" not in context:
        loop.default_exception_handler(context)


async def _login(**_: Any) -> kopf.ConnectionInfo:
    """Give kopf our credentials. It asks again when the token has expired."""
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


def _key_of(body: Json) -> str:
    return f"{body['metadata']['namespace']}/{body['metadata']['name']}"


def _version_of(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])
