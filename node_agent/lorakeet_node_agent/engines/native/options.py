"""The options that the built-in engine starts with."""

from dataclasses import dataclass, field

from lorakeet_node_agent.kv.options import TierOptions


@dataclass(frozen=True)
class NativeOptions:
    kv_bytes: int | None
    """The KV cache's size. With None, a GPU's is sized from its free memory."""
    slots: int | None
    """With None, as many adapters as fit in their memory."""
    max_rank: int
    max_model_len: int | None = None
    max_seqs: int | None = None
    adapter_device_bytes: int | None = None
    adapter_ram_bytes: int = 1024**3
    dtype: str = "auto"
    kernels: str = "auto"
    threads: int = 1
    device_index: int = 0
    """The index of the GPU to take, modulo how many there are."""
    agents: int = 1
    """How many agents share the machine's GPUs, with device indices from 0."""
    step_tokens: int | None = None
    overlaps: bool | None = None
    """Whether a step is launched before the last has ended. With None, only a GPU does that."""
    tiers: TierOptions = field(default_factory=TierOptions)
