"""Reads agents and routers from their Pods, and agents' zones from their Nodes."""

import asyncio
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import msgspec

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
MAX_CAUSE = 500
# A container that waits for any other reason is not just on its way.
_PASSING_WAITS = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")
_CRITICAL_TEXT = re.compile(r"\S+ \S+ CRITICAL (.+)")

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
    failure: str = ""
    """Why it is not ready, if one of its containers has failed."""

    @property
    def address(self) -> AgentAddress:
        return AgentAddress(self.name, self.pool, http_url(self.ip, AGENT_PORT) if self.ip else "")


class _LogLine(msgspec.Struct):
    level: str
    message: str


def parse_pod(body: Json) -> Pod:
    metadata = body["metadata"]
    status = body.get("status", {})
    labels = metadata.get("labels", {})
    conditions = {c["type"]: c["status"] for c in status.get("conditions") or ()}
    # A pod that has ended still shows its address, which another may have by now.
    has_ended = status.get("phase") in ("Succeeded", "Failed")
    # vLLM is an init container. It comes first, since its agent fails when it does.
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    return Pod(
        name=metadata["name"],
        component="" if has_ended else labels.get(COMPONENT_LABEL, ""),
        pool=labels.get(POOL_LABEL, ""),
        node=body["spec"].get("nodeName", ""),
        ip=status.get("podIP", ""),
        is_ready=conditions.get("Ready") == "True",
        is_stopping="deletionTimestamp" in metadata,
        failure=next(filter(None, map(_failure_of, containers)), ""),
    )


def start_failures(agents: Iterable[Pod]) -> dict[str, str]:
    """Return, for each pool with an agent that keeps failing, the cause of the first such."""
    causes: dict[str, str] = {}
    for pod in agents:
        if pod.failure and not pod.is_stopping:
            causes.setdefault(pod.pool, f"{pod.name} {pod.failure}")
    return causes


def _failure_of(container: Json) -> str:
    if container.get("ready"):
        return ""
    name = container["name"]
    state = container.get("state", {})
    reason = state.get("waiting", {}).get("reason")
    if reason and reason not in _PASSING_WAITS:
        return f"cannot start its container {name}: {reason}"
    ending = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if not ending or not ending["exitCode"]:
        return ""
    if ending.get("reason") == "OOMKilled":
        return f"ran out of memory in its container {name}: raise that container's limit"
    if cause := _last_words(ending.get("message", "")):
        return f"has failed: {cause[:MAX_CAUSE]}"
    return f"has failed with code {ending['exitCode']}: see the log of its container {name}"


def _last_words(log_tail: str) -> str:
    """Return the cause that an agent logged as it exited, which the kubelet has put in its Pod.

    Every tenant will read it, and the rest of the log may name other tenants' adapters.
    """
    for line in reversed(log_tail.splitlines()):
        if found := _CRITICAL_TEXT.fullmatch(line):
            return found[1]
        with suppress(msgspec.DecodeError):
            entry = msgspec.json.decode(line, type=_LogLine)
            if entry.level == "critical":
                return entry.message
    return ""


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
