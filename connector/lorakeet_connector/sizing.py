"""Gives vLLM more LoRA slots and sequences than its arguments say, as far as memory allows.

Only vLLM's own process sees both the model and the device. The arguments have the least numbers,
so a vLLM that cannot be sized starts with those. The agent reads the outcome from the metrics.
"""

import copy
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorakeet_connector.messages import (
    HOST_MEMORY,
    MAX_SEQS_LABEL,
    MORE_SEQS,
    ON_GPU_LABEL,
    SLOT_MEMORY,
)

GIB = 1024**3
# Slots may take this much of the device's memory that the weights leave.
DEVICE_SHARE = 0.25
# Added slots may take this much of the spare RAM, which several servers on a machine each see.
HOST_SHARE = 0.125
# Each LoRA kernel launches programs for every slot, in use or not.
MOST_SLOTS = 128
# The kernels find a slot in a module's stack of matrices with a signed 32-bit offset.
_MOST_ELEMENTS = 2**31 - 1
# vLLM needs about this much for itself on each GPU, and of RAM for each rank.
_DEVICE_RESERVE = 6 * GIB
HOST_RESERVE = 8 * GIB
# vLLM refuses more sequences than a step has tokens, and a step has at least this many by default.
_STEP_TOKENS = 2048
# Sampling holds several copies of a sequence's logits, in float32.
_BYTES_PER_LOGIT = 32
_STATE_SPACE_BYTES = GIB // 4

log = logging.getLogger("vllm.lorakeet")


