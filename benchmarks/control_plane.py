"""The operator's figures in docs/reference/benchmarks.md. Run it alone: `make bench-operator`."""

import asyncio
import contextlib
import functools
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import yaml

import operator_load
from planning import measure_planning
from support.cluster import adapter_yaml, eventually
from support.kube.control_plane import ControlPlane
from support.kube.kubelet import Kubelet
from support.kube.release import API, MODEL, SMALL_POOL, Release, stand_in_agents
from support.models import make_adapter, make_tiny_model, random_prompt

APPLIES = 20
BURSTS = 3
ADAPTERS = 1000
AGENTS = 20
PINNED_SHARE = 10
IDLE_SECONDS = 70  # Longer than the operator's resync period.
AGENT_NICENESS = 15


def spread(values: Sequence[float], unit: str) -> str:
    return f"{statistics.median(values):.3g} {unit} ({min(values):.3g} to {max(values):.3g})"


class Readiness:
    """Notes when each Adapter turns Ready, from a watch, as `kubectl wait` does."""

    def __init__(self, plane: ControlPlane) -> None:
        self.ready_at: dict[str, float] = {}
        self.writes = 0
        version = plane.get(f"{API}/adapters")["metadata"]["resourceVersion"]
        threading.Thread(target=self._watch, args=(plane, version), daemon=True).start()

    def _watch(self, plane: ControlPlane, version: str) -> None:
        query = {"watch": "1", "resourceVersion": version}
        with (
            contextlib.suppress(Exception),  # It ends with the API server.
            plane.http.stream("GET", f"{API}/adapters", params=query, timeout=None) as events,
        ):
            for event in map(json.loads, events.iter_lines()):
                self.writes += event["type"] == "MODIFIED"
                for condition in event["object"].get("status", {}).get("conditions", ()):
                    if (condition["type"], condition["status"]) == ("Ready", "True"):
                        self.ready_at.setdefault(
                            event["object"]["metadata"]["name"], time.monotonic()
                        )


def manifest(name: str, uri: str, **spec: Any) -> dict[str, Any]:
    return yaml.safe_load(adapter_yaml(f"team-a/{name}", uri, **spec))


def create(release: Release, body: dict[str, Any]) -> None:
    release.plane.post(f"{API}/namespaces/team-a/adapters", body)


def distinct_copy(release: Release, name: str, adapter: Path) -> str:
    """Return the uri of a copy with a digest of its own, so that no agent has it already."""
    uri = release.put_files(f"team-a/{name}", adapter)
    config = release.adapters / "team-a" / name / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"revision": name}))
    return uri


def measure_apply(release: Release, adapter: Path) -> None:
    watch = Readiness(release.plane)
    seconds = []
    for name in (f"one-{n}" for n in range(APPLIES)):
        body = manifest(name, distinct_copy(release, name, adapter), pinned=True)
        start = time.monotonic()
        create(release, body)
        seconds.append(eventually(lambda name=name: watch.ready_at.get(name)) - start)
        release.complete(f"team-a/{name}", random_prompt(8), 1)
        release.delete(f"team-a/{name}")
    print(f"Apply to Ready, pinned: {spread(seconds, 's')}")


def measure_bursts(release: Release, adapter: Path) -> None:
    operator = psutil.Process(release.leader().process.pid)
    # In a cluster they have nodes of their own. Here they would starve the API server.
    for pod in release.kubelet.pods("agent"):
        for thread in psutil.Process(pod.process.pid).threads():
            os.setpriority(os.PRIO_PROCESS, thread.id, AGENT_NICENESS)
    watch = Readiness(release.plane)
    created = []
    converged = []
    writes = []
    for burst in range(BURSTS):
        release.delete_adapters()
        names = [f"burst-{burst}-{n}" for n in range(ADAPTERS)]
        bodies = [
            manifest(
                name,
                distinct_copy(release, name, adapter),
                pinned=n % PINNED_SHARE == 0,
                priority=n % 97,
            )
            for n, name in enumerate(names)
        ]
        time.sleep(35)  # Agents erase the last burst's files after 30 s.
        watch.ready_at.clear()
        watch.writes = 0
        start = time.monotonic()
        cpu = cpu_seconds(release)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(functools.partial(create, release), bodies))
        created.append(time.monotonic() - start)
        eventually(lambda names=names: all(name in watch.ready_at for name in names), 300)
        converged.append(max(watch.ready_at[name] for name in names) - start)
        used = {part: round(now - cpu[part], 1) for part, now in cpu_seconds(release).items()}
        print(f"  burst {burst}: {converged[-1]:.1f} s; CPU seconds {used}", file=sys.stderr)
        time.sleep(3)
        writes.append(watch.writes / ADAPTERS)
    watch.writes = 0
    time.sleep(IDLE_SECONDS)
    status = Path(f"/proc/{operator.pid}/status").read_text()
    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
    print(f"{ADAPTERS} Adapters on {AGENTS} agents, until all are Ready: {spread(converged, 's')}")
    print(f"  of which creating them: {spread(created, 's')}")
    print(f"  status writes for each Adapter: {spread(writes, 'writes')}")
    print(f"  writes in {IDLE_SECONDS} s of idleness afterwards: {watch.writes}")
    print(f"  the operator's peak memory: {peak / 1e6:.0f} MB")


def cpu_seconds(release: Release) -> dict[str, float]:
    return {
        part: sum(
            sum(psutil.Process(pod.process.pid).cpu_times()[:2])
            for pod in release.kubelet.pods(part)
        )
        for part in ("operator", "router", "agent")
    }


@contextlib.contextmanager
def cluster(folder: Path, model: Path) -> Iterator[Callable[[dict[str, Any]], Release]]:
    def new_folder() -> Path:
        return Path(tempfile.mkdtemp(dir=folder, prefix="x"))

    with ControlPlane(new_folder()) as plane, Kubelet(plane, new_folder()) as kubelet:
        yield lambda values: Release(kubelet, new_folder(), model, values)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = make_tiny_model(folder / "tiny-model")
        adapter = make_adapter(model, folder / "adapter", seed=0)
        with cluster(folder, model) as install:
            with install({"pools": {"default": SMALL_POOL}}) as release:
                measure_apply(release, adapter)
            pool = {"model": MODEL, "replicas": AGENTS}
            with install({"pools": {"default": pool}, "agent": stand_in_agents()}) as release:
                measure_bursts(release, adapter)
    for mode in operator_load.MODES:
        asyncio.run(operator_load.measure(mode, operator_load.ADAPTERS, operator_load.SECONDS))
    for label, seconds in measure_planning().items():
        print(f"{label}: {spread(seconds, 's')}")


if __name__ == "__main__":
    main()
