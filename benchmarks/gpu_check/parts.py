"""The parts, and the processes that run them."""

import sys
from dataclasses import dataclass, field

PYTEST = (sys.executable, "-m", "pytest", "-v", "--tb=short")
ENGINE_TESTS = (
    "tests/unit/node_agent/kv",
    "tests/unit/node_agent/engines/test_sampler.py",
    "tests/unit/node_agent/engines/test_kv_size.py",
    "tests/integration/kv",
    "tests/integration/engine/test_engine.py",
    "tests/integration/engine/test_base_models.py",
    "tests/integration/engine/test_peft_options.py",
    "tests/integration/engine/test_overlap.py",
    "tests/integration/engine/test_out_of_memory.py",
)
# A sanitizer is up to a hundred times slower, so it gets the small shapes.
SANITIZED_TESTS = (
    "tests/integration/gpu/test_kernels.py::test_attention_over_many_tiles_and_splits",
    "tests/integration/gpu/test_kernels.py::test_more_heads_than_a_tile_holds",
    "tests/integration/gpu/test_kernels.py::test_mixed_ranks_over_many_tiles_and_splits",
    "tests/integration/gpu/test_kernels.py::test_other_head_sizes_at_the_highest_rank[80]",
    "tests/integration/gpu/test_noise.py",
)
OUR_KERNELS = "^_(add_|attend_|expand|merge_|rotate_|shrink|silu_)"

TESTS = ("kernel-tests", "engine-tests")
SANITIZERS = ("memcheck", "racecheck")
# Those in one group share a process, since an engine takes long to start.
BENCHMARK_GROUPS = (
    ("decode", "adapters", "batch", "sampling", "loading", "prefill", "profile"),
    ("serving",),
    ("zipf",),
    ("ram", "disk"),
    ("accuracy",),
    ("first-token", "batch-peft", "mixed"),
)
BENCHMARKS = tuple(part for group in BENCHMARK_GROUPS for part in group)
PARTS = (*TESTS, *BENCHMARKS, *SANITIZERS)


@dataclass(frozen=True)
class Run:
    name: str
    command: tuple[str, ...]
    log: str = "tests.txt"
    env: dict[str, str] = field(default_factory=dict)


def runs_for(parts, measure_flags):
    """Yield the process for each chosen part, in the order of `PARTS`."""
    if "kernel-tests" in parts:
        yield Run(
            "kernel-tests",
            (*PYTEST, "tests/integration/gpu", "--ignore=tests/integration/gpu/test_compiling.py"),
        )
    if "engine-tests" in parts:
        yield Run("engine-tests", (*PYTEST, *ENGINE_TESTS))
    for group in BENCHMARK_GROUPS:
        if chosen := [part for part in group if part in parts]:
            command = (sys.executable, "-m", "gpu_check.measure", *measure_flags, *chosen)
            yield Run(", ".join(chosen), command, "figures.txt")
    for tool in SANITIZERS:
        if tool in parts:
            flags = (
                "--tool",
                tool,
                "--error-exitcode",
                "1",
                "--kernel-name",
                f"regex={OUR_KERNELS}",
            )
            # Inside one of torch's cached allocations, an overrun would pass unseen.
            env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            yield Run(tool, ("compute-sanitizer", *flags, *PYTEST, *SANITIZED_TESTS), env=env)
