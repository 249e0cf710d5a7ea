"""The slots and batch that a vLLM is started with, and those that its agent then uses."""

from collections.abc import Mapping

from lorakeet_connector.messages import MAX_SEQS_LABEL, MORE_SEQS, ON_GPU_LABEL, SLOT_MEMORY
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.config.vllm_arguments import LORA_RANKS
from lorakeet_node_agent.admission.adapter_memory import MIN_AUTO_SLOTS, auto_max_seqs
from lorakeet_node_agent.model.config import ModelShapes

LEAST_AUTO_SEQS = auto_max_seqs(on_gpu=False)
MORE_AUTO_SEQS = auto_max_seqs(on_gpu=True) - LEAST_AUTO_SEQS


def least_slots(pool: PoolSettings) -> int:
    return pool.fixed_slots or max(MIN_AUTO_SLOTS, (pool.max_pinned or 0) + 1)


def sizing_environment(pool: PoolSettings) -> dict[str, str]:
    """Return the variables that let the plugin raise what is `auto`."""
    return {
        SLOT_MEMORY: "" if pool.fixed_slots else str(pool.adapters.device_size or "auto"),
        MORE_SEQS: "" if pool.fixed_max_seqs else str(MORE_AUTO_SEQS),
    }


def max_seqs(pool: PoolSettings, labels: Mapping[str, str], slots: int) -> int:
    """Return the batch's size. Only the plugin's labels tell how many sequences a vLLM runs."""
    most = auto_max_seqs(on_gpu=labels.get(ON_GPU_LABEL) == "True")
    has = int(labels.get(MAX_SEQS_LABEL, 0)) - slots
    return pool.fixed_max_seqs or max(min(has, most), LEAST_AUTO_SEQS)


def slot_rank(max_rank: int) -> int:
    return min(rank for rank in LORA_RANKS if rank >= max_rank)


def slot_bytes(shapes: ModelShapes, max_rank: int, width: int) -> int:
    """Return a slot's memory, which has room for every module, the embedding and the head."""
    layout = shapes.layout
    widths = 2 * (shapes.vocab_size + shapes.hidden_size) + sum(map(sum, layout.linears.values()))
    widths += sum(3 * x.number * (x.hidden_size + x.width) for x in layout.experts.values())
    return slot_rank(max_rank) * widths * width
