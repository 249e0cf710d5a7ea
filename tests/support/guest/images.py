"""Builds the images with buildah, which needs neither a registry nor a container runtime."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.guest import CACHE
from support.guest.debian import bootstrap, run
from support.paths import ROOT

RELEASE = "1b6cf5a"
RELEASED_SOURCE = CACHE / RELEASE
IMAGES = CACHE / "images"
BASE = "localhost/base"


def build_images():
    """Write today's images and the last release's to a folder each, in `IMAGES`."""
    if not RELEASED_SOURCE.exists():
        run("git", "archive", "--output", CACHE / "release.tar", RELEASE, cwd=ROOT)
        shutil.unpack_archive(CACHE / "release.tar", RELEASED_SOURCE)
    if BASE not in _buildah("images", "--format={{.Name}}").split():
        _build_stand_ins()
    names = ["base", "sandbox"]
    for prefix, source in [("", ROOT), ("released-", RELEASED_SOURCE)]:
        for name, target in [("lorakeet", "slim"), ("lorakeet-agent", "agent")]:
            _build(source, target, prefix + name)
            names.append(prefix + name)
    IMAGES.mkdir(exist_ok=True)
    for name in names:
        # Unpacking gzip would take the emulated CPU minutes.
        _buildah("push", "--disable-compression", f"localhost/{name}", f"dir:{IMAGES / name}")


def _build_stand_ins():
    """Make `base`, in the place of Python's image and of Redis's, and the pods' sandbox image."""
    packages = ["python3", "python3-venv", "ca-certificates", "redis-server", "busybox-static"]
    root = bootstrap(CACHE / "base", *packages)
    run("chroot", root, "python3", "-m", "venv", "/usr/local")
    _commit("sandbox", root / "bin/busybox", "/sleep", '--entrypoint=["/sleep", "2147483647"]')
    _commit("base", root, "/", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin")
    shutil.rmtree(root)


def _commit(name, source, destination, setting):
    container = _buildah("from", "scratch").strip()
    _buildah("add", container, source, destination)
    _buildah("config", setting, container)
    _buildah("commit", "--rm", container, f"localhost/{name}")


def _build(source, target, name):
    arguments = [f"PYTHON_IMAGE={BASE}", f"TORCH_INDEX={os.environ.get('TORCH_INDEX', '')}"]
    options = ["--isolation=chroot", "--pull-never", "--layers", *_pip_mounts()]
    options += [f"--build-arg={argument}" for argument in arguments]
    _buildah("bud", *options, f"--target={target}", f"--tag=localhost/{name}", source, stdout=None)


def _pip_mounts():
    """Return the options that let pip in a build find packages where this machine's pip does."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    settings = {}
    for line in listing.splitlines():
        key, _, value = line.partition("=")
        if (name := key.rpartition(".")[2]) in ("index-url", "find-links", "cert"):
            settings[name] = ast.literal_eval(value)
    file = CACHE / "pip.conf"
    file.write_text("[global]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items()))
    paths = [word for word in " ".join(settings.values()).split() if Path(word).exists()]
    return [f"--volume={file}:/etc/pip.conf:ro", *(f"--volume={p}:{p}:ro" for p in paths)]


def _buildah(*arguments, stdout=subprocess.PIPE):
    storage = [f"--root={CACHE}/buildah", f"--runroot={CACHE}/buildah-run"]
    command = ["unshare", "--mount", "buildah", "--storage-driver=overlay", *storage, *arguments]
    return run(*command, stdout=stdout, text=True).stdout
