"""The chart, installed as a user installs it, and what a user can see of it."""

import base64
import contextlib
import json
import re
import secrets
import shutil
import ssl
import subprocess

import httpx
import openai
import redis

from support.cluster import PATIENCE, Reply, adapter_yaml, eventually, key_yaml
from support.kube.container import loopback_of
from support.paths import ROOT

CHART = ROOT / "charts/lorakeet"
NAME = "lorakeet"
NAMESPACE = "lorakeet"
TLS_NAME = f"{NAME}-internal.{NAMESPACE}.svc"
TENANTS = ("default", "team-a", "team-b", "team-c")
API = "/apis/lorakeet.dev/v1alpha1"
MODEL = "/mnt/models/tiny"
SMALL_POOL = {"model": MODEL, "slots": 3, "maxRank": 16, "kv": {"device": {"size": "16Mi"}}}
# The test adapters name the folder that the model was made in, not where it is mounted.
SMALL_POOL["acceptedBaseModels"] = ["*/tiny-model*"]
QUESTION = [{"role": "user", "content": "What is a rainbow?"}]


def answer(reference):
    """Return what `Release.chat` should."""
    return reference.text(reference.chat_prompt(QUESTION), 12, ignore_eos=False)


def key_of(tenant):
    return f"hush-key-of-{tenant}"


def tenant_of(model):
    namespace = model.partition("/")[0]
    return namespace if namespace in TENANTS else "team-a"


def stand_in_agents(load_seconds=0):
    """Return the values for agents that start quickly, since they import no torch."""
    return {"gpus": 0, "env": [{"name": "STAND_IN_ENGINE", "value": str(load_seconds)}]}


