"""Hands the KV connector to a stock vLLM, as files in a folder for its PYTHONPATH."""

import os
import shutil
from pathlib import Path

import lorakeet_connector
from lorakeet_core.errors import SetupError

SOCKETS = "sockets"
# A Unix socket's path has at most 107 bytes, and this leaves room for its name.
_MAX_SOCKETS_BYTES = 92


def install_connector(folder: Path) -> Path:
    """Copy the connector's package into `folder`, and return a private folder for its sockets."""
    sockets = folder / SOCKETS
    if len(os.fsencode(sockets)) > _MAX_SOCKETS_BYTES:
        raise SetupError(f"{folder} is too long a path for Unix sockets")
    if os.pathsep in str(folder):
        raise SetupError(f"{folder} cannot be on PYTHONPATH, since it has a '{os.pathsep}'")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _make_private(sockets)
        _copy_package(folder / lorakeet_connector.__name__)
        _declare_plugin(folder)
    except OSError as error:
        raise SetupError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    return sockets


def _make_private(sockets: Path) -> None:
    """Keep other users out, since whoever connects to a socket can read and forge KV."""
    sockets.mkdir(mode=0o700, exist_ok=True)
    if sockets.is_symlink() or sockets.stat().st_uid != os.geteuid():
        raise SetupError(f"{sockets} is a link, or another user's: choose another folder")
    sockets.chmod(0o700)


def _declare_plugin(folder: Path) -> None:
    """Write the metadata of an installed package, in which vLLM looks for plugins."""
    name = lorakeet_connector.__name__
    metadata = folder / f"{name}-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    entry_point = f"lorakeet = {name}.plugin:register"
    (metadata / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{entry_point}\n")


def _copy_package(target: Path) -> None:
    source = Path(lorakeet_connector.__file__).parent
    if target.resolve() == source.resolve():
        raise SetupError(f"{target} is Lorakeet's own copy: choose another folder")
    if target.exists():
        shutil.rmtree(target)  # An earlier release may have had other modules.
    for module in source.rglob("*.py"):
        copy = target / module.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(module, copy)
