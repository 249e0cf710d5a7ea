"""What the chart's templates take from the Python code, through files/vllm.yaml."""

from lorakeet_connector.messages import HOST_MEMORY, MORE_SEQS, SLOT_MEMORY
from lorakeet_connector.sizing import HOST_RESERVE
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.config.vllm_arguments import (
    LORA_RANKS,
    NO_FLOAT32,
    REFUSED_ARGUMENTS,
    WHOLE_NAMES,
)
from lorakeet_core.types import Json
from lorakeet_node_agent.admission.adapter_memory import MIN_AUTO_SLOTS
from lorakeet_node_agent.engines.vllm.arguments import ARGUMENTS, DEFAULT_ARGUMENTS, ENVIRONMENT
from lorakeet_node_agent.engines.vllm.sizes import LEAST_AUTO_SEQS, MORE_AUTO_SEQS
from lorakeet_node_agent.kv.options import DEFAULT_DEVICE_BYTES, TierOptions

_DEFAULTS_USED = {"vllm", "dtype", "kernels", "max_rank", "kv"}


def vllm_facts() -> Json:
    pool = PoolSettings.model_validate({"model": "any", "engine": "vllm"})
    return {
        "defaults": pool.model_dump(include=_DEFAULTS_USED, by_alias=True, exclude_none=True),
        "arguments": ARGUMENTS,
        "defaultArguments": DEFAULT_ARGUMENTS,
        "cpuDeviceBytes": DEFAULT_DEVICE_BYTES,
        "diskSize": pool.adapters.disk_size,
        "adapterRamSize": pool.adapters.ram_size,
        "queueBytes": TierOptions.queue_bytes,
        "environment": ENVIRONMENT,
        "leastAutoSlots": MIN_AUTO_SLOTS,
        "leastAutoSeqs": LEAST_AUTO_SEQS,
        "sizing": {
            "slotMemory": SLOT_MEMORY,
            "hostMemory": HOST_MEMORY,
            "rankBytes": HOST_RESERVE,
            "moreSeqs": MORE_SEQS,
            "moreAutoSeqs": MORE_AUTO_SEQS,
        },
        "loraRanks": list(LORA_RANKS),
        "noFloat32": NO_FLOAT32,
        "refusedArguments": REFUSED_ARGUMENTS,
        "wholeNames": list(WHOLE_NAMES),
    }
