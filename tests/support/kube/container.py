"""Turns a Pod's container into a local command: volumes become folders, Services addresses."""

import base64
import functools
import math
import os
import re
import sys
from pathlib import Path

from kubernetes.utils import parse_quantity

from support.kube.secret_volume import write_secret_folder

# Pods inherit what the hub client needs to reach its server, and what conftest.py sets.
INHERITED = ("HF_HUB_", "HF_ENDPOINT", "SSL_CERT_", "REQUESTS_CA_", "HTTPS_PROXY", "https_proxy")
INHERITED += ("AWS_EC2_METADATA_DISABLED", "OMP_WAIT_POLICY")


def loopback_of(ip):
    """Return what stands for 127.0.0.1 in the pod with this address."""
    return re.sub(r"\.1(\.\d+)$", r".2\1", ip)


class MissingObject(Exception):
    """A Secret, ConfigMap or claim that the pod needs is not there yet, so it starts later."""


class MissingKey(MissingObject):
    """A Secret lacks a key that the pod needs. A kubelet posts a Warning for this."""


class Container:
    """The container `spec` of a Pod, with `folder` for its volumes."""

    def __init__(self, kubelet, pod, spec, ip, folder):
        self._kubelet = kubelet
        self._plane = kubelet.plane
        self._secret_volumes = {}
        self._written = {}
        self._pod = pod
        self._folder = folder
        self._services = kubelet.service_addresses(pod["metadata"]["namespace"])
        self._fields = pod | {"status": {"podIP": ip}}
        self._namespace = f"/api/v1/namespaces/{pod['metadata']['namespace']}"
        self._spec = spec
        self._local_names = {"127.0.0.1": loopback_of(ip)}

    def prepare(self):
        """Write the volumes' files, set `environment`, and return the command."""
        volumes = {volume["name"]: volume for volume in self._pod["spec"].get("volumes", [])}
        mounts = {m["mountPath"]: volumes[m["name"]] for m in self._spec.get("volumeMounts", [])}
        folders = {path: self._folder_of(volume) for path, volume in mounts.items()}
        self.mounts = dict(folders)
        tmp = folders.pop("/tmp", self._folder)
        # One compile of the kernels serves every pod of the tests.
        (shared := self._plane.folder / "cache").mkdir(exist_ok=True)
        self._local_names |= {path: str(folder) for path, folder in folders.items()}
        environment = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
            "TMPDIR": str(tmp),
            "HOME": str(tmp),
            "XDG_CACHE_HOME": str(shared),
        } | {key: value for key, value in os.environ.items() if key.startswith(INHERITED)}
        environment |= self._plane.brake.env
        for path, folder in folders.items():
            if source := mounts[path].get("secret"):
                self._secret_volumes[folder] = source
            for name, content in self._files_of(mounts[path]).items():
                (folder / name).write_text(content)
            if path.endswith("kubernetes.io/serviceaccount"):
                environment |= {
                    "SERVICE_ACCOUNT_FOLDER": str(folder),
                    "KUBERNETES_SERVICE_HOST": "127.0.0.1",
                    "KUBERNETES_SERVICE_PORT": str(self._plane.port),
                }
        self.sync_secrets()
        own = {entry["name"]: self._value_of(entry) for entry in self._spec.get("env", [])}
        self.environment = environment | own
        words = self.local_command(self._spec["command"] + self._spec.get("args", []))
        return [re.sub(r"\$\((\w+)\)", lambda found: own[found[1]], word) for word in words]

    def local_command(self, words):
        program, *arguments = map(self._localise, words)
        programs = self._plane.programs
        programs = programs | {"redis-cli": Path(programs["redis-server"]).with_name("redis-cli")}
        return [str(programs.get(program, program)), *arguments]

    def sync_secrets(self):
        for folder, source in self._secret_volumes.items():
            files = self._secret_files(source)
            if files != self._written.get(folder):
                write_secret_folder(folder, files)
                self._written[folder] = files

    def _secret_files(self, source):
        name = source["secretName"]
        is_optional = source.get("optional", False)
        data = self._secret_data(name, is_optional)
        if "items" not in source:
            return data
        items = [item for item in source["items"] if item["key"] in data or not is_optional]
        return {item["path"]: self._secret(name, item["key"]) for item in items}

    def _localise(self, text):
        """Replace mount paths and the loopback address by this pod's own."""
        names = "|".join(map(re.escape, sorted(self._local_names, key=len, reverse=True)))
        # An address inside a URL is not the pod's loopback, but a server that the test runs.
        return re.sub(rf"(?<![\w/@])(?:{names})", lambda found: self._local_names[found[0]], text)

    def _folder_of(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            claim = self._fetch(f"persistentvolumeclaims/{claim['claimName']}")
            volume = self._plane.get(f"/api/v1/persistentvolumes/{claim['spec']['volumeName']}")
            folder = Path(volume["spec"]["hostPath"]["path"])
        else:
            folder = self._folder / volume["name"]
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _files_of(self, volume):
        if source := volume.get("configMap"):
            data = self._fetch(f"configmaps/{source['name']}")["data"]
            return {name: self._localise(text) for name, text in data.items()}
        if "projected" in volume:
            account = f"{self._namespace}/serviceaccounts/{self._pod['spec']['serviceAccountName']}"
            token = self._plane.post(f"{account}/token", {"spec": {}})["status"]["token"]
            return {"token": token, "ca.crt": self._plane.ca.read_text()}
        return {}

    def _value_of(self, entry):
        source = entry.get("valueFrom", {})
        if field := source.get("fieldRef"):
            return functools.reduce(dict.get, field["fieldPath"].split("."), self._fields)
        if field := source.get("resourceFieldRef"):
            bound, resource = field["resource"].split(".")
            return str(math.ceil(parse_quantity(self._spec["resources"][bound][resource])))
        if secret := source.get("secretKeyRef"):
            return self._secret(secret["name"], secret["key"]).decode()
        value = entry.get("value", "")
        for name, ip in self._services.items():
            value = value.replace(f"//{name}:", f"//{ip}:")
        return self._localise(value)

    def _secret(self, name, key):
        if key not in (data := self._secret_data(name)):
            raise MissingKey(f"couldn't find key {key} in Secret {name}")
        return data[key]

    def _secret_data(self, name, is_optional=False):
        secret = self._kubelet.secrets.get((self._pod["metadata"]["namespace"], name))
        if secret is None and not is_optional:
            raise MissingObject
        return {key: base64.b64decode(text) for key, text in (secret or {}).items()}

    def _fetch(self, path):
        if not (found := self._plane.get(f"{self._namespace}/{path}")):
            raise MissingObject
        return found
