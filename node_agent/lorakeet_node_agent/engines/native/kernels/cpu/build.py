"""Compiles the kernels for this CPU, once, and keeps the result in the user's cache folder."""

import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
import xxhash

from lorakeet_core.protocol.digests import digest_fields
from lorakeet_node_agent.engines.native.kernels.base import KernelsUnusable
from lorakeet_node_agent.model.config import ModelConfig

SOURCE = Path(__file__).with_name("source")
_COMPILERS = ("g++", "clang++", "c++")
_FLAGS = "-std=c++17 -O2 -ffp-contract=fast -fno-math-errno -fvisibility=hidden -fPIC -pthread"
_COMPILE_SECONDS = 120


def load_library(
    config: ModelConfig, weight_dtype: torch.dtype, stored_dtype: torch.dtype
) -> ctypes.CDLL:
    weight, stored = (str(dtype).removeprefix("torch.") for dtype in (weight_dtype, stored_dtype))
    definitions = [
        *(f"-DWEIGHT_TYPE={weight}", f"-DSTORED_TYPE={stored}", f"-DUSES_{weight}"),
        *(f"-DHEAD_SIZE={config.head_size}", f"-DGROUP={config.heads // config.kv_heads}"),
    ]
    try:
        own_flags = shlex.split(os.environ.get("LORAKEET_CXXFLAGS", "-march=native"))
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "lorakeet")  # noqa: PTH111
        return _load((*_compiler(), *_FLAGS.split(), *definitions, *own_flags), cache)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise KernelsUnusable(str(error)) from None


def _compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        return named
    if found := next(filter(None, map(shutil.which, _COMPILERS)), None):
        return [found]
    raise KernelsUnusable("there is no C++ compiler: install g++, or name one in CXX")


@functools.cache
def _load(command: tuple[str, ...], cache: Path) -> ctypes.CDLL:
    kept = cache / f"kernels-{_fingerprint(command)}.so"
    with suppress(OSError):  # The cached library may be missing or damaged.
        if _is_whole(kept):
            return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory(prefix="lorakeet-") as scratch:
        built = Path(scratch, "kernels.so")
        _compile(command, built)
        with suppress(OSError):  # Without a cache, each start compiles.
            _keep(built, kept)
            return ctypes.CDLL(str(kept))
        return ctypes.CDLL(str(built))


def _compile(command: tuple[str, ...], target: Path) -> None:
    done = subprocess.run(
        [*command, "-shared", SOURCE / "library.cpp", "-o", target],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_COMPILE_SECONDS,
    )
    if done.returncode:
        cause = re.search(r"(?m)^.*error.*$", done.stderr)
        raise KernelsUnusable(f"{command[0]} failed: {cause[0] if cause else done.returncode}")


def _fingerprint(command: tuple[str, ...]) -> str:
    """Return the cache key. It covers the CPU's features, since machines may share a home."""
    features = ""
    with suppress(OSError), Path("/proc/cpuinfo").open() as details:
        features = next((line for line in details if line.startswith(("flags", "Features"))), "")
    host = (*platform.libc_ver(), platform.machine(), features or platform.node())
    fields = [("setting", text.encode()) for text in (*command, *host)]
    sources = [(path.name, path.read_bytes()) for path in sorted(SOURCE.iterdir())]
    return digest_fields(fields + sources)[-32:]


def _keep(built: Path, kept: Path) -> None:
    kept.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kept.parent) as scratch:
        draft = Path(scratch, kept.name)
        code = built.read_bytes()
        draft.write_bytes(code + xxhash.xxh3_64_digest(code))
        draft.replace(kept)


def _is_whole(kept: Path) -> bool:
    """Check the checksum that `_keep` appends. dlopen ignores it, but crashes on a cut file."""
    content = kept.read_bytes()
    return xxhash.xxh3_64_digest(content[:-8]) == content[-8:]
