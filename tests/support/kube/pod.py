"""One pod's life as a local process: start, probe, restart, and stop when it is deleted."""

import contextlib
import http.client
import signal
import socket
import ssl
import subprocess
import threading
import time

import httpx

from support.kube.container import Container, MissingKey, MissingObject

TICK_SECONDS = 0.1
# A kubelet's probes do not check certificates.
UNCHECKED = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
UNCHECKED.check_hostname = False
UNCHECKED.verify_mode = ssl.CERT_NONE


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
        self.is_behind = False
        """While this is set, its mounted Secrets stay as they are, as between a kubelet's syncs."""
        self.warnings = set()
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
        self._to_init = list(body["spec"].get("initContainers", []))
        self._container = None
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
        seconds = probe["timeoutSeconds"]
        if "exec" in probe:
            return self._succeeds(probe["exec"]["command"], seconds)
        target = probe.get("httpGet") or probe["tcpSocket"]
        ports = {port["name"]: port["containerPort"] for port in self._spec["ports"]}
        address = (self.ip, ports[target["port"]])
        with contextlib.suppress(OSError, http.client.HTTPException):
            if "tcpSocket" in probe:
                socket.create_connection(address, seconds).close()
                return True
            if target["scheme"] == "HTTPS":
                connection = http.client.HTTPSConnection(
                    *address, timeout=seconds, context=UNCHECKED
                )
            else:
                connection = http.client.HTTPConnection(*address, seconds)
            with contextlib.closing(connection):
                connection.request("GET", target["path"])
                return connection.getresponse().status == 200
        return False

    def _succeeds(self, words, seconds):
        container = self._container
        with contextlib.suppress(subprocess.TimeoutExpired):
            command = container.local_command(words)
            options = {"env": container.environment, "capture_output": True, "timeout": seconds}
            return subprocess.run(command, **options).returncode == 0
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
            self._sync_secrets()
            self._probe()
        else:
            self.ready = False
            if not self.is_held_down:
                self._start()
        self._report()

    def _start(self):
        while self._to_init:
            if not self._run_to_its_end(self._to_init[0]):
                return
            del self._to_init[0]
        process = self._spawn(self._spec)
        self.mounts = self._container.mounts
        if self.process:
            self.restarts += 1
            # The chart's containers have the terminationMessagePolicy FallbackToLogsOnError.
            self._ending = {
                "exitCode": abs(self.process.returncode),
                "message": self.output[-2048:],
            }
        self.process = process
        self._has_started = "startupProbe" not in self._spec
        self._next_probe = 0

    def _spawn(self, spec):
        container = Container(self._kubelet, self.body, spec, self.ip, self._folder)
        try:
            command = container.prepare()
        except MissingKey as warning:
            self.warnings.add(str(warning))
            raise
        self._container = container
        with self._log.open("a") as log:
            return subprocess.Popen(
                command, env=container.environment, cwd=self._folder, stdout=log, stderr=log
            )

    def _run_to_its_end(self, spec):
        """Run an init container, and return whether it succeeded."""
        with self._spawn(spec) as process:
            while process.poll() is None:
                if self.is_gone or "deletionTimestamp" in self.body["metadata"]:
                    process.kill()
                self._sync_secrets()
                time.sleep(TICK_SECONDS)
        return process.returncode == 0

    def _sync_secrets(self):
        with contextlib.suppress(MissingObject):
            if not self.is_behind:
                self._container.sync_secrets()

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
