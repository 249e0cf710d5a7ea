"""The guest as a node, behind the interface that the cluster tests have to pods as processes."""

import contextlib
import itertools
import threading
import time
from types import SimpleNamespace

import httpx

from support.cluster import eventually
from support.guest.machine import HOST, NODE, REGISTRY, Machine, make_network
from support.guest.registry import registry
from support.kube.control_plane import ControlPlane
from support.kube.kubelet import Kubelet
from support.kube.provisioner import Provisioner
from support.kube.release import NAME, NAMESPACE

# The guest has two slow cores and no GPU. Agents that are starting get the least of them, and
# compile no kernels unless a test asks.
SLOW_NODE = {
    "agent": {
        "gpus": 0,
        "resources": {"requests": {"cpu": "100m", "memory": "2Gi"}, "limits": {"memory": "2Gi"}},
    },
    "pools": {"default": {"kernels": "torch"}},
    "router": {"replicas": 1, "resources": {"requests": {"cpu": "250m"}}},
    "operator": {"replicas": 1, "resources": {"requests": {"cpu": "200m"}}},
    "redis": {"resources": {"requests": {"cpu": "300m"}}},
}


def images(prefix=""):
    """Return the chart's values for the built images. A tag stays while its image changes."""

    def image(name):
        return {"image": {"repository": f"{REGISTRY}/{name}", "pullPolicy": "Always"}}

    return image(f"{prefix}lorakeet") | {
        "agent": image(f"{prefix}lorakeet-agent"),
        "redis": image("base"),
    }


class GuestPlane(ControlPlane):
    """A control plane whose one node is the guest, which sees the folders beside `folder`."""

    address = HOST
    zones = ()

    def __init__(self, folder):
        make_network()
        super().__init__(folder)
        self._machine = Machine(folder)
        self._parts = contextlib.ExitStack()

    def _start(self):
        super()._start()
        self._parts.enter_context(registry())
        self._parts.enter_context(self._machine)
        eventually(self._has_node, 300, interval=1)
        # The controller that would lift `not-ready` is off, since a slow guest would look dead.
        self.patch(f"/api/v1/nodes/{NODE}", {"spec": {"taints": None}})

    def __exit__(self, *failure):
        with contextlib.closing(self._parts):
            super().__exit__(*failure)

    def _has_node(self):
        self._machine.keep_booting()
        node = self.get(f"/api/v1/nodes/{NODE}")
        return node and is_ready(node)


def is_ready(body):
    conditions = body["status"].get("conditions", [])
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)


class GuestPod:
    """What the API server says of a pod, with a thread that keeps its log."""

    def __init__(self, kubelet, body):
        self.body = body
        self.name = body["metadata"]["name"]
        self.labels = body["metadata"].get("labels", {})
        self.is_gone = False
        self._plane = kubelet.plane
        self._log = kubelet.folder / f"{self.name}-{body['metadata']['uid'][:8]}.log"
        self._log.touch()
        self.thread = threading.Thread(target=self._keep_log, daemon=True)

    @property
    def ip(self):
        return self.body["status"].get("podIP")

    @property
    def ready(self):
        return is_ready(self.body)

    @property
    def stopping_since(self):
        return self.body["metadata"].get("deletionTimestamp")

    @property
    def restarts(self):
        return self._container.get("restartCount", 0)

    @property
    def exit_code(self):
        return self._container.get("state", {}).get("terminated", {}).get("exitCode")

    @property
    def events(self):
        selector = f"involvedObject.uid={self.body['metadata']['uid']}"
        return self._plane.get("/api/v1/events", fieldSelector=selector)["items"]

    @property
    def warnings(self):
        """Say why a container could not be made, as for a Secret that lacks a key."""
        return [event["message"] for event in self.events if event["reason"] == "Failed"]

    @property
    def output(self):
        return self._log.read_text()

    @property
    def _container(self):
        return self.body["status"].get("containerStatuses", [{}])[0]

    def run(self, *command):
        return self._plane.kubectl("exec", "-n", NAMESPACE, self.name, "--", *command)

    def _keep_log(self):
        path = f"/api/v1/namespaces/{self.body['metadata']['namespace']}/pods/{self.name}/log"
        followed = None
        while not self.is_gone:
            if (container := self._container.get("containerID")) != followed:
                with (
                    contextlib.suppress(httpx.HTTPError),
                    self._plane.http.stream("GET", f"{path}?follow=true", timeout=None) as lines,
                    self._log.open("ab", buffering=0) as log,
                ):
                    log.writelines(lines.raise_for_status().iter_bytes())
                    followed = container
            time.sleep(0.5)


class GuestProvisioner(Provisioner):
    """Gives each claim a folder of the guest's disk. Unlike a hostPath, it gets the fsGroup."""

    _numbers = itertools.count()

    def _source(self, name):
        here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE]}
        return {
            "local": {"path": f"/var/claims/{next(self._numbers)}"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        }


class GuestKubelet(Kubelet):
    """Follows the pods that the real kubelet runs."""

    values = (images(), SLOW_NODE)

    def __init__(self, plane, folder):
        super().__init__(plane, folder)
        self._provisioner = GuestProvisioner(plane, folder)

    def __exit__(self, *failure):
        self._provisioner.__exit__()
        self._is_closed = True

    def service(self):
        service = self.plane.get(f"/api/v1/namespaces/{NAMESPACE}/services/{NAME}")
        return SimpleNamespace(ip=service["spec"]["clusterIP"])

    def endpoints(self):
        """Return the Service alone, since kube-proxy spreads its connections."""
        return [self.service()]

    def _new_pod(self, body):
        return GuestPod(self, body)