@dataclass(frozen=True)
class Memory:
    """What a server has and needs, in bytes. The device is one GPU, or a CPU's RAM."""

    device: int
    host: int
    weights: int
    kv: int
    """The KV cache's size if one is given, or else the longest sequence's KV."""
    slot: int
    sequence: int
    """What a running sequence takes besides its KV."""
    ranks: int = 1
    on_gpu: bool = True
    has_state: bool = False
    """Whether each sequence keeps the state of linear or state-space layers in the KV cache."""
    largest_matrix: int = 1
    """The elements in a slot's largest matrix."""
    requested: int = 0
    """The RAM that is set aside for the server, if any. A pod that takes more may be evicted."""

    def more_slots(self, slots: int) -> int:
        """Return how many slots may be added. Each rank keeps a copy of each in RAM as well."""
        taken = self.ranks * HOST_RESERVE
        copies = self.ranks
        if not self.on_gpu:
            taken += self.ranks * (self.weights + self.kv)
            copies *= 2
        host = min(int(HOST_SHARE * (self.host - taken)), (self.requested or self.host) - taken)
        limits = (
            int(DEVICE_SHARE * (self.device - self.weights)) // self.slot - slots,
            self._spare(slots) // (self.slot + self.sequence),
            host // (copies * self.slot),
            MOST_SLOTS - slots,
        )
        return max(min(limits), 0)

    def more_sequences(self, slots: int) -> int:
        """Return how many sequences may be added, beside one for each slot."""
        return max(self._spare(slots) // self.sequence - slots, 0) if self.on_gpu else 0

    def _spare(self, slots: int) -> int:
        return self.device - _DEVICE_RESERVE - self.weights - self.kv - slots * self.slot


def grow(arguments: Any, memory: Memory, slot_memory: str, more_seqs: int) -> None:
    """Raise the numbers in vLLM's arguments. The last two are as the environment gives them."""
    most = arguments.max_num_batched_tokens or _STEP_TOKENS
    if memory.has_state and memory.on_gpu and arguments.kv_cache_memory_bytes:
        # vLLM does not start unless the cache has a block for each sequence's state.
        most = min(most, memory.kv // _STATE_SPACE_BYTES)
    # Each added slot comes with a sequence.
    room = max(most - arguments.max_num_seqs, 0)
    if slot_memory == "auto":
        slots = memory.more_slots(arguments.max_loras)
    else:
        slots = max(int(slot_memory or 0) // memory.slot - arguments.max_loras, 0)
    addressable = max(_MOST_ELEMENTS // memory.largest_matrix - arguments.max_loras, 0)
    slots = min(slots, room, addressable)
    arguments.max_loras += slots
    arguments.max_cpu_loras = arguments.max_loras
    sequences = min(more_seqs, memory.more_sequences(arguments.max_loras), room - slots)
    arguments.max_num_seqs += slots + sequences


def size_at_start() -> None:
    """Size the server as it reads its arguments, and put its batch size in its metrics."""
    from vllm.config import CacheConfig
    from vllm.engine.arg_utils import EngineArgs

    create_config = EngineArgs.create_engine_config
    cache_labels = CacheConfig.metrics_info
    labels: dict[str, str] = {}

    def create(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        # They are taken out, so that nothing is sized twice.
        slot_memory = os.environ.pop(SLOT_MEMORY, "")
        more_seqs = os.environ.pop(MORE_SEQS, "")
        try:
            if slot_memory or more_seqs:
                grow(arguments, _measure(arguments), slot_memory, int(more_seqs or 0))
        except Exception as error:
            log.warning("the model cannot be sized, so slots and maxSeqs stay low: %r", error)
        config = create_config(arguments, *args, **kwargs)
        with suppress(AttributeError):
            labels[MAX_SEQS_LABEL] = str(config.scheduler_config.max_num_seqs)
            labels[ON_GPU_LABEL] = str(config.device_config.device_type != "cpu")
        return config

    EngineArgs.create_engine_config = create
    CacheConfig.metrics_info = lambda cache: cache_labels(cache) | labels


def _measure(arguments: Any) -> Memory:
    """Estimate from above: nothing counts as quantised, and no slot as split over GPUs."""
    from vllm.platforms import current_platform as platform

    model = arguments.create_model_config()
    width = model.dtype.itemsize
    shapes = _parameter_shapes(model.hf_text_config)
    matrices = [shape for shape in shapes if len(shape) > 1]
    # A weight with three dimensions has a matrix for each expert, and may hold two side by side.
    widths = sum(s[:-2].numel() * (s[-2] + s[-1] * (len(s) - 1)) for s in matrices)
    split = arguments.tensor_parallel_size
    ranks = split * arguments.pipeline_parallel_size
    layers = -(-model.get_total_num_hidden_layers() // arguments.pipeline_parallel_size)
    heads = -(-model.get_total_num_kv_heads() // split)
    context = 2 * layers * heads * model.get_head_size() * width * model.max_model_len
    host = free_ram()
    on_gpu = not platform.is_cpu()
    device = host // ranks
    if on_gpu:
        device = int(platform.get_device_total_memory() * arguments.gpu_memory_utilization)
    has_state = model.is_hybrid or model.is_attention_free
    return Memory(
        device=device,
        host=host,
        weights=sum(shape.numel() for shape in shapes) * width // ranks,
        kv=arguments.kv_cache_memory_bytes or context,
        slot=arguments.max_lora_rank * widths * width,
        sequence=model.get_vocab_size() * _BYTES_PER_LOGIT + has_state * _STATE_SPACE_BYTES,
        ranks=ranks,
        on_gpu=on_gpu,
        has_state=has_state,
        largest_matrix=arguments.max_lora_rank * max(max(shape) for shape in matrices),
        requested=int(os.environ.get(HOST_MEMORY) or 0),
    )


def _parameter_shapes(config: Any) -> list[Any]:
    """Return the shapes of the model's weights, from transformers' model with no memory."""
    import torch
    from transformers import AutoModel

    create: Callable[..., Any] = AutoModel.from_config
    with torch.device("meta"):
        model = create(copy.deepcopy(config), trust_remote_code=False)
    head = model.get_input_embeddings().weight.shape
    return [head, *(weight.shape for weight in model.parameters())]


def free_ram(root: Path = Path("/")) -> int:
    """Return the machine's available RAM, or the container's limit if that is less."""
    words = (root / "proc/meminfo").read_text().split()
    sizes = [int(words[words.index("MemAvailable:") + 1]) * 1024]
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            sizes.append(int((root / "sys/fs/cgroup" / limit).read_text()))
    return min(sizes)
