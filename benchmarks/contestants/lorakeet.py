"""`lorakeet up`, asked through its router."""

import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from contestants.processes import ProcessTree
from contestants.streaming import stream_all
from lorakeet_core.client.watch import RECONNECT_SECONDS
from support.cluster import Cluster, adapter_yaml, eventually
from support.models import SMOLLM
from workload import Reply, Request


class Lorakeet:
    name = "Lorakeet"
    has_cache = True

    def __init__(self, cluster: Cluster, tree: ProcessTree) -> None:
        self.cluster = cluster
        self.tree = tree

    @contextmanager
    def turn(self, race: str) -> Iterator[None]:
        with self.tree.running():
            # After a long suspension, the router takes its agent for lost and connects again.
            time.sleep(2 * RECONNECT_SECONDS)
            eventually(lambda: all(agent["ready"] for agent in self.cluster.agents().values()))
            yield

    def generate(self, requests: list[Request]) -> list[Reply]:
        addresses = [{"model": request.adapter or SMOLLM} for request in requests]
        return stream_all(self.cluster.url, requests, addresses)

    def cpu_seconds(self) -> float:
        return self.tree.cpu_seconds()

    def peak_memory(self) -> int:
        """The agent's, in bytes."""
        (pid,) = re.findall(r"is up after .*\(pid (\d+)", self.cluster.output)
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])

    def kv_bytes(self) -> tuple[float, float]:
        """What the device holds, and what it may hold."""
        device = 'tier="device"'
        return self._metric("kv_bytes", device), self._metric("kv_size_bytes", device)

    def _metric(self, name: str, label: str = "") -> float:
        found = re.search(rf"(?m)^lorakeet_{name}{{.*{label}.*}} (\S+)$", self.cluster.metrics())
        return float(found[1]) if found else 0.0


@contextmanager
def start(adapters: dict[str, Path], settings: list[str], agents: int = 1) -> Iterator[Lorakeet]:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        file.write("---\n".join(adapter_yaml(name, path) for name, path in adapters.items()))
        file.flush()
        flags = [f"--set={setting}" for setting in settings]
        # The peers run on the CPU, so Lorakeet must too. It is in float32 there.
        on_the_cpu = {"CUDA_VISIBLE_DEVICES": ""}
        with Cluster(
            file.name, "--model", SMOLLM, "--agents", agents, *flags, env=on_the_cpu
        ) as cluster:
            tree = ProcessTree(cluster.process.pid)
            tree.suspend()
            try:
                yield Lorakeet(cluster, tree)
            finally:
                tree.resume()
