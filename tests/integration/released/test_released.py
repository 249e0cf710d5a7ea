"""Today's code gets everything back from what release 1b6cf5a stored.

`write_fixtures.py` ran that commit. Its adapter served the weights `a` and then `b`, and on
Kubernetes also tried `c` as a canary. No source of theirs exists here, so only the stored files can
serve. These tests use the command and HTTP, as a user does after an upgrade.
"""

import contextlib
import json
import os
import shutil
import subprocess
import time
import uuid
from pathlib import Path

import httpx
import pytest
import yaml

from support.cluster import LORAKEET, Cluster, adapter_yaml, eventually, secret_yaml, sum_of_samples
from support.kube.release import API, NAMESPACE, SMALL_POOL
from support.ports import free_port
from support.reference import Reference

RELEASED = Path(__file__).with_name("1b6cf5a")
MODEL = RELEASED / "tiny-model"
NAME = "team-a/released"
SEEN = json.loads((RELEASED / "seen.json").read_text())
PROMPT = SEEN["prompt"]
BACKUP = yaml.safe_load((RELEASED / "kubernetes.yaml").read_text())
DIGESTS = {past["version"]: past["digest"] for past in BACKUP["status"]["history"]}
DIGESTS["c"] = BACKUP["status"]["canary"]["revision"]
MIB = 2**20


def assert_served_by(weights, reply):
    assert reply.revision == DIGESTS[weights]
    assert reply.text == Reference(MODEL, RELEASED / "adapters" / weights).text(PROMPT, 8)


@pytest.fixture
def stored(tmp_path):
    """A copy of the stored files. Their times are new, or the KV files would have expired."""
    return shutil.copytree(RELEASED, tmp_path / "stored", copy_function=shutil.copyfile)


def up(stored, *flags, env=None):
    common = ["--model", MODEL, "--agents=1", "--set=dtype=float32"]
    return Cluster(stored / "adapters.yaml", *common, *flags, env=env)


def tiers(cluster):
    return cluster.agents()["default-0"]["tiers"]


def test_a_state_folder_keeps_its_revision_history_and_overrides(stored):
    with up(stored, "--state-dir", stored / "state") as cluster:
        assert cluster.wait_ready(NAME)["pinnedReplicas"] == 1
        assert_served_by("b", cluster.complete(NAME, PROMPT))
        eventually(lambda: cluster.adapter(NAME)["history"] == SEEN["history"])
        eventually(lambda: tiers(cluster)["ram"]["size"] == 3 * MIB)
        assert cluster.state()["problems"] == []

        uri = SEEN["history"][0]["uri"]
        (stored / "adapters.yaml").write_text(adapter_yaml(NAME, uri, "b", DIGESTS["a"]))
        cluster.wait_ready(NAME, after=DIGESTS["b"])
        assert_served_by("a", cluster.complete(NAME, PROMPT))


def test_an_agent_with_no_operator_restores_its_pin_and_overrides(stored):
    port = free_port()

    def is_restored():
        assert agent.poll() is None
        with contextlib.suppress(httpx.TransportError):
            page = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
            pins = sum_of_samples(page, "lorakeet_agent_slots", state="pinned")
            ram = sum_of_samples(page, "lorakeet_agent_kv_size_bytes", tier="ram")
            return (pins, ram) == (1, 3 * MIB)

    config = stored / "settings.yaml"
    config.write_text(yaml.safe_dump({"pools": {"default": {"model": str(MODEL)}}}))
    command = [LORAKEET, "agent", f"--config={config}", "--name=default-0", f"--port={port}"]
    command += [f"--state-dir={stored / 'state/agents/default-0'}"]
    with subprocess.Popen(command, env=os.environ | {"LORAKEET_TOKEN": "token"}) as agent:
        try:
            eventually(is_restored)
        finally:
            agent.kill()


def test_kv_files_give_hits_and_their_budget_stays_spent(stored):
    # A write counts for a day, so the ledger's one entry is moved to the present quarter hour.
    ledger = stored / "kv/default-0/fast/lorakeet-budget.json"
    ((period, spent),) = json.loads(ledger.read_text())["spent"]
    ledger.write_text(ledger.read_text().replace(f"[{period},", f"[{int(time.time() // 900)},"))
    (stored / "adapters.yaml").write_text(adapter_yaml(NAME, stored / "adapters/b"))
    settings = [f"kv.fast.path={stored / 'kv'}", "kv.fast.dailyWriteBudget=1Mi"]
    settings += ["kv.restore=always"]
    with up(stored, *(f"--set={each}" for each in settings)) as cluster:
        eventually(lambda: tiers(cluster)["fast"]["bytes"] == spent)
        assert tiers(cluster)["fast"]["budgetLeft"] == MIB - spent < MIB
        reply = cluster.complete(NAME, PROMPT)
        assert reply.cached == 48
        assert_served_by("b", reply)
        eventually(lambda: tiers(cluster)["fast"]["hitTokens"] == 48)
        assert not any(tiers(cluster)["fast"]["faults"].values())


