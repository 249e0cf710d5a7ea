"""Adapters change, and agents die, under a running cluster."""

import contextlib
import itertools
import os
import shutil
import signal

import openai
import pytest

from lorakeet_core.protocol.digests import revision_digest
from support.cluster import Cluster, adapter_yaml, eventually, steady_load
from support.models import make_adapter, random_prompt

PROMPT = random_prompt(70)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("changes")


@pytest.fixture(scope="module")
def running(tiny_model, folder, brake):
    settings = ["--set", "slots=2", "--set", "maxRank=16"]
    with Cluster(folder, "--model", tiny_model, *settings, env=brake.env) as cluster:
        yield cluster


@pytest.fixture
def cluster(running, folder):
    """The module's one cluster, which loses its adapters after each test."""
    yield running
    for path in folder.glob("*.yaml"):
        path.unlink()
    eventually(lambda: not running.state()["adapters"])
    eventually(lambda: not any(agent["resident"] for agent in running.agents().values()))


@pytest.fixture
def write(folder):
    def write(name, *source, **spec):
        path = folder / f"{name.replace('/', '.')}.yaml"
        path.write_text(adapter_yaml(name, *source, **spec))
        return path

    return write


def traffic(cluster, model):
    return steady_load(lambda: cluster.complete(model, PROMPT))


def test_new_weights_under_an_old_name_and_path_never_reuse_old_kv(
    cluster, write, tiny_adapters, references, tmp_path
):
    def assert_serves(name, hits):
        replies = [cluster.complete("same", PROMPT) for _ in hits]
        expected = references[name].text(PROMPT, 8)
        assert [(reply.text, reply.cached) for reply in replies] == [(expected, h) for h in hits]

    source = shutil.copytree(tiny_adapters["a"], tmp_path / "a b%20#é")
    write("same", source)
    first = cluster.wait_ready("same")["revision"]
    assert_serves("a", [0, 64])

    shutil.copytree(tiny_adapters["b"], source, dirs_exist_ok=True)
    write("same", source, priority=1)
    eventually(lambda: cluster.adapter("same")["priority"] == 1)
    assert_serves("a", [64])

    write("same", source, "nightly-2")
    second = cluster.wait_ready("same", after=first)["revision"]
    assert_serves("b", [0, 64])

    write("same", tiny_adapters["c"].as_uri())
    cluster.wait_ready("same", after=second)
    assert_serves("c", [0, 64])


@pytest.mark.parametrize("pinned", [False, True])
def test_updates_under_traffic_fail_no_request_and_mix_no_revisions(
    cluster, write, tiny_adapters, references, pinned
):
    texts = {revision_digest(tiny_adapters[n]): references[n].text(PROMPT, 8) for n in "abc"}
    write("busy", tiny_adapters["a"], pinned=pinned)
    revision = cluster.wait_ready("busy")["revision"]
    with traffic(cluster, "busy") as replies:
        for name in "bcab":
            write("busy", tiny_adapters[name], pinned=pinned)
            adapter = cluster.wait_ready("busy", after=revision)
            revision = adapter["revision"]
            assert adapter["pinnedReplicas"] == pinned
            assert cluster.complete("busy", PROMPT).revision == revision
            eventually(lambda new=revision: any(reply.revision == new for reply in replies))
    assert {(reply.revision, reply.text) for reply in replies} == set(texts.items())


@pytest.mark.parametrize("change", ["update", "delete"])
def test_a_running_stream_ends_on_the_revision_it_began_with(
    cluster, write, tiny_adapters, brake, change
):
    path = write("long", tiny_adapters["a"])
    write("twin", tiny_adapters["a"])
    first = cluster.wait_ready("long")["revision"]
    cluster.wait_ready("twin")

    def tokens_run():
        return sum(a["tiers"]["device"]["writtenBytes"] for a in cluster.agents().values()) // 512

    before = tokens_run()
    prompt = [len(change)]
    with contextlib.ExitStack() as stream:
        with brake.applied():
            pieces, _ = stream.enter_context(cluster.stream("long", prompt, 16000))
            if change == "update":
                write("long", tiny_adapters["b"])
                second = cluster.wait_ready("long", after=first)["revision"]
            else:
                path.unlink()
                eventually(lambda: not cluster.adapter("long"))
            assert not cluster.is_idle()
            count = tokens_run() - before + 200
        text = "".join(itertools.islice(pieces, count))
    expected = cluster.complete("twin", prompt, count).text
    assert text.startswith(expected.rstrip("\ufffd"))
    if change == "update":
        assert cluster.complete("long", PROMPT).revision == second
    else:
        with pytest.raises(openai.NotFoundError):
            cluster.client.completions.create(model="long", prompt="x")


