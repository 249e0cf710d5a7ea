"""A router over two servers of one core each: Lorakeet's, and vLLM's."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from contestants import lorakeet as ours
from contestants import vllm_cpu
from contestants.processes import HOST, ProcessTree, serve
from support.ports import free_port
from workload import LONG_PROMPT

AGENTS = 2
SLOTS = 8
VENV = Path(__file__).parents[2] / ".venv"


@dataclass
class Fleet:
    url: str
    trees: list[ProcessTree]
    running: Callable
    state: Callable[[], dict] = dict

    def memory(self) -> int:
        return sum(tree.memory() for tree in self.trees)

    def cpu_seconds(self) -> float:
        return sum(tree.cpu_seconds() for tree in self.trees)


@contextmanager
def lorakeet(adapters: dict[str, Path], settings: list[str]) -> Iterator[Fleet]:
    with ours.start(adapters, [f"slots={SLOTS}", *settings], AGENTS) as it:
        yield Fleet(it.cluster.url, [it.tree], lambda: it.turn(""), it.cluster.state)


@contextmanager
def vllm_router(model: Path, adapters: dict[str, Path], kv_bytes: int) -> Iterator[Fleet]:
    command = [
        *vllm_cpu.command(VENV / "vllm", model, adapters, SLOTS),
        *("--max-cpu-loras", len(adapters), "--max-model-len", LONG_PROMPT),
        # The smallest block that its CPU kernels take, which gives it the most hits.
        *("--kv-cache-memory-bytes", kv_bytes, "--block-size", 32),
        "--enable-prompt-tokens-details",
    ]
    with ExitStack() as stack:
        servers = []
        for core in sorted(os.sched_getaffinity(0))[:AGENTS]:
            environment = vllm_cpu.environment(VENV / "vllm", [core])
            servers.append(stack.enter_context(serve(command, environment)))
        for _, tree in servers:
            tree.resume()
        router = [VENV / "peer/bin/vllm-router", "--policy=cache_aware", "--log-level=error"]
        router += [f"--prometheus-host={HOST}", f"--prometheus-port={free_port()}"]
        router += ["--worker-urls", *(url for url, _ in servers)]
        url, tree = stack.enter_context(serve(router, {}))
        tree.resume()
        yield Fleet(url, [tree, *(tree for _, tree in servers)], ExitStack)
