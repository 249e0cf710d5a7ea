"""What the chart's `_vllm.tpl` has to know of the Python code."""

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.config.vllm_arguments import LORA_RANKS, REFUSED_ARGUMENTS, WHOLE_NAMES
from lorakeet_core.types import Json
from lorakeet_node_agent.engines.vllm.launch import ENVIRONMENT

_DEFAULTS_USED = {"vllm", "dtype", "kernels", "slots", "max_rank", "max_seqs", "kv"}


def vllm_facts() -> Json:
    pool = PoolSettings.model_validate({"model": "any", "engine": "vllm"})
    return {
        "defaults": pool.model_dump(include=_DEFAULTS_USED, by_alias=True, exclude_none=True),
        "environment": ENVIRONMENT,
        "loraRanks": list(LORA_RANKS),
        "refusedArguments": REFUSED_ARGUMENTS,
        "wholeNames": list(WHOLE_NAMES),
    }
