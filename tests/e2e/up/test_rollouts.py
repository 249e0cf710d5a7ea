"""Remote sources and rollouts under `lorakeet up`, with a real S3 server for the archive."""

import itertools
import os
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest

from lorakeet_core.protocol.digests import revision_digest
from support.cluster import (
    LORAKEET,
    Cluster,
    adapter_yaml,
    eventually,
    secret_yaml,
    source,
    steady_load,
)
from support.models import random_prompt
from support.sites import Hub, Site, tar_of

PROMPTS = [random_prompt(40, seed) for seed in range(8)]
TO_CANARY, TO_STABLE = ({"x-lorakeet-side": side} for side in ("canary", "stable"))


@pytest.fixture(scope="module")
def rig(tiny_model, s3, authority, tmp_path_factory):
    """A cluster with an archive, a hub and a web server. No secret may show in what it wrote."""
    folder = tmp_path_factory.mktemp("rollouts")
    state = tmp_path_factory.mktemp("state")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    settings = [
        "maxRank=16",
        "sources.archiveUri=s3://adapters/archive",
        "acceptedBaseModels=['*']",
    ]
    with Site(authority) as site, Hub(site) as hub:
        env = s3.secret() | {"HF_ENDPOINT": hub.url, "SSL_CERT_FILE": str(folder / "ca.pem")}
        options = [word for setting in settings for word in ("--set", setting)]
        with Cluster(folder, "--model", tiny_model, "--state-dir", state, *options, env=env) as up:
            yield SimpleNamespace(cluster=up, folder=folder, state=state, site=site, hub=hub)
            shown = [up.output.encode(), str(up.state()).encode()]
            shown += [path.read_bytes() for path in state.rglob("*.json")]
            assert not any(b"hush" in text for text in shown)


@pytest.fixture(scope="module")
def digests(tiny_adapters):
    return {name: revision_digest(folder) for name, folder in tiny_adapters.items()}


@pytest.fixture
def apply(rig, digests):
    def apply(name, *source, serves=None, tries=None, **spec):
        """Write an Adapter, and wait until it `serves` those weights and `tries` those."""

        def is_done():
            adapter = rig.cluster.adapter(name)
            canary = adapter.get("canary") or {}
            found = adapter.get("revision"), canary.get("revision"), canary.get("percent")
            wanted = digests[serves], digests.get(tries), spec.get("canary", {}).get("percent")
            return found == wanted and adapter["ready"] and adapter

        (rig.folder / f"{name.replace('/', '.')}.yaml").write_text(
            adapter_yaml(name, *source, **spec)
        )
        return serves and eventually(is_done)

    return apply


def load(cluster, model):
    """Send the prompts in turn. Each result is when one was sent, its number and its reply."""
    numbers = itertools.cycle(range(len(PROMPTS)))

    def send():
        number = next(numbers)
        return time.monotonic(), number, cluster.complete(model, PROMPTS[number])

    return steady_load(send)


def test_update_canary_promote_and_roll_back_under_load(
    rig, apply, s3, tiny_adapters, references, digests
):
    def replies_since(moment):
        return [(number, reply) for sent, number, reply in results if sent > moment]

    def next_replies():
        """Wait for two replies to each prompt, of requests that begin from now on."""
        now = time.monotonic()
        twice = Counter([*range(len(PROMPTS))] * 2)
        eventually(lambda: Counter(number for number, _ in replies_since(now)) >= twice)
        return replies_since(now)

    def retrain(name):
        s3.erase("team/sql")
        return s3.upload("team/sql", tiny_adapters[name])

    cluster = rig.cluster
    uri = retrain("a")
    common = {"pinned": True}
    apply("sql", uri, "1", serves="a", **common)
    with load(cluster, "sql") as results:
        assert {reply.revision for _, reply in next_replies()} == {digests["a"]}
        apply("sql", retrain("b"), "2", serves="b", **common)

        canary = {"source": source(retrain("c"), "3"), "percent": 0}
        apply("sql", uri, "2", serves="b", tries="c", canary=canary, **common)
        assert {(r.revision, r.side) for _, r in next_replies()} == {(digests["b"], "stable")}
        trial = cluster.complete("sql", PROMPTS[0], headers=TO_CANARY)
        assert (trial.revision, trial.side) == (digests["c"], "canary")

        retrain("d")
        apply("sql", uri, "2", serves="b", tries="c", canary=canary | {"percent": 50}, **common)
        sides = {(number, reply.side, reply.revision) for number, reply in next_replies()}
        assert len(sides) == len(PROMPTS), "each conversation keeps its side"
        assert {side[1:] for side in sides} == {("stable", digests["b"]), ("canary", digests["c"])}
        on_canary = next(number for number, side, _ in sides if side == "canary")
        assert cluster.complete("sql", PROMPTS[on_canary], headers=TO_STABLE).side == "stable"
        metrics = cluster.metrics()
        for side in ("stable", "canary"):
            labels = f'adapter="default/sql",outcome="ok",side="{side}"'
            assert f"canary_requests_total{{{labels}}}" in metrics

        before = time.monotonic()
        assert apply("sql", uri, "3", serves="c", **common)["pinnedReplicas"] == 1
        assert {reply.revision for _, reply in next_replies()} == {digests["c"]}
        met_since = {reply.revision for n, reply in replies_since(before) if n == on_canary}
        assert met_since == {digests["c"]}
        assert "side=" not in cluster.metrics()

        rolled_back = apply("sql", uri, "3", digests["a"], serves="a", **common)
        assert "source.digest overrides a newer uri or version" in rolled_back["message"]
        assert {reply.revision for _, reply in next_replies()} == {digests["a"]}
    assert [past["digest"] for past in rolled_back["history"]] == [digests[name] for name in "acb"]
    texts = {
        (number, digests[name]): references[name].text(prompt, 8)
        for number, prompt in enumerate(PROMPTS)
        for name in "abc"
    }
    for _, number, reply in results:
        assert reply.text == texts[number, reply.revision]


