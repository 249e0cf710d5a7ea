"""What an agent starts from. `lorakeet up` sends a `Launch` down a pipe, and reads a `Launched`."""

from dataclasses import dataclass
from typing import Any

from lorakeet_core.names import DEFAULT_POOL, LOOPBACK

# An agent that does not drain may take this long to save KV.
FLUSH_SECONDS = 8.0
# After that, a vLLM that the agent started may take this long to end.
VLLM_STOP_SECONDS = 8.0
# An agent that starts a vLLM keeps this file in its state folder.
VLLM_LOG = "vllm.log"


@dataclass(frozen=True)
class Launch:
    name: str
    settings: dict[str, Any]
    """These are the pool's settings, as `PoolSettings` reads them."""
    model_dir: str
    state_dir: str
    token: str
    threads: int
    device_index: int = 0
    agents: int = 1
    """This many agents share the machine's GPUs. A vLLM counts once for each GPU that it takes."""
    host: str = LOOPBACK
    port: int = 0
    drain_seconds: float | None = None
    """The agent may take this long to stop after SIGTERM. With None, it drops its requests."""
    kv_folder: str = ""
    """This is the agent's folder under each disk tier's path. It defaults to the agent's name."""
    pool: str = DEFAULT_POOL
    vllm_url: str = ""
    """This is the URL of a vLLM that something else is starting for the agent."""
    vllm_hang_file: str = ""
    """The agent creates this file when that vLLM hangs, so that its liveness probe fails."""


@dataclass(frozen=True)
class Launched:
    url: str = ""
    error: str = ""
