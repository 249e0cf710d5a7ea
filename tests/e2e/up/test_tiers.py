"""The KV tiers under `lorakeet up`, across stops and starts."""

import os
import signal

import pytest

from support.cluster import FREE_PORTS, Cluster, adapter_yaml, eventually, failure, sum_of_samples
from support.models import BLOCK_BYTES, random_prompt
from support.tiers import files_in

# The prompts are long enough that a hit outweighs loading an adapter, even with the tiny model.
CACHED = 4096
PROMPTS = {name: random_prompt(CACHED + 4, seed) for seed, name in enumerate("abcd")}


@pytest.fixture
def up(tiny_model, tiny_adapters, tmp_path):
    def up(order, *settings, agents=2):
        documents = (adapter_yaml(name, tiny_adapters[name]) for name in order)
        (adapters := tmp_path / "adapters.yaml").write_text("---\n".join(documents))
        common = [
            "dtype=float32",
            f"kv.device.size={260 * BLOCK_BYTES}",
            f"kv.fast.path={tmp_path / 'kv'}",
            "kv.fast.minTokens=64",
            "kv.restore=always",
        ]
        flags = (f"--set={setting}" for setting in (*common, *settings))
        return Cluster(adapters, "--model", tiny_model, "--agents", agents, *flags)

    return up


def total(cluster, tier, figure):
    return sum(agent["tiers"][tier][figure] for agent in cluster.agents().values())


def test_conversations_come_back_from_disk_on_the_agent_that_has_them(up, references, tmp_path):
    with up("abcd") as cluster:
        first = {name: cluster.complete(name, prompt) for name, prompt in PROMPTS.items()}
        assert not files_in(tmp_path), "RAM has them all"
    files = {file: file.stat().st_ino for file in files_in(tmp_path)}

    def assert_all_come_back(cluster, order):
        for name in order:
            reply = cluster.complete(name, PROMPTS[name])
            assert (reply.cached, reply.agent) == (CACHED, first[name].agent)
            assert reply.text == first[name].text == references[name].text(PROMPTS[name], 8)

    # This run has no state folder of the last, and has the adapters in other slots.
    with up("dcba", "kv.ram.enabled=false") as cluster:
        eventually(lambda: total(cluster, "fast", "bytes") == sum(f.stat().st_size for f in files))
        assert_all_come_back(cluster, "dcba")
        eventually(lambda: total(cluster, "fast", "hitTokens") == 4 * CACHED)
        assert total(cluster, "fast", "bytes") == sum(file.stat().st_size for file in files)
        assert total(cluster, "ram", "size") == total(cluster, "cold", "size") == 0
        read = sum_of_samples(cluster.metrics(), "lorakeet_kv_read_bytes_total", tier="fast")
        assert read == 4 * 256 * BLOCK_BYTES

        victim = cluster.agents()[first["a"].agent]
        os.kill(victim["pid"], signal.SIGKILL)
        eventually(lambda: cluster.agents()[victim["name"]]["pid"] not in (None, victim["pid"]))
        eventually(lambda: total(cluster, "fast", "bytes") == sum(f.stat().st_size for f in files))
        eventually(lambda: victim["name"] in cluster.adapter("a")["agents"])
        assert_all_come_back(cluster, "a")
    assert {file: file.stat().st_ino for file in files_in(tmp_path)} == files


def test_the_budget_is_kept_across_restarts_and_another_dtype_gets_no_hit(up, tmp_path):
    budget = 1000 * BLOCK_BYTES
    written = 0
    settings = ["kv.ram.enabled=false", f"kv.fast.dailyWriteBudget={budget}"]
    for dtype in ("float32", "bfloat16"):
        with up("a", *settings, f"dtype={dtype}", agents=1) as cluster:
            assert {cluster.complete("a", prompt).cached for prompt in PROMPTS.values()} == {0}
            eventually(
                lambda: cluster.agents()["default-0"]["tiers"]["fast"]["drops"].get("budget")
            )
        size = sum(file.stat().st_size for file in files_in(tmp_path))
        assert 0 < size <= budget and written in (0, size)
        written = size


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("kv.cold.enabled=true", "kv.cold: it is enabled, and needs a path"),
        ("kv.fast.ttl=0", "a ttl of 0 would keep nothing"),
        ("kv.ram.freeFlor=1Gi", "did you mean 'freeFloor'"),
    ],
)
def test_a_bad_setting_is_named(setting, cause):
    assert cause in failure("up", *FREE_PORTS, f"--set={setting}")
