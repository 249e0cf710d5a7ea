"""How many slots and sequences `auto` gives a vLLM."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from lorakeet_connector.messages import MAX_SEQS_LABEL, ON_GPU_LABEL
from lorakeet_connector.sizing import GIB, Memory, free_ram, grow
from lorakeet_core.config.settings import PoolSettings
from lorakeet_node_agent.engines.vllm.sizes import max_seqs

MIB = 1024**2
# This is about Llama 3.1 8B at rank 64, on an H100.
ROOMY = Memory(72 * GIB, 256 * GIB, 15 * GIB, 16 * GIB, slot=352 * MIB, sequence=4 * MIB)


def grown(memory, slot_memory="auto", more_seqs=224, step_tokens=None, is_kv_given=False):
    arguments = SimpleNamespace(max_loras=8, max_num_seqs=40, max_num_batched_tokens=step_tokens)
    arguments.kv_cache_memory_bytes = memory.kv if is_kv_given else None
    grow(arguments, memory, slot_memory, more_seqs)
    assert arguments.max_cpu_loras == arguments.max_loras
    return arguments.max_loras, arguments.max_num_seqs - arguments.max_loras


@pytest.mark.parametrize(
    ("change", "sizes"),
    [
        ({}, (41, 256)),
        ({"slot": 20 * MIB}, (128, 256)),
        ({"slot": 20 * MIB, "largest_matrix": 64 * 262_144}, (127, 256)),
        ({"device": 22 * GIB}, (8, 32)),
        ({"kv": 47 * GIB}, (11, 77)),
        ({"host": 16 * GIB}, (10, 256)),
        ({"host": 8 * GIB}, (8, 256)),
        ({"requested": 16 * GIB}, (31, 256)),
        ({"requested": 8 * GIB}, (8, 256)),
        ({"requested": 16 * GIB, "host": 16 * GIB}, (10, 256)),
        ({"host": 64 * GIB, "ranks": 4}, (10, 256)),
        ({"sequence": 260 * MIB}, (41, 73)),
        ({"on_gpu": False, "host": 72 * GIB}, (14, 32)),
    ],
)
def test_nothing_is_added_that_the_context_or_the_hosts_ram_needs(change, sizes):
    assert grown(replace(ROOMY, **change)) == sizes


def test_settings_limit_what_is_added():
    assert grown(ROOMY, slot_memory="", more_seqs=0) == (8, 32)
    assert grown(ROOMY, slot_memory=str(100 * ROOMY.slot + 1)) == (100, 92)
    assert grown(ROOMY, slot_memory="1") == (8, 256)
    assert sum(grown(ROOMY, step_tokens=100)) == 100


@pytest.mark.parametrize(("kv", "sequences"), [(2 * GIB, 40), (16 * GIB, 64)])
def test_a_cache_of_a_given_size_has_room_for_every_sequences_state(kv, sequences):
    memory = replace(ROOMY, kv=kv, sequence=260 * MIB, has_state=True)
    assert sum(grown(memory, is_kv_given=True)) == sequences
    assert sum(grown(memory)) > 100


@pytest.mark.parametrize(("limit", "free"), [("max", 5 * GIB), (str(GIB), GIB)])
def test_a_containers_limit_bounds_the_ram(tmp_path, limit, free):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text(f"MemTotal: 1 kB\nMemAvailable: {5 * MIB} kB\n")
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text(f"{limit}\n")
    assert free_ram(tmp_path) == free


@pytest.mark.parametrize(
    ("has", "on_gpu", "batch"), [(1024, True, 256), (108, True, 100), (128, False, 32)]
)
def test_the_agent_sends_no_more_than_vllm_says_it_runs(has, on_gpu, batch):
    labels = {MAX_SEQS_LABEL: str(has), ON_GPU_LABEL: str(on_gpu)}
    assert max_seqs(PoolSettings(model="a"), labels, slots=8) == batch
    assert max_seqs(PoolSettings(model="a"), {}, slots=8) == 32
