"""vLLM's 500 for an adapter, as a user sees it."""

import sys

import pytest

from lorakeet_core.protocol.digests import revision_digest
from support.cluster import Cluster, adapter_yaml
from support.paths import ROOT
from support.vllm.driver import SETTINGS
from support.vllm.refusing import CAUSE

TESTS = ROOT / "tests"
# Each is refused in one test, since an agent remembers a refusal.
REFUSED = "b", "rslora", "patterns", "one-module"


@pytest.fixture(scope="module", params=[1, 2])
def folder(request, tmp_path_factory):
    return tmp_path_factory.mktemp("refusals"), request.param


@pytest.fixture(scope="module")
def cluster(model, adapters, folder):
    folder, agents = folder
    (python := folder / "python").write_text(
        '#!/bin/sh\n[ "$2" = -c ] && exec echo "devices: cpu:0"\n'
        f'cd "{TESTS}" && exec "{sys.executable}" -m support.vllm.refusing "$@"\n'
    )
    python.chmod(0o755)
    settings = SETTINGS | {"engine": "vllm", "vllm.python": python}
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    digests = (revision_digest(adapters[name]).removeprefix("sha256:") for name in REFUSED)
    env = {"REFUSED_DIGESTS": " ".join(digests)}
    with Cluster(folder, "--model", model, f"--agents={agents}", *flags, env=env) as cluster:
        yield cluster


@pytest.fixture
def apply(folder, adapters):
    def apply(name, files, **spec):
        (folder[0] / f"{name}.yaml").write_text(adapter_yaml(name, adapters[files], **spec))

    return apply


def test_a_pinned_adapter_has_the_cause_at_once(cluster, apply):
    apply("pin", "b", pinned=True)
    assert cluster.wait_refused("pin", CAUSE)["reason"] == "EngineRefused"


def test_so_has_an_unpinned_one_which_takes_no_traffic(cluster, apply):
    apply("loose", "rslora")
    status = cluster.wait_refused("loose", CAUSE)
    assert (status["reason"], status["revision"]) == ("EngineRefused", None)
    body = {"model": "loose", "prompt": [5], "max_tokens": 1}
    response = cluster.http.post(f"{cluster.url}/v1/completions", json=body)
    assert response.status_code == 503 and CAUSE in response.text


def test_a_refused_revision_does_not_replace_a_pinned_one(cluster, apply):
    apply("rolling", "a", pinned=True)
    old = cluster.wait_ready("rolling")
    apply("rolling", "patterns", pinned=True)
    new = cluster.wait_refused("rolling", CAUSE)
    assert (new["revision"], new["pinnedReplicas"]) == (old["revision"], 1)


# It has a cluster of its own: each refused load may hold a slot, and the tape cannot free one.
@pytest.mark.parametrize("folder", [3], indirect=True)
def test_a_refused_revision_does_not_replace_an_unpinned_one(cluster, apply):
    apply("nightly", "a")
    old = cluster.wait_ready("nightly")
    apply("nightly", "one-module")
    new = cluster.wait_refused("nightly", CAUSE)
    assert (new["revision"], new["reason"]) == (old["revision"], "EngineRefused")
