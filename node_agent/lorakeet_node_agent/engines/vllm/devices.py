"""Finds out what a vLLM would run on, and chooses an agent's GPUs."""

import os
import re
from dataclasses import dataclass

from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.config.vllm_arguments import NO_FLOAT32
from lorakeet_core.errors import SetupError
from lorakeet_node_agent.launch import Launch

# vLLM's interpreter runs this. Our own torch cannot say, since only one of the two may have CUDA.
QUESTION = """\
from vllm.platforms import current_platform as platform
kind = platform.device_type
print(f"devices: {kind}:{platform.device_count() if kind == 'cuda' else 0}")
"""
ANSWER = re.compile(r"^devices: (\w*):(\d+)$", re.MULTILINE)


@dataclass(frozen=True)
class Devices:
    kind: str
    """vLLM's name for them. It is `cuda` for AMD's GPUs too, and empty if vLLM found none."""
    gpus: int

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    def check(self, pool: PoolSettings) -> None:
        if not self.kind or (self.kind == "cuda" and not self.gpus):
            raise SetupError("vLLM finds no GPU, and it is not a build for CPUs")
        if self.gpus and pool.dtype == "float32":
            raise SetupError(NO_FLOAT32)

    def environment(self, pool: PoolSettings, launch: Launch) -> dict[str, str]:
        """Return the variables that give vLLM its share. One that the user set for threads wins."""
        if self.gpus:
            return {"CUDA_VISIBLE_DEVICES": ",".join(self._own_gpus(pool, launch))}
        threads = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(launch.threads)}
        return {name: os.environ.get(name, value) for name, value in threads.items()}

    def _own_gpus(self, pool: PoolSettings, launch: Launch) -> list[str]:
        """Return this agent's GPUs. None is shared, since vLLM takes nearly all of its memory."""
        if launch.agents > self.gpus:
            raise SetupError(
                f"the agents need {launch.agents} GPUs, and there are {self.gpus}: "
                "lower --agents or vllm.tensorParallelSize"
            )
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else list(map(str, range(self.gpus)))
        # An only agent gets them all, for whatever parallelism its extra arguments ask.
        wanted = pool.vllm.tensor_parallel_size
        return names if launch.agents == wanted else names[launch.device_index :][:wanted]
