"""A router over replicas of the same vLLM: Lorakeet's, or vllm-router with or without LMCache."""

import functools
import json
import os
import re
import signal
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from contestants import vllm_cpu
from contestants.lmcache import LmCache
from contestants.processes import HOST, START_SECONDS, ProcessTree, Server
from figures import machine
from lorakeet_cli.models import find_model
from lorakeet_core.config.settings import PoolSettings
from lorakeet_node_agent.engines.vllm.arguments import ENVIRONMENT, server_arguments
from lorakeet_node_agent.engines.vllm.launch import SERVER_MODULE
from support.cluster import Cluster, adapter_yaml, eventually
from support.models import SMOLLM, make_adapter, make_tiny_model
from support.ports import free_port
from workload import VOCABULARY

VENV = Path(__file__).parents[2] / ".venv"
PYTHON = VENV / "vllm/bin/python"
CORES = 2
RANK = 8
# This is the smallest block that vLLM's CPU kernels take, which gives the most hits.
SLOTS = 8
BLOCK_TOKENS = 32
FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Setup:
    """What every stack is given. The sizes are a replica's, in tokens."""

    model: Path
    adapters: dict[str, Path]
    folder: Path
    """It is on the disk that the tiers use."""
    replicas: int
    context: int
    device: int
    ram: int
    disk: int

    def bytes_of(self, tokens: int) -> int:
        config = AutoConfig.from_pretrained(self.model)
        values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        return tokens * values * FLOAT32_BYTES

    def pool(self) -> dict:
        """Return the settings from which the arguments of every stack's vLLM are made."""
        extra = ["--enforce-eager", f"--block-size={BLOCK_TOKENS}"]
        return {
            "model": str(self.model),
            "engine": "vllm",
            "vllm": {"python": str(PYTHON), "extraArgs": extra},
            "dtype": "float32",
            "slots": SLOTS,
            "maxRank": RANK,
            "maxModelLen": self.context,
            "kv": {"device": {"size": self.bytes_of(self.device)}, "ram": {"enabled": False}},
        }


@contextmanager
def prepare(
    disk: str, quick: bool, adapters: int, replicas: int, sizes: dict[str, int]
) -> Iterator[Setup]:
    """Keep this process and its servers to two cores, and make the model's adapters."""
    if len(cores := sorted(os.sched_getaffinity(0))) < CORES:
        sys.exit(f"this benchmark needs {CORES} cores")
    os.sched_setaffinity(0, cores[:CORES])
    # The servers would outlive us, so these must unwind as Ctrl-C does.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    disable_progress_bar()
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory(dir=disk) as temporary:
        folder = Path(temporary).resolve()
        model = _make_model(folder / "model", quick)
        yield Setup(model, _make_adapters(model, folder, adapters), folder, replicas, **sizes)


def _make_model(folder: Path, quick: bool) -> Path:
    if not quick:
        return find_model(SMOLLM)
    make_tiny_model(folder, vocab_size=VOCABULARY, head_dim=64)
    AutoTokenizer.from_pretrained(find_model(SMOLLM)).save_pretrained(folder)
    return folder


def _make_adapters(model: Path, folder: Path, count: int) -> dict[str, Path]:
    """PEFT makes the first, and the others are its weights shuffled, which is much quicker."""
    adapters = {f"adapter-{n}": folder / f"adapter-{n}" for n in range(count)}
    first, *others = adapters.values()
    make_adapter(model, first, 0, RANK, strength=0.02)
    weights = load_file(first / "adapter_model.safetensors")
    for path in others:
        path.mkdir()
        (path / "adapter_config.json").write_bytes((first / "adapter_config.json").read_bytes())
        shuffled = {name: rows[torch.randperm(len(rows))] for name, rows in weights.items()}
        save_file(shuffled, path / "adapter_model.safetensors")
    return adapters


