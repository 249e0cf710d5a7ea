"""One term as the leader: informers feed the reconciler, whose statuses and catalog go out."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass

from lorakeet_core.catalog.api_keys import API_KEY, KeySecret, read_keys
from lorakeet_core.catalog.redis import RedisCatalog
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.config.secrets import LABEL, SOURCE, Secret, read_secret
from lorakeet_core.config.settings import Settings
from lorakeet_core.errors import ProtocolError, Unreachable
from lorakeet_core.names import ADMIN_PORT, http_url
from lorakeet_core.protocol.adapter import GROUP
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.runtime.tasks import wait_for_event
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_core.types import Json
from lorakeet_operator.kube.catalog_publisher import CatalogPublisher
from lorakeet_operator.kube.client import ADAPTERS, CRDS, PODS, RETRY_SECONDS, SECRETS, Api, retry
from lorakeet_operator.kube.events import EventRecorder
from lorakeet_operator.kube.informer import Cache, Informer, run_informers
from lorakeet_operator.kube.mislabelled import report_mislabelled
from lorakeet_operator.kube.override_store import ConfigMapEntry
from lorakeet_operator.kube.pods import NodeZones, Pod, parse_pod, start_failures
from lorakeet_operator.kube.status import parse_adapter, restore_record, with_last_switch
from lorakeet_operator.kube.status_writer import StatusWriter
from lorakeet_operator.overrides import SavedOverrides
from lorakeet_operator.purges import SavedPurges
from lorakeet_operator.reconciler import OperatorState, Reconciler

# The first plan waits this long for ready agents, since it would move the pins of one it missed.
AGENT_WAIT_SECONDS = 10.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Installation:
    """The names of one installation's objects, and how the operator reads them."""

    identity: str
    """The name of the operator's own pod."""
    namespace: str
    selector: str
    lease: str
    secret: str | None
    resync_seconds: float
    reads_secrets: bool = False
    """Whether the operator may read labelled Secrets in every namespace."""
    overrides: str | None = None
    """The name of the ConfigMap that stores the overrides and the purges."""


