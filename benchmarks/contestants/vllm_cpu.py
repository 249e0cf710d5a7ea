"""vLLM's CPU build in float32, from a virtual environment of its own."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from ctypes.util import find_library
from pathlib import Path

from contestants.processes import HOST, ProcessTree, serve
from contestants.streaming import stream_all
from lorakeet_cli.host import usable_cores
from workload import LONG_PROMPT, RANK, REQUESTS, Reply, Request

BASE = "base"
FLAGS = ["--dtype=float32", "--enable-prefix-caching", "--disable-log-stats"]
CACHE_SIZE = {"VLLM_CPU_KVCACHE_SPACE": "2"}
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    # Its LoRA path makes huge temporaries. Without tcmalloc, these keep glibc from handing each
    # back to the kernel and faulting it in again.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
}


class Vllm:
    name = "vLLM"
    has_cache = True

    def __init__(self, url: str, tree: ProcessTree) -> None:
        self._url = url
        self._tree = tree

    def turn(self, race: str) -> AbstractContextManager[None]:
        return self._tree.running()

    def generate(self, requests: list[Request]) -> list[Reply]:
        return stream_all(self._url, requests, [{"model": r.adapter or BASE} for r in requests])


@contextmanager
def start(installed: Path, model: Path, adapters: dict[str, Path]) -> Iterator[Vllm]:
    sizes = "--max-model-len", 2 * LONG_PROMPT, "--max-num-seqs", REQUESTS
    arguments = [*command(installed, model, adapters, len(adapters)), *sizes]
    with serve(arguments, environment(installed) | CACHE_SIZE) as (url, tree):
        yield Vllm(url, tree)


def command(installed: Path, model: Path, adapters: dict[str, Path], slots: int) -> list:
    return [
        # `vllm serve` is broken in this build.
        *(installed / "bin/python", "-m", "vllm.entrypoints.openai.api_server"),
        *("--model", model, "--served-model-name", BASE, *FLAGS),
        *("--enable-lora", "--max-loras", slots, "--max-lora-rank", RANK),
        *("--lora-modules", *(f"{name}={folder}" for name, folder in adapters.items())),
    ]


def environment(installed: Path, cores: list[int] | None = None) -> dict[str, str]:
    """The one in which it is fastest."""
    cores = cores or sorted(os.sched_getaffinity(0))[: usable_cores()]
    binding = {"VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores))}
    # Intel's OpenMP comes with this build, and tcmalloc is used where the system has it.
    if not (allocator := find_library("tcmalloc_minimal")):
        print("vLLM runs without tcmalloc, which is faster: install libtcmalloc-minimal4")
    libraries = [allocator, *installed.glob("lib/libiomp5.so")]
    preload = {"LD_PRELOAD": ":".join(str(library) for library in libraries if library)}
    return ENVIRONMENT | binding | preload
