"""Reads agents and routers from their Pods, and agents' zones from their Nodes."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass

from lorakeet_core.errors import Unreachable
from lorakeet_core.names import AGENT_PORT, http_url
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_core.types import Json
from lorakeet_operator.kube.client import NODES, Api
from lorakeet_operator.planner.model import Site

COMPONENT_LABEL = "app.kubernetes.io/component"
POOL_LABEL = "lorakeet.dev/pool"
ZONE_LABEL = "topology.kubernetes.io/zone"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pod:
    name: str
    component: str
    pool: str
    node: str
    ip: str
    is_ready: bool
    is_stopping: bool

    @property
    def address(self) -> AgentAddress:
        return AgentAddress(self.name, self.pool, http_url(self.ip, AGENT_PORT) if self.ip else "")


def parse_pod(body: Json) -> Pod:
    metadata = body["metadata"]
    status = body.get("status", {})
    labels = metadata.get("labels", {})
    conditions = {c["type"]: c["status"] for c in status.get("conditions") or ()}
    # A pod that has ended still shows its address, which another may have by now.
    has_ended = status.get("phase") in ("Succeeded", "Failed")
    return Pod(
        name=metadata["name"],
        component="" if has_ended else labels.get(COMPONENT_LABEL, ""),
        pool=labels.get(POOL_LABEL, ""),
        node=body["spec"].get("nodeName", ""),
        ip=status.get("podIP", ""),
        is_ready=conditions.get("Ready") == "True",
        is_stopping="deletionTimestamp" in metadata,
    )


class NodeZones:
    """Reads each agent's Node once. Watching Nodes would cost far more, and a zone stays put."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._zones: dict[str, str] = {}
        self._outage = OutageLog(log, "reading a Node's zone")

    async def sites_of(self, pods: Iterable[Pod]) -> dict[str, Site]:
        nodes = {pod.name: pod.node for pod in pods if pod.node}
        wanted = set(nodes.values())
        self._zones = {node: zone for node, zone in self._zones.items() if node in wanted}
        await asyncio.gather(*map(self._read, wanted - self._zones.keys()))
        return {name: Site(node, self._zones.get(node, "")) for name, node in nodes.items()}

    async def _read(self, node: str) -> None:
        try:
            body = await self._api.get(NODES.path(None, node))
        except Unreachable as error:
            self._outage.begins(error)
            return
        self._outage.ends()
        if body:
            self._zones[node] = body["metadata"].get("labels", {}).get(ZONE_LABEL, "")
