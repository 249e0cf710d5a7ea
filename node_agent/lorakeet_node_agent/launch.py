"""What an agent starts from. `lorakeet up` sends a `Launch` down a pipe, and reads a `Launched`."""

from dataclasses import dataclass
from typing import Any

from lorakeet_core.names import DEFAULT_POOL, LOOPBACK

# How long an agent that does not drain may take to save KV.
FLUSH_SECONDS = 8.0
# In its state folder, if it starts a vLLM.
VLLM_LOG = "vllm.log"


@dataclass(frozen=True)
class Launch:
    name: str
    settings: dict[str, Any]
    """The pool's, as `PoolSettings` reads them."""
    model_dir: str
    state_dir: str
    token: str
    threads: int
    device_index: int = 0
    agents: int = 1
    """How many share the machine's GPUs. A vLLM counts once for each that it takes."""
    host: str = LOOPBACK
    port: int = 0
    drain_seconds: float | None = None
    """How long it may take to stop after SIGTERM. With None, it drops its requests at once."""
    kv_folder: str = ""
    """Its own, under each disk tier's path. By default, its name."""
    pool: str = DEFAULT_POOL
    vllm_url: str = ""
    """That of a vLLM which is being started for it."""


@dataclass(frozen=True)
class Launched:
    url: str = ""
    error: str = ""
