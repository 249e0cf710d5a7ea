"""LMCache's cache server, with RAM and a disk, and what vLLM needs to use it."""

import json
from pathlib import Path

from contestants.processes import HOST, Server
from support.ports import free_port

GIB = 1024**3
# Its defaults leave a fifth of the disk empty, and then evict another fifth at once.
WATERMARK = 0.95
EVICTED_SHARE = 0.05


class LmCache:
    """Its coordinator and controller stay off, since it is given the address of neither."""

    def __init__(self, venv: Path, ram: int, disk: int, folder: Path, chunk_tokens: int) -> None:
        self._port = free_port()
        http_port = free_port()
        health_url = f"http://{HOST}:{http_port}/healthcheck"
        self.environment = {
            "PYTHONPATH": str(venv / "lmcache"),
            "LMCACHE_TRACK_USAGE": "false",
            "LMCACHE_LOG_LEVEL": "WARNING",
            "DO_NOT_TRACK": "1",
            "OMP_NUM_THREADS": "1",
        }
        files = {
            "type": "fs_native",
            "base_path": str(folder),
            # Lorakeet's reads pass the page cache by too. It would be RAM beyond the tier's size.
            "use_odirect": True,
            "max_capacity_gb": disk / GIB,
            "eviction": {
                "eviction_policy": "LRU",
                "trigger_watermark": WATERMARK,
                "eviction_ratio": EVICTED_SHARE,
            },
        }
        command = [
            *(venv / "vllm/bin/python", venv / "lmcache/bin/lmcache", "server"),
            *(f"--host={HOST}", f"--port={self._port}"),
            *(f"--http-host={HOST}", f"--http-port={http_port}"),
            *(f"--chunk-size={chunk_tokens}", "--max-workers=2", "--disable-observability"),
            *(f"--l1-size-gb={ram / GIB}", "--no-l1-use-lazy", "--eviction-policy=LRU"),
            f"--l2-adapter={json.dumps(files)}",
            # RAM then only stages what the disk reads and writes. By default it keeps copies, and
            # whatever arrives while it is full is neither stored nor restored.
            "--l2-store-policy=skip_l1",
        ]
        self.server = Server(command, self.environment, health_url)

    def vllm_argument(self) -> str:
        config = {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {
                "lmcache.mp.host": f"tcp://{HOST}",
                "lmcache.mp.port": self._port,
                # The server then copies straight into vLLM's blocks, as it does on a GPU.
                "lmcache.mp.mp_transfer_mode": "lmcache_driven",
                # A waiting request's KV is read while it waits.
                "lmcache.mp.eager_prefetch": True,
            },
        }
        return f"--kv-transfer-config={json.dumps(config)}"
