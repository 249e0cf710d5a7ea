"""Turns a Pod's container into a local command: volumes become folders, Services addresses."""

import base64
import functools
import math
import os
import re
import sys
from pathlib import Path

from kubernetes.utils import parse_quantity

# Pods inherit what the hub client needs to reach its server, and what conftest.py sets.
INHERITED = ("HF_HUB_", "HF_ENDPOINT", "SSL_CERT_", "REQUESTS_CA_", "HTTPS_PROXY", "https_proxy")
INHERITED += ("AWS_EC2_METADATA_DISABLED", "OMP_WAIT_POLICY")


class MissingObject(Exception):
    """A Secret, ConfigMap or claim that the pod needs is not there yet, so it starts later."""


class Container:
    """The one container of a Pod, with `folder` for its volumes."""

    def __init__(self, plane, pod, ip, folder, services):
        self._plane = plane
        self._pod = pod
        self._folder = folder
        self._services = services
        self._fields = pod | {"status": {"podIP": ip}}
        self._namespace = f"/api/v1/namespaces/{pod['metadata']['namespace']}"
        (self._spec,) = pod["spec"]["containers"]
        # Each pod has a loopback of its own.
        self._local_names = {"127.0.0.1": re.sub(r"\.1(\.\d+)$", r".2\1", ip)}

    def prepare(self):
        """Write the volumes' files, and return the command and its environment."""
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
            for name, content in self._files_of(mounts[path]).items():
                (folder / name).write_text(content)
            if path.endswith("kubernetes.io/serviceaccount"):
                environment |= {
                    "SERVICE_ACCOUNT_FOLDER": str(folder),
                    "KUBERNETES_SERVICE_HOST": "127.0.0.1",
                    "KUBERNETES_SERVICE_PORT": str(self._plane.port),
                }
        own = {entry["name"]: self._value_of(entry) for entry in self._spec.get("env", [])}
        program, *arguments = (
            re.sub(r"\$\((\w+)\)", lambda found: own[found[1]], self._localise(word))
            for word in self._spec["command"] + self._spec.get("args", [])
        )
        return [self._plane.programs.get(program, program), *arguments], environment | own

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
        if source := volume.get("secret"):
            return {
                i["path"]: self._secret(source["secretName"], i["key"]) for i in source["items"]
            }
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
            return self._secret(secret["name"], secret["key"])
        value = entry.get("value", "")
        for name, ip in self._services.items():
            value = value.replace(f"//{name}:", f"//{ip}:")
        return self._localise(value)

    def _secret(self, name, key):
        if key not in (data := self._fetch(f"secrets/{name}").get("data", {})):
            raise MissingObject
        return base64.b64decode(data[key]).decode()

    def _fetch(self, path):
        if not (found := self._plane.get(f"{self._namespace}/{path}")):
            raise MissingObject
        return found
