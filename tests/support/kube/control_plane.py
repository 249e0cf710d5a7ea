"""etcd, kube-apiserver, the controller manager and the scheduler, on loopback."""

import contextlib
import json
import os
import re
import secrets
import ssl
import subprocess
from pathlib import Path

import httpx

from support.brake import Brake
from support.cluster import PATIENCE, eventually
from support.ports import free_port
from support.programs import find_programs

ZONES = {"east-1": "east", "east-2": "east", "west-1": "west"}
# This is less than pytest's limit, so that a command that hangs is named in the failure.
COMMAND_SECONDS = 180 * PATIENCE


class ControlPlane:
    """A cluster with the nodes of `ZONES`. Each program's log is in `folder`."""

    address = "127.0.0.1"
    zones = tuple(ZONES.items())

    def __init__(self, folder):
        self.folder = folder
        self.programs = find_programs()
        self.port = free_port()
        self.token = secrets.token_hex(16)
        self.url = f"https://{self.address}:{self.port}"
        self.ca = folder / "certs/apiserver.crt"
        self.kubeconfig = folder / "kubeconfig"
        self.brake = Brake(folder / "brake")
        self._key = folder / "accounts.key"
        self._etcd = f"http://127.0.0.1:{free_port()}"
        self._processes = {}

    def __enter__(self):
        with contextlib.ExitStack() as failed:
            failed.callback(self.__exit__)
            self._start()
            failed.pop_all()
        return self

    def __exit__(self, *failure):
        for name in list(self._processes):
            self._kill(name)

    def _start(self):
        folder = self.folder
        self.run("openssl", "genrsa", "-out", self._key, "2048")
        (folder / "tokens").write_text(f"{self.token},admin,admin,system:masters\n")
        self.write_kubeconfig(self.kubeconfig, {"certificate-authority": str(self.ca)}, self.url)
        self._spawn(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            "--unsafe-no-fsync",
            f"--listen-client-urls={self._etcd}",
            f"--advertise-client-urls={self._etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
        )
        self.start_api_server()
        common = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        self._spawn("kube-scheduler", *common)
        self._spawn(
            "kube-controller-manager",
            *common,
            f"--service-account-private-key-file={self._key}",
            f"--root-ca-file={self.ca}",
            "--pvclaimbinder-sync-period=1s",
            # No node sends heartbeats here.
            "--controllers=*,-node-lifecycle-controller",
        )
        for node, zone in self.zones:
            self._add_node(node, zone)
        eventually(lambda: self.get("/api/v1/namespaces/default/serviceaccounts/default"))

    def write_kubeconfig(self, path, tls, server):
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "clusters": [{"name": "test", "cluster": {"server": server} | tls}],
            "users": [{"name": "admin", "user": {"token": self.token}}],
        }
        path.write_text(json.dumps(config))
        path.chmod(0o600)

    def start_api_server(self):
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={self._etcd}",
            f"--cert-dir={self.ca.parent}",
            f"--bind-address={self.address}",
            f"--advertise-address={self.address}",
            # Loopback cannot be a Service's endpoint.
            f"--endpoint-reconciler-type={'none' if self.address == '127.0.0.1' else 'lease'}",
            "--kubelet-preferred-address-types=InternalIP",
            f"--secure-port={self.port}",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--service-account-key-file={self._key}",
            f"--service-account-signing-key-file={self._key}",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--token-auth-file={self.folder / 'tokens'}",
            "--authorization-mode=RBAC",
        )
        eventually(self._is_ready)

    def stop_api_server(self):
        self._kill("kube-apiserver")

    def _is_ready(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self.folder / f"{name}.log").read_text()[-3000:]
        with contextlib.suppress(OSError, httpx.TransportError):
            if not hasattr(self, "http"):
                self.tls = ssl.create_default_context(cafile=self.ca)
                self.http = httpx.Client(
                    base_url=self.url,
                    verify=self.tls,
                    headers={"Authorization": f"Bearer {self.token}"},
                    timeout=30,
                    trust_env=False,
                )
            return self.http.get("/readyz").is_success

    def _add_node(self, name, zone):
        labels = {"kubernetes.io/hostname": name, "topology.kubernetes.io/zone": zone}
        self.post("/api/v1/nodes", {"metadata": {"name": name, "labels": labels}})
        room = {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": "1"}
        room["ephemeral-storage"] = "1Ti"
        ready = {"type": "Ready", "status": "True"}
        status = {"capacity": room, "allocatable": room, "conditions": [ready]}
        self.patch(f"/api/v1/nodes/{name}/status", {"status": status})
        self.patch(f"/api/v1/nodes/{name}", {"spec": {"taints": None}})

    def _spawn(self, name, *arguments):
        with (self.folder / f"{name}.log").open("a") as log:
            command = [self.programs[name], *arguments]
            self._processes[name] = subprocess.Popen(command, stdout=log, stderr=log)

    def _kill(self, name):
        process = self._processes.pop(name)
        process.kill()
        process.wait()

    def requests_served(self, verb, resource):
        """Return how many such requests the API server has answered, from any client."""
        page = self.http.get("/metrics").raise_for_status().text
        sample = rf'(?m)^apiserver_request_total{{.*,resource="{resource}",.*verb="{verb}".* (\S+)$'
        return sum(map(float, re.findall(sample, page)))

    def wait_for_requests(self, count, verb, resource):
        """Wait until it has answered `count` more, which proves that a periodic task has run."""
        wanted = self.requests_served(verb, resource) + count
        # The page is large, so it is read less often than other conditions are checked.
        eventually(lambda: self.requests_served(verb, resource) >= wanted, interval=0.5)

    def get(self, path, **query):
        """Return an object or a list, or None if there is none."""
        response = self.http.get(path, params=query)
        return None if response.status_code == 404 else checked(response)

    def post(self, path, body):
        return checked(self.http.post(path, json=body))

    def patch(self, path, body):
        headers = {"Content-Type": "application/merge-patch+json"}
        return checked(self.http.patch(path, json=body, headers=headers))

    def run(self, program, *arguments, text=None, fails=False):
        """Run a program against this cluster only. Return its output, with `fails` errors too."""
        own = {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self.folder)}
        inherited = {name: os.environ[name] for name in os.environ.keys() & {"PATH", "GOGC"}}
        done = subprocess.run(
            [self.programs[program], *map(str, arguments)],
            input=text,
            env=inherited | own,
            capture_output=True,
            text=True,
            timeout=COMMAND_SECONDS,
        )
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        assert fails or "Warning:" not in done.stderr, done.stderr
        return done.stdout + done.stderr if fails else done.stdout

    def shell(self, script, **variables):
        """Run a shell script against this cluster, as a user runs a block of the docs."""
        path = os.pathsep.join([str(Path(self.programs["kubectl"]).parent), os.environ["PATH"]])
        own = {"PATH": path, "KUBECONFIG": str(self.kubeconfig), "HOME": str(self.folder)}
        command = ["bash", "-ec", script]
        subprocess.run(command, env=own | variables, check=True, timeout=COMMAND_SECONDS)

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options)

    def apply(self, manifests, *arguments, **options):
        return self.kubectl("apply", "-f", "-", *arguments, text=manifests, **options)

    def ensure_namespace(self, name):
        """Create a namespace at the restricted Pod Security level, unless it exists."""
        if not self.get(f"/api/v1/namespaces/{name}"):
            prefix = "pod-security.kubernetes.io"
            labels = {f"{prefix}/enforce": "restricted", f"{prefix}/warn": "restricted"}
            self.post("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})


def checked(response):
    assert response.is_success, response.text
    return response.json()