def test_broken_edits_leave_the_last_good_revision_in_service(
    cluster, write, tiny_model, tiny_adapters, references, tmp_path
):
    truncated = shutil.copytree(tiny_adapters["b"], tmp_path / "truncated")
    os.truncate(truncated / "adapter_model.safetensors", 5000)
    templated = shutil.copytree(tiny_adapters["b"], tmp_path / "templated")
    (templated / "chat_template.jinja").write_text("{{ cycler.__init__.__globals__ }}")
    sources = {
        "there is no folder": tmp_path / "missing",
        "has no adapter_config.json": tmp_path,
        "truncated or damaged": truncated,
        "maxRank of 16": make_adapter(tiny_model, tmp_path / "wide", 0, rank=32),
        "init_lora_weights": make_adapter(tiny_model, tmp_path / "p", 0, init_lora_weights="pissa"),
        "holds NaN": make_adapter(tiny_model, tmp_path / "nan", 0, strength=float("inf")),
        "cannot read this 'gs' uri": "gs://bucket/prefix",
        "no folder /top10": "file:///top10%data",
        "tokenizer: base": templated,
    }
    path = write("edited", tiny_adapters["a"])
    good = cluster.wait_ready("edited")["revision"]
    with traffic(cluster, "edited") as replies:
        for cause, source in sources.items():
            write("edited", source)
            assert cluster.wait_refused("edited", cause)["revision"] == good
        path.write_text("spec: [unclosed")
        assert cluster.wait_refused("edited", "not valid YAML")["revision"] == good
    assert {reply.text for reply in replies} == {references["a"].text(PROMPT, 8)}
    write("edited", templated, tokenizer="base")
    cluster.wait_ready("edited", after=good)
    assert cluster.complete("edited", PROMPT).text == references["b"].text(PROMPT, 8)


def test_an_adapter_that_waits_for_its_folder_gets_the_files_that_are_saved_last(
    cluster, write, tiny_adapters, tmp_path
):
    late = tmp_path / "late"
    write("late", late)
    cluster.wait_refused("late", "there is no folder")
    shutil.copytree(tiny_adapters["d"], late)
    cluster.wait_refused("late", "held still")
    (late / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert cluster.wait_ready("late")["revision"] == revision_digest(late)


def test_deleting_one_namespaces_adapter_leaves_its_namesake(
    cluster, write, tiny_adapters, references
):
    doomed = write("team-a/sql", tiny_adapters["a"])
    write("team-b/sql", tiny_adapters["b"])
    for name, weights in (("team-a/sql", "a"), ("team-b/sql", "b")):
        cluster.wait_ready(name)
        assert cluster.complete(name, PROMPT).text == references[weights].text(PROMPT, 8)
    doomed.unlink()
    eventually(lambda: not cluster.adapter("team-a/sql"))
    assert cluster.complete("team-b/sql", PROMPT).cached == 64


def pinned_names(cluster):
    return sorted(name for agent in cluster.agents().values() for name in agent["pinned"])


def test_a_higher_priority_takes_a_pin_and_the_loser_still_answers(
    cluster, write, tiny_adapters, references
):
    for name, priority in (("a", 10), ("b", 20)):
        write(name, tiny_adapters[name], pinned=True, priority=priority)
    eventually(lambda: pinned_names(cluster) == ["default/a", "default/b"])
    winner = write("c", tiny_adapters["c"], pinned=True, priority=30)
    eventually(lambda: pinned_names(cluster) == ["default/b", "default/c"])
    eventually(lambda: "higher priority than 10" in cluster.wait_ready("a")["message"])
    cluster.wait_ready("c")
    for model, name in (*zip("abc", "abc", strict=True), ("base:default", None)):
        assert cluster.complete(model, PROMPT).text == references[name].text(PROMPT, 8)
    winner.unlink()
    eventually(lambda: pinned_names(cluster) == ["default/a", "default/b"])


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_killed_agent_costs_no_request_and_its_pins_come_back(
    cluster, write, tiny_adapters, references, tmp_path, replicas
):
    source = shutil.copytree(tiny_adapters["a"], tmp_path / "source")
    write("vip", source, pinned=True, replicas=replicas)
    assert cluster.wait_ready("vip")["pinnedReplicas"] == replicas
    shutil.rmtree(source)
    expected = references["a"].text(PROMPT, 8)
    warm = eventually(lambda: [name for name, a in cluster.agents().items() if a["pinned"]])[0]
    pid = cluster.agents()[warm]["pid"]
    os.kill(pid, signal.SIGKILL)

    def is_back():
        assert cluster.complete("vip", PROMPT).text == expected
        return cluster.agents()[warm]["pid"] not in (pid, None)

    eventually(is_back)
    eventually(lambda: pinned_names(cluster) == ["default/vip"] * replicas)
    eventually(lambda: cluster.adapter("vip")["pinnedReplicas"] == replicas)
    assert bool(cluster.agents()[warm]["pinned"]) == (replicas == 2), "a lone pin has moved"
    assert f"{warm} was killed by signal 9; restarting it" in cluster.output
