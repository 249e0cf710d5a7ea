"""A suspended adapter, a pool at zero, and what is said when a model or a key will not work."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cluster import eventually, secret_yaml, sum_of_samples
from support.kube.release import NAMESPACE, SMALL_POOL
from support.models import random_prompt

SET = "lorakeet-agent-default"
PROMPT = random_prompt(20)
VALUES = {
    "pools": {"default": SMALL_POOL | {"maxPinned": 1, "replicas": 1}},
    "tenants": {"keyless": {}},
    "operator": {"replicas": 1, "resyncSeconds": 2},
    "router": {"replicas": 1},
}


@pytest.fixture(scope="module")
def release(install):
    with install(VALUES) as release:
        yield release


def admin(release, path):
    headers = {"Authorization": f"Bearer {release.secret('admin-token')}"}
    return release.http.get(f"http://{release.routers()[0].ip}:8001{path}", headers=headers)


def scale(release, replicas):
    release.plane.kubectl("scale", "sts", SET, "-n", NAMESPACE, f"--replicas={replicas}")


def test_suspend_and_resume_across_a_change_of_leader(release, tiny_adapters, references):
    release.apply("team-a/first", tiny_adapters["a"], pinned=True, priority=9)
    release.apply("team-a/next", tiny_adapters["b"], pinned=True)
    before = release.status("team-a/first")
    shutil.rmtree(release.adapters / "team-a/first")
    release.apply("team-a/first", pinned=True, priority=9, suspend=True, wait=False)
    release.wait("team-a/first", "Serving=false")
    assert release.request("team-a/first", PROMPT).status_code == 403
    assert "Suspended" in release.plane.kubectl("get", "adapter", "-n", "team-a", "first")
    release.wait("team-a/next", "Pinned")
    eventually(lambda: release.events("team-a/first")[-1][0] == "Suspended")
    release.leader().kill()
    release.delete("team-a/next")
    eventually(lambda: release.request("team-a/next", PROMPT).status_code == 404)
    assert release.request("team-a/first", PROMPT).status_code == 403
    release.apply("team-a/first", pinned=True, priority=9, suspend=False)
    assert release.complete("team-a/first", PROMPT).text == references["a"].text(PROMPT, 8)
    after = release.status("team-a/first")
    assert (after["history"], after["pinnedReplicas"]) == (before["history"], 1)
    eventually(lambda: len(release.events("team-a/first")) == 4)
    reasons = [reason for reason, _ in release.events("team-a/first")]
    assert reasons == ["Pinned", "Suspended", "Resumed", "Pinned"]


def test_a_request_to_a_pool_at_zero_is_answered_once_its_model_loads(
    release, tiny_adapters, references
):
    release.apply("team-a/cold", tiny_adapters["c"])
    (agent,) = release.kubelet.pods("agent")
    scale(release, 0)
    eventually(lambda: agent.is_gone)
    release.wait_reason("team-a/cold", "Serving", "NoAgents")
    # The new agent must fetch the adapter, and the new router has never had a tokenizer.
    shutil.rmtree(agent.store)
    (router,) = release.routers()
    router.kill()
    eventually(lambda: router.restarts and router.ready)
    tokenizer = release.folder / "models/tiny/tokenizer.json"
    aside = tokenizer.rename(tokenizer.with_name("aside"))

    def waiting():
        return sum_of_samples(admin(release, "/metrics").text, "lorakeet_requests_awaiting_agent")

    with ThreadPoolExecutor() as threads:
        models = {"c": "team-a/cold", None: "base:default"}
        replies = {key: threads.submit(release.complete, m, PROMPT) for key, m in models.items()}
        eventually(lambda: waiting() == 2)
        scale(release, 1)
        cause = "it has no tokenizer.json"
        eventually(lambda: cause in release.status("team-a/cold")["Ready"]["message"])
        aside.rename(tokenizer)
        for key, reply in replies.items():
            assert reply.result().text == references[key].text(PROMPT, 8)
    release.wait("team-a/cold")


def test_a_secret_with_a_near_miss_of_the_label_is_named(release):
    def secret(name, labels):
        return secret_yaml(name, {"ci": f"hush {name}"}, labels)

    def problems():
        listed = admin(release, "/admin/state").json()["problems"]
        return {each["where"].removeprefix("the Secret "): each["message"] for each in listed}

    right = {"lorakeet.dev/secret": "api-key"}
    wrong = {
        "team-a/value": secret("team-a/value", {"lorakeet.dev/secret": "apikey"}),
        "team-a/key": secret("team-a/key", {"lorakeet.io/secret": "api-key"}),
        "keyless/api-keys": secret("keyless/api-keys", right).replace("labels", "annotations"),
    }
    # One is not named for keys, and the other's namespace has a key that works.
    unrelated = secret("keyless/database", {}), secret("team-a/api-keys", {})
    release.plane.ensure_namespace("keyless")
    release.plane.apply("---\n".join([*unrelated, *wrong.values()]))
    eventually(lambda: problems().keys() >= wrong.keys())
    found = problems()
    assert all("lorakeet.dev/secret=api-key" in found[name] for name in wrong)
    assert not found.keys() & {"keyless/database", "team-a/api-keys"}
    assert "hush" not in str(found) + release.logs()
    release.plane.kubectl("delete", "secret", "-n", "team-a", "value", "key", "api-keys")
    release.plane.kubectl("delete", "secret", "-n", "keyless", "--all")
    eventually(lambda: not problems().keys() & wrong.keys())
