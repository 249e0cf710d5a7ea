"""Follows the Dockerfile's COPY and RUN lines, with a clean venv and a folder for each stage."""

import importlib.util
import os
import re
import shutil
import subprocess
import venv

from support.paths import ROOT


def build_stage(target, folder):
    """Build a stage once, and return its root. Its programs are in `venv/bin`."""
    if (root := folder / target).exists():
        return root
    venv.create(root / "venv", symlinks=True)
    (packages,) = root.glob("venv/lib/*/site-packages")
    (packages / "pip").symlink_to(importlib.util.find_spec("pip").submodule_search_locations[0])
    path = os.pathsep.join([str(root / "venv/bin"), os.environ["PATH"]])
    # pip reads this backwards: it turns `--no-compile` on.
    environment = os.environ | {"PATH": path, "PIP_NO_COMPILE": "0"}
    stage = re.search(
        rf"(?ms)^FROM \w+ AS {target}$(.*?)(?=^FROM|\Z)", (ROOT / "Dockerfile").read_text()
    )
    for verb, rest in re.findall(r"(?m)^(COPY|RUN) (.*)$", stage[1]):
        if verb == "RUN":
            command = re.sub(r"(?<= )/(?=\w)", f"{root}/", rest)
            subprocess.run(["sh", "-c", command], check=True, env=environment, cwd=root)
            continue
        *option, source, destination = rest.split()
        if option:
            origin = build_stage(option[0].removeprefix("--from="), folder)
        else:
            origin = _context(folder)
        _copy(origin / source.lstrip("/"), root / destination.lstrip("/"))
    return root


def _context(folder):
    """Copy the files that .dockerignore lets into a build, and return their folder."""
    for kept in re.findall(r"(?m)^!(.*)$", (ROOT / ".dockerignore").read_text()):
        _copy(ROOT / kept, folder / "context" / kept)
    return folder / "context"


def _copy(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, destination, dirs_exist_ok=True)
    else:
        shutil.copy(source, destination)
