"""One term as the leader: objects in, then the reconciler, then statuses and the catalog out."""
# MERGED Where one installation's parts are, and what it is known by.

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lorakeet_core.catalog import api_keys
from lorakeet_core.catalog.redis import RedisCatalog
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.config.secrets import SELECTOR, read_secret
from lorakeet_core.config.settings import Settings
from lorakeet_core.errors import ProtocolError, Unreachable
from lorakeet_core.names import ADMIN_PORT, http_url
from lorakeet_core.protocol.adapter import GROUP
from lorakeet_core.protocol.catalog import CatalogEntry
from lorakeet_core.runtime.tasks import wait_for_event
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_operator.kube.bootstrap import SECRETS, OverrideMap
from lorakeet_operator.kube.catalog_publisher import CatalogPublisher
from lorakeet_operator.kube.client import Api, ResourceKind
from lorakeet_operator.kube.events import Events
from lorakeet_operator.kube.informer import Follower, Mirror
from lorakeet_operator.kube.pods import PODS, Pod, Zones, parse_pod
from lorakeet_operator.kube.status import ADAPTERS, parse_adapter, restore_record, with_last_switch
from lorakeet_operator.kube.status_writer import StatusWriter
from lorakeet_operator.planner.model import DesiredAdapter
from lorakeet_operator.reconciler import Memory, Reconciler

CRDS = ResourceKind("apiextensions.k8s.io", "v1", "customresourcedefinitions")
RETRY_SECONDS = 1.0

log = logging.getLogger(__name__)

# A first plan that missed a ready agent would move all its pins.
AGENT_WAIT_SECONDS = 10.0


@dataclass(frozen=True)
class Installation:
    identity: str
    """The operator's own pod."""
    namespace: str
    selector: str
    lease: str
    secret: str | None
    resync_seconds: float
    reads_secrets: bool = False
    """Whether it may list the Secrets that are labelled for sources, in every namespace."""
    overrides: str | None = None
    """The ConfigMap that keeps them."""


async def read_installation_id(api: Api) -> str:
    """The CRD's uid, which lasts exactly as long as the Adapters do. It tries until it has it."""
    outage = OutageLog(log, "reading the CRD")
    while True:
        try:
            crd = await api.call("GET", CRDS.path(None, f"adapters.{GROUP}"))
        except Unreachable as error:
            outage.begins(error)
            await asyncio.sleep(RETRY_SECONDS)
        else:
            outage.ends()
            return str(crd["metadata"]["uid"])


