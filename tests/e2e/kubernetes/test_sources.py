"""S3 through the chart: tenants' Secrets, the archive, and a rollout as the guide has it."""

import json
import re

import pytest

from lorakeet_core.protocol.digests import revision_digest
from support.cluster import eventually, secret_yaml
from support.kube.release import NAMESPACE, SMALL_POOL
from support.models import random_prompt
from support.paths import ROOT

PROMPT = random_prompt(20)
NAME = "team-a/sql"


@pytest.fixture(scope="module")
def release(install, plane, s3):
    sources = {
        "allowedPrefixes": ["s3://adapters/{namespace}/"],
        "s3Endpoints": [s3.url],
        "archiveUri": "s3://adapters/cluster-archive",
        "archiveSecretRef": {"name": "archive"},
    }
    plane.ensure_namespace(NAMESPACE)
    plane.apply(secret_yaml(f"{NAMESPACE}/archive", s3.secret()))
    values = {"pools": {"default": SMALL_POOL}, "sources": sources}
    with install(values, {"operator": {"replicas": 1}, "router": {"replicas": 1}}) as release:
        yield release
        with release.redis() as redis:
            shown = [str(redis.hgetall("lorakeet:catalog")), release.logs()]
        shown += [json.dumps(release.objects()), plane.kubectl("get", "events", "-A", "-ojson")]
        shown += [path.read_text() for path in release.kubelet.folder.rglob("desired.json")]
        assert not any("hush" in text for text in shown)


def test_a_late_secret_a_rotated_key_and_a_rollback_on_empty_agents(
    release, plane, s3, tiny_adapters, references
):
    def assert_serves(weights):
        reply = release.complete(NAME, PROMPT)
        assert reply.revision == revision_digest(tiny_adapters[weights])
        assert reply.text == references[weights].text(PROMPT, 8)

    def retrain(weights, **options):
        uri = s3.upload(NAME, tiny_adapters[weights])
        release.apply(NAME, uri=uri, version=weights, secret="s3", **options)

    s3.rotate("first")
    plane.apply(secret_yaml("team-b/s3", s3.secret()))
    plane.apply(secret_yaml("team-a/s3", s3.secret("first"), labels={}))
    retrain("a", wait=False)
    release.wait_reason(NAME, "Ready", "SecretNotFound")
    plane.kubectl("label", "secret", "-n", "team-a", "s3", "lorakeet.dev/secret=source")
    release.wait(NAME)
    assert_serves("a")
    release.apply("team-b/sql", uri=f"s3://adapters/{NAME}", secret="s3", wait=False)
    release.wait_reason("team-b/sql", "Ready", "SourceNotAllowed")

    s3.rotate("second")
    retrain("b", wait=False)
    assert "403" in release.wait_reason(NAME, "Ready", "SourceDenied")["Ready"]["message"]
    assert_serves("a")
    plane.apply(secret_yaml("team-a/s3", s3.secret("second")))
    release.wait(NAME)
    assert_serves("b")

    # The served revision is now only at its source, and the one before only in the archive.
    s3.erase(f"cluster-archive/v1/{NAME}/{release.status(NAME)['revision'][7:]}")
    old = release.kubelet.pods()
    deleted = release.kubelet.pods("agent") + release.kubelet.pods("operator")
    parts = "app.kubernetes.io/component in (agent, operator)"
    # kubectl's own wait can hang on an agent that comes back under the same name.
    plane.kubectl("delete", "pods", "-n", NAMESPACE, "-l", parts, "--now", "--wait=false")
    eventually(lambda: all(pod.is_gone for pod in deleted))
    eventually(
        lambda: [pod.ready for pod in release.kubelet.pods() if pod not in old] == [True] * 3
    )
    assert_serves("b")
    first = release.status(NAME)["history"][1]
    assert first["version"] == "a"
    s3.upload(NAME, tiny_adapters["c"])
    release.apply(NAME, uri=first["uri"], version="b", digest=first["digest"], secret="s3")
    assert_serves("a")
    assert release.status(NAME)["Ready"]["reason"] == "DigestOverrides"

    # The nightly job sets only a new version, which the digest keeps from being deployed.
    release.apply(
        NAME, uri=first["uri"], version="c", digest=first["digest"], secret="s3", wait=False
    )
    eventually(lambda: "is not deployed" in release.status(NAME)["Ready"]["message"])
    assert release.status(NAME)["Ready"]["status"] == "False"
    assert_serves("a")
    crd = plane.kubectl("get", "crd", "adapters.lorakeet.dev", "-ojsonpath={.metadata.uid}")
    assert s3.keys("cluster-archive/owners") == [f"cluster-archive/owners/1-{crd}"]


def test_the_guides_nightly_recipe(release, plane, s3, tiny_adapters):
    def run(step, **variables):
        plane.shell(steps[step], **variables)
        status = release.status(NAME)
        return status["revision"], status.get("canary", {}).get("percent")

    guide = (ROOT / "docs/guides/rollouts.md").read_text()
    steps = dict(re.findall(r"(?s)```sh\n# (\w+)[^\n]*\n(.*?)```", guide))
    before, tonight = (revision_digest(tiny_adapters[name]) for name in "ad")
    plane.apply(secret_yaml("team-a/s3", s3.secret()))
    release.apply(NAME, uri=s3.upload(NAME, tiny_adapters["a"]), version="old", secret="s3")
    s3.upload(NAME, tiny_adapters["d"])
    assert run("Try", VERSION="tonight") == (before, 0)
    s3.upload(NAME, tiny_adapters["c"])
    assert run("Widen") == (before, 10)
    assert run("Promote") == (tonight, None)
    assert run("Undo") == (before, None)
    assert run("Try", VERSION="tomorrow") == (before, 0)
    assert run("Promote") == (revision_digest(tiny_adapters["c"]), None)
    assert "NewCanary" in [reason for reason, _ in release.events(NAME)]
