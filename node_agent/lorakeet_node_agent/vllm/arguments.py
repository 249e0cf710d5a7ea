"""What vLLM's server is started with. The chart's `_vllm.tpl` says the same."""

import json
from pathlib import Path

from lorakeet_core.names import LOOPBACK
from lorakeet_core.settings import PoolSettings
from lorakeet_core.vllm_arguments import LORA_RANKS
from lorakeet_node_agent.kv.options import DEFAULT_DEVICE_BYTES

ENVIRONMENT = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    # One that is left over from plain vLLM would lock the agent out.
    "VLLM_API_KEY": "",
    "VLLM_NO_USAGE_STATS": "1",
    # Its processes talk to each other over TCP too.
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def server_arguments(pool: PoolSettings, port: int, sockets: Path, *, on_cpu: bool) -> list[str]:
    """All but the model."""
    events = {
        "enable_kv_cache_events": True,
        "endpoint": f"ipc://{sockets}/events",
        "replay_endpoint": f"ipc://{sockets}/replay",
    }
    arguments = [
        *pool.vllm.extra_args,
        f"--host={LOOPBACK}",
        f"--port={port}",
        f"--dtype={pool.dtype.replace('auto', 'float32') if on_cpu else pool.dtype}",
        f"--tensor-parallel-size={pool.vllm.tensor_parallel_size}",
        f"--max-model-len={pool.max_model_len or 'auto'}",
        # With seats for the requests that keep adapters in their slots.
        f"--max-num-seqs={pool.max_seqs + pool.slots}",
        "--enable-lora",
        f"--max-loras={pool.slots}",
        f"--max-cpu-loras={pool.slots}",
        f"--max-lora-rank={min(rank for rank in LORA_RANKS if rank >= pool.max_rank)}",
        "--enable-prefix-caching",
        "--enable-prompt-tokens-details",
        "--generation-config=vllm",
        "--disable-uvicorn-access-log",
        f"--structured-outputs-config={_json({'backend': 'guidance'})}",
        f"--kv-events-config={_json(events)}",
    ]
    if size := pool.kv.device.size or DEFAULT_DEVICE_BYTES * on_cpu:
        arguments.append(f"--kv-cache-memory-bytes={size}")
    if pool.kv.ram.enabled and pool.kv.ram.size:
        offloading = {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {
                "cpu_bytes_to_use": pool.kv.ram.size,
                # A reply is part of the next turn's prompt.
                "offload_prompt_only": False,
            },
        }
        arguments.append(f"--kv-transfer-config={_json(offloading)}")
    return arguments


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True)