class Leader:
    """Everything that runs only while this operator holds the Lease."""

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
        namespace = installation.namespace
        if installation.reads_secrets and settings.auth.require_keys is None:
            # A new leader cannot tell whether the last key was revoked or there never was one.
            auth = settings.auth.model_copy(update={"require_keys": True})
            settings = settings.model_copy(update={"auth": auth})
        self._installation = installation
        self._api = api
        self._store = store
        self._port = port
        self._zones = NodeZones(api)
        self._saved_candidates: dict[str, tuple[str, ...]] = {}
        self._pods_changed = asyncio.Event()

        self._adapters = Cache(parse_adapter, self._on_adapter)
        self._secrets = Cache(_parse_secret, self._on_secret)
        self._pods = Cache(parse_pod, lambda _: self._pods_changed.set())
        self._pod_informer = Informer(api, PODS, self._pods, installation.selector, namespace)
        self._cluster_informers = [Informer(api, ADAPTERS, self._adapters)]
        if installation.reads_secrets:
            uses = f"{SOURCE},{API_KEY}" if settings.auth.require_keys else SOURCE
            secret_informer = Informer(api, SECRETS, self._secrets, f"{LABEL} in ({uses})")
            self._cluster_informers.append(secret_informer)
        self._informers = [*self._cluster_informers, self._pod_informer]

        self._publisher = CatalogPublisher(store)
        config_map = api, namespace, installation.overrides
        overrides = ConfigMapEntry(*config_map, "overrides.json", SavedOverrides)
        purges = ConfigMapEntry(*config_map, "purges.json", SavedPurges)
        self.reconciler = Reconciler(
            settings,
            client,
            term,
            self._publisher.publish,
            overrides,
            namespace=namespace,
            purges=purges,
        )
        self._inputs = self.reconciler.inputs
        self._inputs.saved_candidates = self._saved_candidates
        self._inputs.reads_keys = installation.reads_secrets
        self.reconciler.purging.router_stamps = self._router_stamps
        self._events = EventRecorder(api, installation.identity)
        self._statuses = StatusWriter(
            api, self._adapters, self.reconciler, self._publisher, self._events
        )
        self.reconciler.failing |= {
            "publish_catalog": lambda: self._publisher.is_failing,
            "reach_routers": lambda: self._inputs.routers_behind,
            "write_status": lambda: self._statuses.is_failing,
        }

    @property
    def stalled_seconds(self) -> float:
        """The time since the leader last both listed every kind and planned."""
        listed = (informer.listed_at for informer in self._informers)
        return time.monotonic() - min(self.reconciler.planned_at, *listed)

    async def run(self) -> None:
        reconciler = self.reconciler
        async with asyncio.TaskGroup() as tasks:
            for informer in self._informers:
                await informer.resync()
            # Pods need a watch of their own, since RBAC allows them in one namespace only.
            for informers in (self._cluster_informers, [self._pod_informer]):
                tasks.create_task(run_informers(informers, self._installation.resync_seconds))
            for saved in (reconciler.overrides, reconciler.purges):
                while not await saved.refresh():  # noqa: ASYNC110
                    await asyncio.sleep(RETRY_SECONDS)
            installation_id = await self._installation_id()
            tasks.create_task(reconciler.run())
            await self._sync_pods()
            tasks.create_task(self._keep_syncing_pods())
            with suppress(TimeoutError):
                async with asyncio.timeout(AGENT_WAIT_SECONDS):
                    ready = [pod.address for pod in self._agent_pods() if pod.is_ready]
                    await reconciler.wait_until_up(ready)
            await self._restore(installation_id)
            self._inputs.has_synced = True
            reconciler.enqueue()
            tasks.create_task(self._statuses.run())
            tasks.create_task(self._events.run())
            if self._installation.reads_secrets:
                period = self._installation.resync_seconds
                tasks.create_task(report_mislabelled(self._api, reconciler, period))
            await self._publisher.run(lambda: reconciler.agent_sync.delivered, self._on_routers)

    async def _installation_id(self) -> str:
        """Return the id for the archive: the CRD's uid, which lasts as long as the Adapters do."""
        if not self.reconciler.settings.sources.archive_uri:
            return ""
        path = CRDS.path(None, f"adapters.{GROUP}")
        crd = await retry(lambda: self._api.call("GET", path), OutageLog(log, "reading the CRD"))
        return str(crd["metadata"]["uid"])

    async def _restore(self, installation_id: str) -> None:
        """Give the reconciler the last leader's records, from the Adapters' statuses."""
        published = {}
        # The last catalog shows whether a candidate took over. Leading does not wait for Redis.
        if self._saved_candidates:
            with suppress(Unreachable, ProtocolError):
                if catalog := await self._store.newest():
                    published = catalog.adapters
        records = {
            name: with_last_switch(restore_record(adapter), published.get(name))
            for name, adapter in self._adapters.objects.items()
        }
        self.reconciler.restore(OperatorState(records, installation=installation_id))

    def _on_adapter(self, name: str) -> None:
        adapters = self._inputs.adapters
        before = adapters.get(name), self._saved_candidates.pop(name, None)
        if (adapter := self._adapters.objects.get(name)) is None:
            del adapters[name]
        else:
            # An equal spec keeps its identity, which the planner compares first.
            if adapter.desired != adapters.get(name):
                adapters[name] = adapter.desired
            if digests := adapter.status.candidate_digests:
                self._saved_candidates[name] = digests
        self._statuses.enqueue(name)
        if before != (adapters.get(name), self._saved_candidates.get(name)):
            self.reconciler.enqueue()

    def _on_secret(self, name: str) -> None:
        self._inputs.secrets.pop(name, None)
        self._inputs.keys.pop(name, None)
        credentials, keys = self._secrets.objects.get(name, (None, None))
        if credentials is not None:
            self._inputs.secrets[name] = credentials
        if keys is not None:
            self._inputs.keys[name] = keys
        self.reconciler.enqueue()

    def _on_routers(self, are_behind: bool) -> None:
        if are_behind != self._inputs.routers_behind:
            self._inputs.routers_behind = are_behind
            self.reconciler.enqueue()

    async def _keep_syncing_pods(self) -> None:
        while True:
            await wait_for_event(self._pods_changed, self._installation.resync_seconds)
            await self._sync_pods()

    async def _sync_pods(self) -> None:
        pods = {pod.name: pod for pod in self._pods.objects.values()}
        routers = [pod for pod in pods.values() if pod.component == "router" and pod.is_ready]
        self._publisher.set_routers(pod.name for pod in routers if not pod.is_stopping)
        own = pods.get(self._installation.identity)
        self._inputs.operator_url = http_url(own.ip, self._port) if own and own.ip else ""
        self._inputs.routers = {pod.name: http_url(pod.ip, ADMIN_PORT) for pod in routers}
        self.reconciler.enqueue()
        agents = self._agent_pods()
        self._inputs.start_failures = start_failures(agents)
        self._inputs.sites = await self._zones.sites_of(agents)
        self.reconciler.set_agents(pod.address for pod in agents)

    def _router_stamps(self) -> dict[str, Stamp]:
        receipts = self._publisher.receipts
        return {name: receipts.get(name, Stamp()) for name in self._inputs.routers}

    def _agent_pods(self) -> list[Pod]:
        pools = self.reconciler.settings.pools
        pods = (pod for _, pod in sorted(self._pods.objects.items()))
        return [pod for pod in pods if pod.component == "agent" and pod.pool in pools]


def _parse_secret(body: Json) -> tuple[Secret | None, KeySecret | None]:
    """Return a Secret's credentials for sources or its API keys, as its label says."""
    use = body["metadata"].get("labels", {}).get(LABEL)
    return read_secret(body) if use == SOURCE else None, read_keys(body) if use == API_KEY else None
