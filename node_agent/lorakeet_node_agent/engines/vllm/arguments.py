"""What vLLM's server is started with. `make generate` copies these tables into the chart."""

import json
from pathlib import Path
from string import Template

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.names import LOOPBACK
from lorakeet_node_agent.engines.vllm.sizes import LEAST_AUTO_SEQS, least_slots, slot_rank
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

_CONNECTOR = (
    '--kv-transfer-config={"kv_connector":"LorakeetConnector",'
    '"kv_connector_module_path":"lorakeet_connector.connector","kv_role":"kv_both",'
    '"kv_load_failure_policy":"recompute","kv_connector_extra_config":{"sockets":"${kv_sockets}"}}'
)

# These come before the pool's extra arguments, which may override them.
DEFAULT_ARGUMENTS = [
    # A vision tower then takes no memory, and needs no processor.
    "--language-model-only",
    # Mistral's repositories also have its own format, which vLLM would prefer. Guidance refuses
    # that tokenizer, and that model has other module names than adapters do.
    "--tokenizer-mode=hf",
    "--config-format=hf",
    "--load-format=hf",
    # Every mixture of experts then takes LoRA for each expert apart, as the agent writes it.
    "--enable-mixed-moe-lora-format",
]

# `server_arguments` and the chart's `_vllm.tpl` fill these in, and omit one whose value is 0.
ARGUMENTS = [
    f"--host={LOOPBACK}",
    "--port=${port}",
    "--dtype=${dtype}",
    "--tensor-parallel-size=${tensor_parallel_size}",
    "--max-model-len=${max_model_len}",
    "--max-num-seqs=${max_num_seqs}",
    "--enable-lora",
    "--max-loras=${slots}",
    "--max-cpu-loras=${slots}",
    "--max-lora-rank=${rank}",
    "--enable-prefix-caching",
    "--enable-prompt-tokens-details",
    "--generation-config=vllm",
    "--disable-uvicorn-access-log",
    '--structured-outputs-config={"backend":"guidance"}',
    '--kv-events-config={"enable_kv_cache_events":true,'
    '"endpoint":"ipc://${sockets}/events","replay_endpoint":"ipc://${sockets}/replay"}',
    "--kv-cache-memory-bytes=${device_bytes}",
    _CONNECTOR,
]


def server_arguments(pool: PoolSettings, port: int, sockets: Path, *, on_cpu: bool) -> list[str]:
    """Return all of the server's arguments but the model. The plugin may raise what is `auto`."""
    # A disk that is off may be switched on live, if it has a path.
    has_tiers = pool.kv.ram.enabled or pool.kv.fast.path or pool.kv.cold.path
    values = {
        "port": port,
        "dtype": pool.dtype.replace("auto", "float32") if on_cpu else pool.dtype,
        "tensor_parallel_size": pool.vllm.tensor_parallel_size,
        "max_model_len": pool.max_model_len or "auto",
        # The extra sequences are for the requests that keep adapters in their slots.
        "max_num_seqs": (pool.fixed_max_seqs or LEAST_AUTO_SEQS) + least_slots(pool),
        "slots": least_slots(pool),
        "rank": slot_rank(pool.max_rank),
        "sockets": _inside_json(sockets),
        "device_bytes": pool.kv.device.size or (DEFAULT_DEVICE_BYTES if on_cpu else 0),
        "kv_sockets": _inside_json(sockets) if has_tiers else 0,
    }
    wanted = (t for t in map(Template, ARGUMENTS) if all(values[v] for v in t.get_identifiers()))
    fixed = (template.substitute(values) for template in wanted)
    return [*DEFAULT_ARGUMENTS, *pool.vllm.extra_args, *fixed]


def connector_argument(sockets: Path | str) -> str:
    """Return the flag that makes vLLM load the connector, and listen in `sockets`."""
    return Template(_CONNECTOR).substitute(kv_sockets=_inside_json(sockets))


def _inside_json(path: Path | str) -> str:
    return json.dumps(str(path))[1:-1]
