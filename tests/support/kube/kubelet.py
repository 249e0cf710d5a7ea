"""Stands in for every node's kubelet. Each pod gets a loopback address, and its real ports."""

import collections
import contextlib
import itertools
import json
import threading
import time

import httpx

from support.kube.pod import Pod
from support.kube.provisioner import Provisioner
from support.ports import loopback_network

# A Service still sends to a pod for a moment after it has begun to stop.
UNLISTING_SECONDS = 2


class Kubelet:
    """Runs every scheduled pod. `history` has all that it has ever started, in order."""

    # The layers of values that every release on this kubelet starts from.
    values = ()

    def __init__(self, plane, folder):
        self.plane = plane
        self.folder = folder
        self.history = []
        self.secrets = {}
        """The data of each Secret, by namespace and name. A kubelet watches them too."""
        self._pods = {}
        addresses = itertools.cycle(f"{loopback_network()}.1.{n}" for n in range(1, 255))
        self._new_address = addresses.__next__
        self._services = collections.defaultdict(self._new_address)
        self._lock = threading.RLock()
        self._is_closed = False
        self._provisioner = Provisioner(plane, folder)

    def __enter__(self):
        for arguments in (
            ("/api/v1/pods", self._on_pods, self._on_pod),
            ("/api/v1/secrets", self._on_secrets, self._on_secret),
        ):
            threading.Thread(target=self._follow, args=arguments, daemon=True).start()
        self._provisioner.__enter__()
        return self

    def __exit__(self, *failure):
        self._provisioner.__exit__()
        with self._lock:
            self._is_closed = True
        for pod in self.history:
            pod.is_gone = True
        for pod in self.history:
            pod.thread.join()

    def pods(self, component=None):
        label = "app.kubernetes.io/component"
        live = [pod for pod in list(self.history) if not pod.is_gone]
        chosen = [pod for pod in live if component in (None, pod.labels.get(label))]
        return sorted(chosen, key=lambda pod: pod.name)

    def service(self):
        """Return what a client of the routers' Service connects to."""
        return next(pod for pod in self.pods("router") if pod.ready)

    def endpoints(self):
        """Return the routers to which their Service would send a new connection."""

        def is_listed(pod):
            if pod.stopping_since:
                return time.monotonic() - pod.stopping_since < UNLISTING_SECONDS
            return pod.ready

        return list(filter(is_listed, self.pods("router")))

    def service_addresses(self, namespace):
        with self._lock:
            return {name: self._services[name] for name in self._selectors(namespace)}

    def _selectors(self, namespace):
        services = self.plane.get(f"/api/v1/namespaces/{namespace}/services")["items"]
        return {s["metadata"]["name"]: s["spec"].get("selector", {}) for s in services}

    def _address_for(self, metadata):
        """Choose a pod's address. There is no kube-proxy, so a Service's goes to its first pod."""
        taken = {pod.ip for pod in self.pods() if pod.exit_code is None}
        for name, selector in self._selectors(metadata["namespace"]).items():
            if selector.items() <= metadata["labels"].items() and self._services[name] not in taken:
                return self._services[name]
        return self._new_address()

    def _new_pod(self, body):
        return Pod(self, body, self._address_for(body["metadata"]))

    def _follow(self, path, on_listing, on_event):
        while not self._is_closed:
            with contextlib.suppress(httpx.HTTPError):
                listing = self.plane.http.get(path).raise_for_status().json()
                on_listing(listing["items"])
                query = {"watch": "1", "resourceVersion": listing["metadata"]["resourceVersion"]}
                with self.plane.http.stream("GET", path, params=query) as response:
                    for event in map(json.loads, response.raise_for_status().iter_lines()):
                        if event["type"] != "ERROR":
                            on_event(event["type"], event["object"])
            time.sleep(0.1)

    def _on_secrets(self, bodies):
        self.secrets = {_name_of(body): body.get("data", {}) for body in bodies}

    def _on_secret(self, kind, body):
        if kind == "DELETED":
            self.secrets.pop(_name_of(body), None)
        else:
            self.secrets[_name_of(body)] = body.get("data", {})

    def _on_pods(self, bodies):
        for uid in self._pods.keys() - {body["metadata"]["uid"] for body in bodies}:
            self._pods.pop(uid).is_gone = True
        for body in bodies:
            self._on_pod("ADDED", body)

    def _on_pod(self, kind, body):
        uid = body["metadata"]["uid"]
        with self._lock:
            if uid in self._pods:
                self._pods[uid].body = body
                if kind == "DELETED":
                    self._pods.pop(uid).is_gone = True
            elif kind != "DELETED" and body["spec"].get("nodeName") and not self._is_closed:
                pod = self._new_pod(body)
                self._pods[uid] = pod
                self.history.append(pod)
                pod.thread.start()


def _name_of(body):
    return body["metadata"]["namespace"], body["metadata"]["name"]
