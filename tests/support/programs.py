"""Finds the programs that tests run on PATH, or installs them from conda-forge."""

import fcntl
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

PACKAGES = {
    "etcd": "etcd",
    "helm": "kubernetes-helm=4",
    "kube-apiserver": "kubernetes-server=1.34",
    "kube-controller-manager": "kubernetes-server=1.34",
    "kube-scheduler": "kubernetes-server=1.34",
    "kubectl": "kubernetes-client=1.34",
    "openssl": "openssl",
    "prometheus": "prometheus",
    "promtool": "prometheus",
    "redis-server": "redis-server",
    "weed": "seaweedfs",
}
PREFIX = Path(sys.prefix) / "cluster-programs"


class MissingPrograms(Exception):
    pass


@functools.cache
def find_programs():
    # Tests run in several processes, and one must not use what another has half installed.
    with PREFIX.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _find_or_install()


def _find_or_install():
    def find():
        path = os.pathsep.join([os.environ.get("PATH", ""), str(PREFIX / "bin")])
        return {name: shutil.which(name, path=path) for name in PACKAGES}

    if missing := [name for name, path in find().items() if not path]:
        installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if not installer:
            raise MissingPrograms(
                f"the Kubernetes and S3 tests need {', '.join(missing)} on PATH, "
                "or micromamba or conda to install them"
            )
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        packages = sorted(set(PACKAGES.values()))
        verb = "install" if (PREFIX / "conda-meta").exists() else "create"
        subprocess.run([installer, verb, "--prefix", PREFIX, *options, *packages], check=True)
    return find()