def test_a_promotion_keeps_the_canarys_warm_kv(rig, apply, tiny_adapters):
    a = tiny_adapters["a"]
    b = tiny_adapters["b"]
    apply("warm", a, serves="a", tries="b", canary={"source": source(b), "percent": 0})
    prompt = random_prompt(2000)
    assert rig.cluster.complete("warm", prompt, headers=TO_CANARY).cached == 0
    apply("warm", b, serves="b")
    reply = rig.cluster.complete("warm", prompt, headers=TO_CANARY)
    assert (reply.cached, reply.side) == (1984, "stable")
    body = {"model": "warm", "prompt": "x"}
    refusal = rig.cluster.http.post(
        f"{rig.cluster.url}/v1/completions", json=body, headers={"x-lorakeet-side": "new"}
    )
    assert refusal.status_code == 400 and "canary or stable, not 'new'" in refusal.text


def test_the_hub_and_the_web_with_secrets_from_files(
    rig, apply, tiny_adapters, references, digests
):
    cluster = rig.cluster
    rig.hub.authorization = "Bearer hush-hub"
    rig.hub.push("org/sql", {"best": tiny_adapters["c"]}, "v1")
    signed = rig.site.put("/d.tgz?Signature=hush", tar_of(tiny_adapters["d"], "d"))
    apply("team/web", signed, serves="d")
    apply("team/hub", "hf://org/sql@v1/best", secret="hub")
    secrets = [secret_yaml("other/hub", {"token": "hush-hub"})]
    secrets += [secret_yaml("team/hub", {"token": "hush-hub"}, labels={})]
    (rig.folder / "secrets.yaml").write_text("---\n".join(secrets))
    cluster.wait_refused("team/hub", "no Secret team/hub with the label lorakeet.dev/secret=source")
    (rig.folder / "secrets.yaml").write_text(secret_yaml("team/hub", {"token": "hush-hub"}))
    cluster.wait_ready("team/hub")
    for model, name in (("team/hub", "c"), ("team/web", "d")):
        assert cluster.complete(model, PROMPTS[0]).text == references[name].text(PROMPTS[0], 8)
    assert len(rig.site.gets("/d.tgz")) == 1, "the second agent copies from the first"

    apply("thief/web", tiny_adapters["a"], digest=digests["d"])
    assert cluster.wait_refused("thief/web", "not in this Adapter's history")["revision"] is None


def test_a_revision_waits_for_a_state_file_that_cannot_be_written(
    rig, apply, tiny_adapters, digests
):
    apply("saved", tiny_adapters["a"], serves="a")
    draft = rig.state / "operator.draft"
    while not draft.is_dir():
        with suppress(FileExistsError):  # The operator is writing it just now.
            draft.mkdir()
    apply("saved", tiny_adapters["b"])
    assert rig.cluster.wait_refused("saved", "operator.json")["revision"] == digests["a"]
    assert "the state folder" in [problem["where"] for problem in rig.cluster.state()["problems"]]
    draft.rmdir()
    rig.cluster.wait_ready("saved", after=digests["a"])
    assert digests["b"] in (rig.state / "operator.json").read_text()


def test_with_an_archive_a_rollback_outlives_the_source_and_every_agent(
    rig, apply, s3, tiny_adapters, references, digests
):
    cluster = rig.cluster
    uri = s3.upload("team/nightly", tiny_adapters["a"])
    for path in rig.folder.glob("*.yaml"):
        path.unlink()
    apply("nightly", uri, "1", serves="a")
    apply("nightly", s3.upload("team/nightly", tiny_adapters["b"]), "2", serves="b")
    s3.upload("team/nightly", tiny_adapters["c"])
    pids = {agent["pid"] for agent in cluster.agents().values()}
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    shutil.rmtree(rig.state / "agents")
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not {agent["pid"] for agent in cluster.agents().values()} & {None, *pids})
    assert cluster.complete("nightly", PROMPTS[0]).text == references["b"].text(PROMPTS[0], 8)

    command = [LORAKEET, "status", "--admin-port", cluster.admin_port, "--history"]
    rows = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
    (digest,) = (row[1] for row in rows if row[:1] == ["default/nightly"] and row[4] == "1")
    apply("nightly", uri, "2", digest, serves="a")
    assert cluster.complete("nightly", PROMPTS[0]).text == references["a"].text(PROMPTS[0], 8)
    eventually(lambda: [past["copies"] for past in cluster.adapter("nightly")["history"]] == [2, 2])