@functools.cache
def _vllm_environment() -> dict[str, str]:
    return vllm_cpu.environment(VENV / "vllm") | {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        # The worker then runs in the engine's process, as with one GPU, and none spins for another.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "TORCHDYNAMO_DISABLE": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }


class Fleet(ABC):
    url: str

    @abstractmethod
    def trees(self) -> list[ProcessTree]: ...

    @abstractmethod
    def restart(self, replica: int) -> None:
        """Return once the replica takes requests again."""

    def disk_reads(self) -> int:
        return sum(tree.disk_reads() for tree in self.trees())

    def cpu_seconds(self) -> float:
        return sum(tree.cpu_seconds() for tree in self.trees())

    def memory(self) -> int:
        return sum(tree.memory() for tree in self.trees())

    def pin(self, cores: list[int]) -> None:
        for tree in self.trees():
            tree.pin(cores)


class LorakeetFleet(Fleet):
    def __init__(self, cluster: Cluster) -> None:
        self.url = cluster.url
        self._cluster = cluster

    def trees(self) -> list[ProcessTree]:
        return [ProcessTree(self._cluster.process.pid)]

    def written_bytes(self) -> int:
        agents = self._cluster.agents().values()
        return sum(agent["tiers"]["fast"]["writtenBytes"] for agent in agents)

    def restart(self, replica: int) -> None:
        """End an agent with its vLLM, and wait for the one that `lorakeet up` starts."""
        name = f"default-{replica}"

        def pids() -> list[str]:
            return re.findall(rf"{name} is up after .*\(pid (\d+)", self._cluster.output)

        before = pids()
        psutil.Process(int(before[-1])).terminate()
        eventually(lambda: pids() != before, START_SECONDS, 0.2)
        eventually(lambda: self._cluster.agents().get(name, {}).get("ready"), interval=0.2)


@contextmanager
def lorakeet(setup: Setup, *, tiers: bool, policy: str = "lorakeet") -> Iterator[LorakeetFleet]:
    with tempfile.TemporaryDirectory(dir=setup.folder) as temporary:
        folder = Path(temporary)
        pool = setup.pool()
        if tiers:
            pool["kv"]["ram"] = {"size": setup.bytes_of(setup.ram)}
            pool["kv"]["fast"] = {"path": str(folder / "kv"), "size": setup.bytes_of(setup.disk)}
            # The default suits longer chats than these, which are scaled down for a CPU.
            pool["kv"]["fast"]["minTokens"] = 256
        settings = folder / "settings.json"
        settings.write_text(json.dumps({"pools": {"default": pool}, "routing": {"policy": policy}}))
        adapters = folder / "adapters.yaml"
        adapters.write_text("---\n".join(adapter_yaml(*each) for each in setup.adapters.items()))
        flags = [f"--config={settings}", f"--agents={setup.replicas}"]
        with Cluster(adapters, *flags, env=_vllm_environment()) as cluster:
            for name in setup.adapters:
                cluster.wait_ready(name)
            yield LorakeetFleet(cluster)


@dataclass
class _Replica:
    url: str
    vllm: Server
    own_cache: Server | None


class PeerFleet(Fleet):
    def __init__(
        self, url: str, router: Server, replicas: list[_Replica], caches: list[LmCache]
    ) -> None:
        self.url = url
        self._caches = caches
        self._router = router
        self._replicas = replicas

    def trees(self) -> list[ProcessTree]:
        servers = [self._router, *(each.vllm for each in self._replicas)]
        return [server.tree for server in [*servers, *(each.server for each in self._caches)]]

    def restart(self, replica: int) -> None:
        """Take a replica out of the router, let its requests end, and start it afresh."""
        chosen = self._replicas[replica]
        servers = list(filter(None, [chosen.vllm, chosen.own_cache]))
        with httpx.Client(trust_env=False, timeout=60) as http:
            worker = {"url": chosen.url}
            http.post(f"{self.url}/remove_worker", params=worker).raise_for_status()
            load = f"{chosen.url}/load"
            eventually(lambda: http.get(load).json()["server_load"] == 0, interval=0.2)
            for server in servers:
                server.stop()
            for server in servers:
                server.start()
            for server in servers:
                server.wait_until_healthy()
            http.post(f"{self.url}/add_worker", params=worker).raise_for_status()


@contextmanager
def vllm_router(setup: Setup, policy: Sequence[str], *, caches: int = 0) -> Iterator[PeerFleet]:
    """With `caches` LMCache servers, which divide the RAM and disk of all replicas among them."""
    with ExitStack() as stack:
        lmcaches = []
        for _ in range(caches):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=setup.folder)))
            ram = setup.bytes_of(setup.ram) * setup.replicas // caches
            disk = setup.bytes_of(setup.disk) * setup.replicas // caches
            lmcaches.append(LmCache(VENV, ram, disk, folder, BLOCK_TOKENS))
            stack.enter_context(lmcaches[-1].server)
        replicas = []
        for index in range(setup.replicas):
            cache = lmcaches[index % caches] if caches else None
            url, vllm = _vllm(setup, cache, stack)
            own_cache = cache.server if cache and caches == setup.replicas else None
            replicas.append(_Replica(url, vllm, own_cache))
        for server in [*(each.server for each in lmcaches), *(each.vllm for each in replicas)]:
            server.wait_until_healthy()
        port = free_port()
        url = f"http://{HOST}:{port}"
        command = [
            *(VENV / "peer/bin/vllm-router", f"--host={HOST}", f"--port={port}", *policy),
            *(f"--prometheus-host={HOST}", f"--prometheus-port={free_port()}"),
            *("--log-level=warning", "--worker-startup-check-interval=1"),
            *("--worker-urls", *(each.url for each in replicas)),
        ]
        router = stack.enter_context(Server(command, {}, f"{url}/health"))
        router.wait_until_healthy()
        yield PeerFleet(url, router, replicas, lmcaches)


def _vllm(setup: Setup, cache: LmCache | None, stack: ExitStack) -> tuple[str, Server]:
    port = free_port()
    url = f"http://{HOST}:{port}"
    sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    pool = PoolSettings.model_validate(setup.pool())
    command = [
        *(PYTHON, "-P", "-m", SERVER_MODULE, f"--model={setup.model}"),
        *server_arguments(pool, port, sockets, on_cpu=True),
        # Every adapter stays in RAM, as it does in an agent.
        f"--max-cpu-loras={max(len(setup.adapters), SLOTS)}",
        *("--lora-modules", *(f"{name}={path}" for name, path in setup.adapters.items())),
        "--enable-server-load-tracking",
    ]
    environment = _vllm_environment() | ENVIRONMENT
    if cache:
        command.append(cache.vllm_argument())
        environment |= cache.environment
    return url, stack.enter_context(Server(command, environment, f"{url}/health"))