@pytest.fixture
def archive(s3):
    """The uri of a copy of the archive, which no installation has used since."""
    prefix = f"released-{uuid.uuid4().hex}"
    for path in (RELEASED / "archive").rglob("*"):
        if path.is_file():
            s3.put(f"{prefix}/{path.relative_to(RELEASED / 'archive')}", path.read_bytes())
    return f"s3://adapters/{prefix}"


@pytest.mark.parametrize("weights", "abc")
def test_an_archive_alone_restores_a_revision(stored, s3, archive, weights):
    uri = BACKUP["spec"]["source"]["uri"]
    (stored / "adapters.yaml").write_text(adapter_yaml(NAME, uri, weights, DIGESTS[weights]))
    with up(stored, f"--set=sources.archiveUri={archive}", env=s3.secret()) as cluster:
        cluster.wait_ready(NAME)
        assert_served_by(weights, cluster.complete(NAME, PROMPT))


def restore_adapter(release):
    """Create the Adapter with its old status and generation, before any operator can see it."""
    (operator,) = release.kubelet.pods("operator")
    operator.kill(hold_down=True)
    path = f"{API}/namespaces/team-a/adapters"
    body = BACKUP | {"metadata": {"name": "released"}}
    # Each change of the spec raises the generation by one, and the last restores the priority.
    changes = BACKUP["metadata"]["generation"] - 1
    release.plane.post(path, body | {"spec": BACKUP["spec"] | {"priority": changes}})
    for priority in reversed(range(changes)):
        release.plane.patch(f"{path}/released", {"spec": {"priority": priority}})
    restored = release.plane.patch(f"{path}/released/status", {"status": BACKUP["status"]})
    assert (restored["spec"], restored["status"]) == (BACKUP["spec"], BACKUP["status"])
    operator.is_held_down = False


def test_an_adapters_status_keeps_its_revision_canary_and_history(install, plane, s3, archive):
    def canary_revision():
        response = release.request(NAME, PROMPT, headers={"x-lorakeet-side": "canary"})
        return response.headers.get("x-lorakeet-revision")

    def lasting_fields(status):
        """Leave out what follows from the new agents."""
        history = [past | {"copies": None} for past in status["history"]]
        return status["revision"], status["source"], status["canary"], history

    sources = {
        "allowedPrefixes": ["s3://adapters/{namespace}/"],
        "s3Endpoints": [s3.url],
        "archiveUri": archive,
        "archiveSecretRef": {"name": "archive"},
    }
    values = {"pools": {"default": SMALL_POOL | {"dtype": "float32"}}, "sources": sources}
    values |= {"operator": {"replicas": 1}, "router": {"replicas": 1}}
    plane.ensure_namespace(NAMESPACE)
    plane.apply(secret_yaml(f"{NAMESPACE}/archive", s3.secret()))
    with install(values, model=MODEL) as release:
        plane.apply(secret_yaml("team-a/released", s3.secret()))
        restore_adapter(release)
        eventually(lambda: canary_revision() == DIGESTS["c"])
        for side, weights in (("stable", "b"), ("canary", "c")):
            headers = {"x-lorakeet-side": side}
            assert_served_by(weights, release.complete(NAME, PROMPT, headers=headers))
        eventually(lambda: release.pinned_on(NAME))

        # An edit makes today's operator write the status, from what it has read.
        edit = f"{API}/namespaces/team-a/adapters/released"
        plane.patch(edit, {"spec": {"priority": 1}})
        release.wait(NAME)
        assert release.status(NAME)["priority"] == 1
        assert lasting_fields(release.status(NAME)) == lasting_fields(BACKUP["status"])

        plane.patch(edit, {"spec": {"canary": None, "source": {"digest": DIGESTS["a"]}}})
        release.wait(NAME)
        assert_served_by("a", release.complete(NAME, PROMPT))