class Leader:
    def __init__(
        self,
        settings: Settings,
        installation: Installation,
        term: int,
        api: Api,
        client: AgentClient,
        store: RedisCatalog,
        port: int,
    ) -> None:
        self._pools = settings.pools
        self._resync_seconds = installation.resync_seconds
        self._identity = installation.identity
        self._port = port
        self._api = api
        self._store = store
        self._wishes: dict[str, DesiredAdapter] = {}
        self._saved_candidates: dict[str, tuple[str, ...]] = {}
        self.is_planning = False
        self._pods_changed = asyncio.Event()
        self._adapters = Mirror(parse_adapter, self._on_adapter)
        self._pods = Mirror(parse_pod, lambda _: self._pods_changed.set())
        self._followers: list[Follower[Any]] = [
            Follower(api, ADAPTERS, self._adapters, None),
            Follower(api, PODS, self._pods, installation.namespace, installation.selector),
        ]
        self._zones = Zones(api)
        self._publisher = CatalogPublisher(store)
        self._events = Events(api, installation.identity)
        if installation.reads_secrets and settings.auth.require_keys is None:
            # A new leader cannot tell whether the last key was revoked or there never was one.
            auth = settings.auth.model_copy(update={"require_keys": True})
            settings = settings.model_copy(update={"auth": auth})
        overrides = OverrideMap(api, installation.namespace, installation.overrides)
        self.reconciler = Reconciler(
            settings, client, term, self._publisher.publish, overrides, home=installation.namespace
        )
        self._secrets = Mirror(read_secret, self._on_secret)
        self._keys = Mirror(api_keys.read_keys, self._on_keys)
        if installation.reads_secrets:
            self._followers.append(Follower(api, SECRETS, self._secrets, None, SELECTOR))
        if installation.reads_secrets and settings.auth.require_keys is not False:
            self._followers.append(Follower(api, SECRETS, self._keys, None, api_keys.SELECTOR))
        self._statuses = StatusWriter(
            api, self._adapters, self.reconciler, self._publisher, self._events
        )
        self.reconciler.failing |= {
            "publish_catalog": lambda: self._publisher.is_failing,
            "reach_routers": lambda: self.reconciler.routers_behind,
            "write_status": lambda: self._statuses.is_failing,
        }

    @property
    def stalled_seconds(self) -> float:
        """Since it last both listed everything and planned."""
        listed = (follower.listed_at for follower in self._followers)
        return time.monotonic() - min(self.reconciler.planned_at, *listed)

    async def run(self) -> None:
        reconciler = self.reconciler
        async with asyncio.TaskGroup() as tasks:
            for follower in self._followers:
                await follower.resync()
                tasks.create_task(follower.run(self._resync_seconds))
            while not await reconciler.overrides.refresh():  # noqa: ASYNC110
                await asyncio.sleep(RETRY_SECONDS)
            if reconciler.settings.sources.archive_uri:
                reconciler.installation = await read_installation_id(self._api)
            tasks.create_task(reconciler.run())
            await self._pass_pods_on()
            tasks.create_task(self._follow_pods())
            with suppress(TimeoutError):
                async with asyncio.timeout(AGENT_WAIT_SECONDS):
                    ready = [pod.address for pod in self._agents() if pod.is_ready]
                    await reconciler.wait_until_up(ready)
            published = await self._last_published()
            records = {
                name: with_last_switch(restore_record(adapter), published.get(name))
                for name, adapter in self._adapters.objects.items()
            }
            reconciler.restore(Memory(records))
            self.is_planning = True
            self._pass_wishes_on()
            tasks.create_task(self._statuses.run())
            tasks.create_task(self._events.run())
            await self._publisher.run(
                lambda: reconciler.agent_sync.delivered, reconciler.set_routers_behind
            )

    async def _last_published(self) -> dict[str, CatalogEntry]:
        """It is read only if a switch may be unsaved. Leading does not wait for Redis to return."""
        if self._saved_candidates:
            with suppress(Unreachable, ProtocolError):
                if catalog := await self._store.newest():
                    return catalog.adapters
        return {}

    def _on_adapter(self, name: str) -> None:
        before = self._wishes.get(name), self._saved_candidates.pop(name, None)
        if (adapter := self._adapters.objects.get(name)) is None:
            del self._wishes[name]
        else:
            if adapter.wish != before[0]:
                self._wishes[name] = adapter.wish
            if digests := adapter.status.candidate_digests:
                self._saved_candidates[name] = digests
        self._statuses.check(name)
        if self.is_planning and before != (
            self._wishes.get(name),
            self._saved_candidates.get(name),
        ):
            self._pass_wishes_on()

    def _on_secret(self, _: str) -> None:
        self.reconciler.set_secrets(self._secrets.objects)

    def _on_keys(self, _: str) -> None:
        self.reconciler.set_keys(self._keys.objects)

    def _pass_wishes_on(self) -> None:
        self.reconciler.set_wishes(self._wishes, saved_candidates=self._saved_candidates)

    def _agents(self) -> list[Pod]:
        pods = (pod for _, pod in sorted(self._pods.objects.items()))
        return [pod for pod in pods if pod.component == "agent" and pod.pool in self._pools]

    async def _follow_pods(self) -> None:
        while True:
            await wait_for_event(self._pods_changed, self._resync_seconds)
            await self._pass_pods_on()

    async def _pass_pods_on(self) -> None:
        pods = {pod.name: pod for pod in self._pods.objects.values()}
        routers = [pod for pod in pods.values() if pod.component == "router" and pod.is_ready]
        self._publisher.set_routers(pod.name for pod in routers if not pod.is_stopping)
        own = pods.get(self._identity)
        self.reconciler.set_addresses(
            http_url(own.ip, self._port) if own and own.ip else "",
            {pod.name: http_url(pod.ip, ADMIN_PORT) for pod in routers},
        )
        agents = self._agents()
        sites = await self._zones.sites_of(agents)
        self.reconciler.set_agents((pod.address for pod in agents), sites)
