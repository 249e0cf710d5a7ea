"""One pod's life as a local process: start, probe, restart, and stop when it is deleted."""

import contextlib
import http.client
import signal
import socket
import subprocess
import threading
import time

import httpx

from support.kube.container import Container, MissingObject

TICK_SECONDS = 0.1


class Pod:
    """A running pod, which a thread keeps in step with its object, `body`."""

    def __init__(self, kubelet, body, ip):
        self.body = body
        self.ip = ip
        self.name = body["metadata"]["name"]
        self.labels = body["metadata"].get("labels", {})
        self.process = None
        self.ready = False
        self.restarts = 0
        self.is_held_down = False
        self.is_gone = False
        self.stopping_since = None
        self.exit_code = None
        self._kubelet = kubelet
        self._plane = kubelet.plane
        self._path = f"/api/v1/namespaces/{body['metadata']['namespace']}/pods/{self.name}"
        self._folder = kubelet.folder / f"{self.name}-{body['metadata']['uid'][:8]}"
        self._folder.mkdir()
        self._log = self._folder / "log"
        self._log.touch()
        (self._spec,) = body["spec"]["containers"]
        self._reported = None
        self._ending = None
        self.mounts = {}
        self.thread = threading.Thread(target=self._run, daemon=True)

    @property
    def output(self):
        return self._log.read_text()

    @property
    def store(self):
        return self.mounts["/mnt/store"]

    def kill(self, *, hold_down=False):
        """Kill the process. With `hold_down`, it restarts only once `is_held_down` is cleared."""
        self.is_held_down = hold_down
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def passes(self, kind):
        """Return whether the pod passes its `startup`, `readiness` or `liveness` probe."""
        probe = self._spec[f"{kind}Probe"]
        target = probe.get("httpGet") or probe["tcpSocket"]
        ports = {port["name"]: port["containerPort"] for port in self._spec["ports"]}
        address = (self.ip, ports[target["port"]])
        seconds = probe["timeoutSeconds"]
        with contextlib.suppress(OSError, http.client.HTTPException):
            if "tcpSocket" in probe:
                socket.create_connection(address, seconds).close()
                return True
            with contextlib.closing(http.client.HTTPConnection(*address, seconds)) as connection:
                connection.request("GET", target["path"])
                return connection.getresponse().status == 200
        return False

    def _run(self):
        try:
            while not self.is_gone:
                # The API server may be down, and a Secret may not be filled in yet.
                with contextlib.suppress(MissingObject, httpx.TransportError):
                    self._tick()
                time.sleep(TICK_SECONDS)
        finally:
            self.ready = False
            if self.process:
                self.kill()

    def _tick(self):
        is_running = self.process is not None and self.process.poll() is None
        if grace := self.body["metadata"].get("deletionGracePeriodSeconds"):
            if not is_running:
                self._finish()
                return
            if self.stopping_since is None:
                self.stopping_since = time.monotonic()
                self.process.send_signal(signal.SIGTERM)
            elif time.monotonic() - self.stopping_since > grace:
                self.kill()
        if is_running:
            self._probe()
        else:
            self.ready = False
            if not self.is_held_down:
                self._start()
        self._report()

    def _start(self):
        services = self._kubelet.service_addresses(self.body["metadata"]["namespace"])
        container = Container(self._plane, self.body, self.ip, self._folder, services)
        command, environment = container.prepare()
        self.mounts = container.mounts
        if self.process:
            self.restarts += 1
            # The chart's containers have the terminationMessagePolicy FallbackToLogsOnError.
            self._ending = {
                "exitCode": abs(self.process.returncode),
                "message": self.output[-2048:],
            }
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                command, env=environment, cwd=self._folder, stdout=log, stderr=log
            )
        self._has_started = "startupProbe" not in self._spec
        self._next_probe = 0

    def _probe(self):
        """Probe more often than a kubelet does, so that tests wait less."""
        if time.monotonic() >= self._next_probe:
            self._has_started = self._has_started or self.passes("startup")
            self.ready = self._has_started and self.passes("readiness")
            self._next_probe = time.monotonic() + (1 if self.ready else TICK_SECONDS)

    def _report(self):
        ready = self.ready
        if self._reported != (state := (ready, self.restarts)):
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            conditions = [{"type": "Ready", "status": str(ready), "lastTransitionTime": now}]
            status = {"phase": "Running", "podIP": self.ip, "conditions": conditions}
            container = {"name": self._spec["name"], "image": self._spec["image"], "ready": ready}
            status["containerStatuses"] = [container | {"lastState": {"terminated": self._ending}}]
            response = self._plane.http.patch(
                f"{self._path}/status",
                json={"metadata": {"uid": self.body["metadata"]["uid"]}, "status": status},
                headers={"Content-Type": "application/strategic-merge-patch+json"},
            )
            self._reported = state if response.is_success else None

    def _finish(self):
        """Remove the object of a deleted pod whose process has ended."""
        self.ready = False
        if self.process:
            self.exit_code = self.process.returncode
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.body["metadata"]["uid"]}}
        self._plane.http.request("DELETE", self._path, json=options)