def copy_for_all(original, folder):
    """Copy a folder so that a pod's user may read it, as docs/guides/install.md asks."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder


def _timeout(seconds):
    return f"--timeout={seconds * PATIENCE}s"


def yaml_blocks(page):
    return re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs" / page).read_text())


class Release:
    """A Helm release of the chart. Entering installs it, and leaving removes all that it made."""

    def __init__(self, kubelet, folder, model, *values):
        self.kubelet = kubelet
        self.plane = kubelet.plane
        self.folder = folder
        self.chart = CHART
        self.adapters = folder / "adapters"
        self.http = httpx.Client(timeout=120 * PATIENCE, trust_env=False)
        self._first_pod = len(kubelet.history)
        for namespace in (NAMESPACE, *TENANTS):
            self.plane.ensure_namespace(namespace)
        self.plane.apply("---\n".join(key_yaml(f"{n}/keys", ci=key_of(n)) for n in TENANTS))
        copy_for_all(model, folder / "models/tiny")
        self.adapters.mkdir()
        # Adapter objects name this path, and there are no mounts to put it anywhere else.
        volume = {"mountPath": str(self.adapters), "source": self._claim(self.adapters)}
        volumes = {"models": self._claim(folder / "models")}
        own = {"adapterVolume": volume, "agent": {"volumes": volumes}}
        self._values = [*kubelet.values, own, *values]

    def __enter__(self):
        try:
            self.notes = self.helm("install")
            self.wait_for_rollout()
            self._admin_token = self._read_admin_token()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *failure):
        self.http.close()
        self.delete_adapters()
        self.plane.run("helm", "uninstall", NAME, "-n", NAMESPACE, "--ignore-not-found")
        while self.plane.get("/api/v1/pods")["items"]:
            self.plane.kubectl("delete", "pods", "-n", NAMESPACE, "--all", "--now", "--wait=false")
        eventually(lambda: not self.kubelet.pods())
        # An operator that still ran could create the Lease again.
        self.plane.kubectl("delete", "lease", "-n", NAMESPACE, "--all")
        self.plane.kubectl("delete", "pvc", "-n", NAMESPACE, "-l", "lorakeet.dev/pool")
        assert not any(pod.warnings for pod in self.kubelet.history[self._first_pod :])
        assert "Traceback" not in self.logs(), self.logs()
        # Python reports a failure of startup/sitecustomize.py without a traceback, and goes on.
        assert "Error in sitecustomize" not in self.logs(), self.logs()

    def with_volume(self, name, folder):
        """Give every agent the folder as /mnt/NAME. Call this before entering the release."""
        self._values.append({"agent": {"volumes": {name: self._claim(folder)}}})
        return self

    def logs(self):
        pods = self.kubelet.history[self._first_pod :]
        return "\n".join(f"--- {pod.name}\n{pod.output}" for pod in pods)

    def _claim(self, folder):
        name = f"{folder.name}-{secrets.token_hex(4)}"
        common = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
        size = {"storage": "1Gi"}
        volume = common | {"capacity": size, "hostPath": {"path": str(folder)}}
        claim = common | {"resources": {"requests": size}, "volumeName": name}
        self.plane.post("/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": volume})
        claims = f"/api/v1/namespaces/{NAMESPACE}/persistentvolumeclaims"
        self.plane.post(claims, {"metadata": {"name": name}, "spec": claim})
        return {"persistentVolumeClaim": {"claimName": name, "readOnly": True}}

    def helm(self, verb, *values):
        """Run `helm install` or `helm upgrade`, with `values` laid over those given before."""
        self._values += values
        options = []
        for index, layer in enumerate(self._values):
            (path := self.folder / f"values-{index}.json").write_text(json.dumps(layer))
            options += ["--values", path]
        return self.plane.run("helm", verb, NAME, self.chart, "-n", NAMESPACE, *options)

    def upgrade_by_the_changelog(self, *values):
        """Upgrade with the commands that the changelog gives for before and after Helm's."""
        changelog = (ROOT / "CHANGELOG.md").read_text()
        before_helm, after_helm = re.findall(r"(?s)```sh\n(.*?)```", changelog)[-2:]
        self.plane.shell(before_helm)
        self.helm("upgrade", *values)
        self.plane.shell(after_helm)
        self.wait_for_rollout()

    def wait_for_rollout(self):
        names = self.plane.kubectl("get", "deploy,sts,ds", "-n", NAMESPACE, "-o", "name").split()
        self.plane.kubectl("rollout", "status", "-n", NAMESPACE, _timeout(150), *names)
        eventually(lambda: all(pod.ready and not pod.stopping_since for pod in self.kubelet.pods()))

    def pod(self, name):
        return next(pod for pod in self.kubelet.pods() if pod.name == name)

    def secret(self, key, name=f"{NAME}-generated"):
        data = self.plane.get(f"/api/v1/namespaces/{NAMESPACE}/secrets/{name}")["data"]
        return base64.b64decode(data[key]).decode()

    def _read_admin_token(self):
        variables = self.routers()[0].body["spec"]["containers"][0]["env"]
        (variable,) = (each for each in variables if each["name"] == "LORAKEET_ADMIN_TOKEN")
        return self.secret(**variable["valueFrom"]["secretKeyRef"])

    def redis(self):
        (pod,) = self.kubelet.pods("redis")
        options = {"password": self.secret("redis-password")}
        if "/etc/lorakeet-tls" in pod.mounts:
            options |= {"ssl": True, "ssl_ca_data": self.authorities(), "ssl_check_hostname": False}
        return redis.Redis(loopback_of(pod.ip), **options)

    def forwarded(self, router, method, route, **options):
        """Call the admin port by the pod's loopback, as `kubectl port-forward` does."""
        url = f"http://{loopback_of(router.ip)}:8001/admin/{route}"
        headers = {"Authorization": f"Bearer {self._admin_token}"}
        return self.http.request(method, url, headers=headers, **options)

    def authorities(self):
        return self.secret("ca.crt", f"{NAME}-tls")

    def call(self, method, pod, port, path, **options):
        """Call a pod over TLS, as another pod does."""
        trust = ssl.create_default_context(cadata=self.authorities())
        with httpx.Client(verify=trust, timeout=120, trust_env=False) as http:
            url = f"https://{pod.ip}:{port}{path}"
            return http.request(method, url, extensions={"sni_hostname": TLS_NAME}, **options)

    def lease(self):
        return self.plane.get(f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/{NAME}")

    def term(self):
        return int(self.lease()["metadata"]["annotations"]["lorakeet.dev/term"])

    def leader(self):
        return self.pod(self.lease()["spec"]["holderIdentity"])

    def put_files(self, path, original):
        """Copy the folder `original` to `path` in the adapter volume, and return its uri."""
        return copy_for_all(original, self.adapters / path).as_uri()

    def apply(self, name, original=None, *, wait=True, **spec):
        """Apply the Adapter `namespace/name`, after copying in the files of `original` if given."""
        uri = self.put_files(name, original) if original else (self.adapters / name).as_uri()
        self.plane.apply(adapter_yaml(name, spec.pop("uri", uri), **spec))
        if wait:
            self.wait(name)

    def wait(self, name, condition="Ready"):
        namespace, name = name.split("/")
        wanted = f"--for=condition={condition}"
        self.plane.kubectl("wait", wanted, "-n", namespace, f"adapter/{name}", _timeout(90))

    def delete(self, name):
        namespace, name = name.split("/")
        self.plane.kubectl("delete", "adapter", "-n", namespace, name, _timeout(90))

    def delete_adapters(self):
        for namespace in {body["metadata"]["namespace"] for body in self.objects()}:
            self.plane.http.delete(f"{API}/namespaces/{namespace}/adapters", timeout=120)

    def objects(self):
        return (self.plane.get(f"{API}/adapters") or {"items": []})["items"]

    def object(self, name):
        namespace, name = name.split("/")
        return self.plane.get(f"{API}/namespaces/{namespace}/adapters/{name}")

    def status(self, name):
        """Return an Adapter's status, with conditions by type: `status["Ready"]["reason"]`."""
        status = self.object(name).get("status", {})
        return status | {c["type"]: c for c in status.get("conditions", [])}

    def wait_reason(self, name, condition, reason):
        def found():
            status = self.status(name)
            return status.get(condition, {}).get("reason") == reason and status

        return eventually(found)

    def events(self, name):
        """Return the reason and message of each of an Adapter's Events, in order."""
        uid = self.object(name)["metadata"]["uid"]
        listing = self.plane.get("/api/v1/events", fieldSelector=f"involvedObject.uid={uid}")
        events = listing["items"]
        events.sort(key=lambda event: int(event["metadata"]["resourceVersion"]))
        return [(event["reason"], event["message"]) for event in events]

    def routers(self):
        return [pod for pod in self.kubelet.pods("router") if pod.ready]

    def client(self, tenant="team-a"):
        url = f"http://{self.kubelet.service().ip}:8000/v1"
        return openai.OpenAI(base_url=url, api_key=key_of(tenant), max_retries=0)

    def request(self, model, prompt, count=8, router=None, key=None, headers=None):
        body = {"model": model, "prompt": prompt, "max_tokens": count, "temperature": 0}
        url = f"http://{(router or self.routers()[0]).ip}:8000/v1/completions"
        headers = {"Authorization": f"Bearer {key or key_of(tenant_of(model))}"} | (headers or {})
        return self.http.post(url, json=body | {"ignore_eos": True}, headers=headers)

    def chat(self, model):
        with self.client(tenant_of(model)) as client:
            reply = client.chat.completions.create(
                model=model, messages=QUESTION, temperature=0, max_tokens=12
            )
        return reply.choices[0].message.content

    def complete(self, *arguments, **options):
        response = self.request(*arguments, **options)
        assert response.status_code == 200, response.text
        return Reply(response)

    @contextlib.contextmanager
    def long_reply(self, model, count, agent=None, tenant=None):
        """Yield the id of a stream, on `agent` if given. It outlasts the block, and ends whole."""

        def begin():
            events = client.completions.create(
                model=model,
                prompt=secrets.token_hex(16),
                max_tokens=count,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={"ignore_eos": True},
            )
            if agent in (None, events.response.headers["x-lorakeet-agent"]):
                return events
            events.close()
            return None

        with self.client(tenant or tenant_of(model)) as client:
            with self.plane.brake.applied():
                events = eventually(begin)
                yield events.response.headers["x-request-id"]
            assert list(events)[-1].usage.completion_tokens == count

    def agents(self):
        """Return each agent's own report by its name, as a router hears it."""
        headers = {"Authorization": f"Bearer {self._admin_token}"}
        url = f"http://{self.routers()[0].ip}:8001/admin/state"
        state = self.http.get(url, headers=headers).json()
        return {agent["name"]: agent for agent in state["agents"]}

    def pinned_on(self, name):
        return sorted(agent for agent, state in self.agents().items() if name in state["pinned"])
