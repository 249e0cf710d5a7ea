"""Many adapters through few slots, and bursts over several agents."""

import itertools
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cluster import Cluster, adapter_yaml, eventually
from support.models import make_adapter, random_prompt
from support.reference import Reference

PROMPT = random_prompt(40)


@pytest.fixture(scope="module")
def fifty(tiny_model, tmp_path_factory):
    """A cluster of one agent with four slots, and each adapter's right answer. `n0` is pinned."""
    folder = tmp_path_factory.mktemp("fifty")
    answers = {}
    for index in range(50):
        name = f"n{index}"
        adapter = make_adapter(tiny_model, folder / name, seed=index, rank=1 + index % 8)
        answers[name] = Reference(tiny_model, adapter).text(PROMPT, 12)
        # It has the lowest priority, so that only the pin keeps it in a slot.
        spec = {"pinned": True, "priority": -1000} if index == 0 else {}
        (folder / f"{name}.yaml").write_text(adapter_yaml(name, name, **spec))
    assert len(set(answers.values())) == 50
    settings = ["--set", "slots=4", "--set", "adapters.ramSize=300Ki"]
    with Cluster(folder, "--model", tiny_model, "--agents", 1, *settings) as cluster:
        yield cluster, answers


def test_fifty_adapters_through_four_slots(fifty):
    cluster, answers = fifty
    names = [*answers] * 3
    random.Random(0).shuffle(names)

    def ask(name):
        text = cluster.complete(name, PROMPT, 12).text
        (agent,) = cluster.agents().values()
        assert agent["pinned"] == ["default/n0"] and "default/n0" in agent["resident"]
        assert len(agent["resident"]) <= 4
        return text

    with ThreadPoolExecutor(24) as threads:
        assert list(threads.map(ask, names)) == [answers[name] for name in names]


def test_an_adapter_gets_a_slot_while_others_keep_them_all_busy(fifty):
    cluster, answers = fifty
    stop = threading.Event()
    busy = threading.Barrier(10)

    def keep_busy(name):
        cluster.complete(name, PROMPT)
        busy.wait()
        while not stop.is_set():
            count = random.randint(50, 150)
            assert cluster.complete(name, PROMPT, count).usage["completion_tokens"] == count

    with ThreadPoolExecutor(9) as threads:
        others = [threads.submit(keep_busy, name) for name in ["n1", "n2", "n3"] * 3]
        try:
            busy.wait(60)
            for name in ("n4", "n5"):
                assert cluster.complete(name, PROMPT, 12).text == answers[name]
        finally:
            stop.set()
        for other in others:
            other.result()


def test_with_the_only_agent_killed_a_request_waits_for_its_restart(fifty):
    cluster, answers = fifty
    os.kill(cluster.agents()["default-0"]["pid"], signal.SIGKILL)
    assert cluster.complete("n7", PROMPT, 12).text == answers["n7"]


def test_a_burst_on_one_prefix_spreads_and_a_single_request_stays_warm(
    tiny_model, tiny_adapters, tmp_path
):
    # On a busy machine, one slow load or prefill can rightly outweigh a tiny model's whole queue.
    # So the adapter is everywhere, and the burst is more than two agents can batch.
    spec = {"pinned": True, "replicas": 3}
    (tmp_path / "a.yaml").write_text(adapter_yaml("a", tiny_adapters["a"], **spec))
    seeds = itertools.count()

    def spreading_prefix():
        system = random_prompt(500, next(seeds))
        cluster.complete("a", system)
        replies = threads.map(lambda n: cluster.complete("a", [*system, n], 400), range(60))
        shares = Counter(reply.agent for reply in replies)
        return len(shares) == 3 and max(shares.values()) <= 30 and system

    with (
        Cluster(tmp_path, "--model", tiny_model, "--agents", 3, "--set", "maxSeqs=8") as cluster,
        ThreadPoolExecutor(60) as threads,
    ):
        # An agent that was kept waiting amid a step looks slow for a while, and rightly gets less.
        system = eventually(spreading_prefix)
        assert cluster.complete("a", [*system, 99]).cached == 496
