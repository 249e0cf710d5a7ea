"""Finds the programs that tests run on PATH, or installs them from conda-forge or Debian."""

import contextlib
import fcntl
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGES = {
    "actionlint": "actionlint",
    "etcd": "etcd",
    "helm": "kubernetes-helm=4",
    "kube-apiserver": "kubernetes-server=1.34",
    "kube-controller-manager": "kubernetes-server=1.34",
    "kube-scheduler": "kubernetes-server=1.34",
    "kubectl": "kubernetes-client=1.34",
    "openssl": "openssl",
    "redis-server": "redis-server",
    "traefik": "traefik=3.7",
    "weed": "seaweedfs",
}
PREFIX = Path(sys.prefix) / "cluster-programs"
UNPACKED = Path(sys.prefix) / "debian-programs"


class MissingPrograms(Exception):
    """A program is not on PATH, and nothing is there to install it."""


@contextlib.contextmanager
def _locked(folder):
    # Tests run in several processes, and one must not use what another has half installed.
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@functools.cache
def find_programs():
    """Return the path of each program of `PACKAGES`, by name."""
    with _locked(PREFIX):
        return _find_or_install()


@functools.cache
def find_monitoring_program(name):
    """Return the path of `prometheus` or `promtool`. conda-forge lacks promtool, so apt is used."""
    path = os.pathsep.join([os.environ.get("PATH", ""), str(UNPACKED / "usr/bin")])
    with _locked(UNPACKED):
        # Newer releases have promtool in a package of its own.
        for package in dict.fromkeys(("prometheus", name)):
            if not shutil.which(name, path=path) and shutil.which("apt-get"):
                _unpack(package)
    if not (program := shutil.which(name, path=path)):
        raise MissingPrograms(f"the monitoring tests need {name} on PATH, or apt-get to fetch it")
    return program


def _unpack(package):
    """Unpack a Debian package with private lists, which needs no root and starts no service."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "partial").mkdir()
        apt = ["apt-get", "-qq", f"-oDir::State::lists={folder}", f"-oDir::Cache={folder}"]
        subprocess.run([*apt, "update"], cwd=folder, check=False)
        subprocess.run([*apt, "download", package], cwd=folder, check=False)
        for archive in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, UNPACKED], check=True)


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
        packages = sorted({PACKAGES[name] for name in missing})
        # What is installed already stays at its version, since another run may be using it.
        verb = ["install", "--freeze-installed"] if (PREFIX / "conda-meta").exists() else ["create"]
        subprocess.run([installer, *verb, "--prefix", PREFIX, *options, *packages], check=True)
    return find()


if __name__ == "__main__":
    find_programs()
    for program in ("prometheus", "promtool"):
        find_monitoring_program(program)
