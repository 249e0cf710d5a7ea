"""Each part fails in turn, under steady requests that are all checked against the reference."""

import json
import shutil
import time
from collections import Counter

import pytest

from lorakeet_router.telemetry.request_history import STEP_SECONDS
from support.cluster import eventually, key_yaml
from support.kube.release import NAMESPACE, SMALL_POOL, key_of
from support.kube.traffic import PROMPT, Traffic

PINNED = "team-a/pinned"
OTHER = "team-b/other"


@pytest.fixture(scope="module")
def release(install, tiny_adapters):
    with install(
        {"pools": {"default": SMALL_POOL}, "tenants": {"team-c": {"maxRequests": 1}}}
    ) as release:
        release.apply(PINNED, tiny_adapters["a"], pinned=True)
        release.apply(OTHER, tiny_adapters["b"])
        # With the source gone, a revision that is forgotten or lost cannot be read again unnoticed.
        shutil.rmtree(release.adapters / PINNED)
        yield release


@pytest.fixture(autouse=True)
def traffic(release, references, tiny_adapters, request):
    allowed = {PINNED: [references["a"]], OTHER: [references["b"], references["c"]]}
    with Traffic(release, allowed) as traffic:
        traffic.wait_for_replies()
        yield traffic
        # Every part has converged if a change still gets through to every router.
        eventually(lambda: len([pod for pod in release.kubelet.pods() if pod.ready]) == 7)
        name = f"team-a/{request.node.name.replace('_', '-')}"
        release.apply(name, tiny_adapters["d"], replicas=2)
        expected = references["d"].text(PROMPT, 8)
        for router in release.routers():
            assert release.complete(name, PROMPT, router=router).text == expected
        release.delete(name)
        eventually(
            lambda: release.pinned_on(PINNED) == release.status(PINNED)["pinnedAgents"] != []
        )


def test_the_operator_is_killed(release, traffic, tiny_adapters):
    release.apply("team-a/doomed", tiny_adapters["c"])
    doomed = release.status("team-a/doomed")["revision"]
    before = release.object(PINNED)
    first_term = release.term()
    operators = release.kubelet.pods("operator")
    leader = release.leader()
    for pod in operators:
        pod.kill(hold_down=True)
    release.delete("team-a/doomed")
    release.apply("team-a/meanwhile", tiny_adapters["d"], wait=False)
    traffic.wait_for_replies()
    assert release.complete("team-a/doomed", PROMPT).revision == doomed
    for pod in operators:
        pod.is_held_down = False
    release.wait("team-a/meanwhile")
    assert release.request("team-a/doomed", PROMPT).status_code == 404
    assert release.leader() is leader and release.term() > first_term
    assert release.object(PINNED) == before, "a new leader changes nothing that is right"


def test_the_leader_hangs_and_comes_back(release, tiny_adapters):
    leader = release.leader()
    before = release.object(PINNED)
    with leader.paused():
        release.apply("team-a/by-standby", tiny_adapters["c"])
    eventually(lambda: "no longer leading" in leader.output)
    assert release.leader() is not leader and leader.passes("liveness")
    release.complete("team-a/by-standby", PROMPT)
    assert release.object(PINNED) == before


def test_the_api_server_is_stopped(release):
    leader = release.leader()
    before = release.object(PINNED)
    operators = release.kubelet.pods("operator")
    restarts = [pod.restarts for pod in operators]
    outages = leader.output.count("no longer leading")
    release.plane.stop_api_server()
    try:
        eventually(lambda: leader.output.count("no longer leading") > outages)
        assert release.pinned_on(PINNED) == before["status"]["pinnedAgents"]
    finally:
        release.plane.start_api_server()
    release.apply(OTHER, priority=1)
    assert release.object(PINNED) == before
    assert [pod.restarts for pod in operators] == restarts


def test_redis_is_stopped(release, traffic, tiny_adapters):
    (redis,) = release.kubelet.pods("redis")
    old = release.status(OTHER)["revision"]
    redis.kill(hold_down=True)
    release.apply(OTHER, tiny_adapters["c"], version="2", priority=1, wait=False)
    status = release.wait_reason(OTHER, "Ready", "Publishing")
    assert status["Ready"]["status"] == "False" and "Redis" in status["Ready"]["message"]
    assert release.complete(OTHER, PROMPT).revision == old
    assert len(release.routers()) == 2
    # Routers still ask for the old revision, so agents must keep it beyond the usual grace.
    saved = [agent.store / agent.name / "desired.json" for agent in release.kubelet.pods("agent")]
    eventually(lambda: all(json.loads(path.read_text())["state"]["keep_retired"] for path in saved))
    traffic.wait_for_replies()
    redis.is_held_down = False
    release.wait(OTHER)
    for router in release.routers():
        assert release.complete(OTHER, PROMPT, router=router).revision == status["revision"] != old


def test_redis_is_emptied(release, traffic):
    with release.redis() as redis:
        with release.leader().paused():
            redis.flushall()
            router = release.routers()[0]
            eventually(lambda: redis.exists(f"lorakeet:router:{router.name}"))
            traffic.wait_for_replies()
            assert not redis.exists("lorakeet:catalog") and len(release.routers()) == 2
        eventually(lambda: redis.exists("lorakeet:catalog"))


def evict(release, name):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{NAMESPACE}/pods/{name}/eviction"
    return release.plane.http.post(path, json=eviction)


def test_an_agent_is_drained(release):
    (name,) = release.pinned_on(PINNED)
    agent = release.pod(name)
    events = release.events(PINNED)
    (other,) = {pod.name for pod in release.kubelet.pods("agent")} - {name}
    with release.long_reply(PINNED, 2000, agent=name):
        eventually(lambda: evict(release, name).is_success)
        assert "disruption budget" in evict(release, other).text
        eventually(lambda: release.pinned_on(PINNED) == [other])
        assert release.agents()[name]["running"]
    eventually(lambda: agent.is_gone)
    assert agent.exit_code == 0 and "not confirmed" not in agent.output
    assert release.events(PINNED) == events, "it never stopped being pinned"


def test_a_router_is_drained(release):
    router = release.routers()[0]
    with release.long_reply(OTHER, 1000):
        eventually(lambda: evict(release, router.name).is_success)
        eventually(lambda: not router.passes("liveness"))
        assert router.process.poll() is None
    eventually(lambda: router.is_gone)
    assert router.exit_code == 0


def test_the_secret_is_emptied_as_a_new_operator_starts(release):
    """A forced upgrade does this. The new operator must not be the first to fill the Secret."""
    token = release.secret("token")
    leader = release.leader()
    (standby,) = set(release.kubelet.pods("operator")) - {leader}
    with leader.paused():
        standby.kill(hold_down=True)
        path = f"/api/v1/namespaces/{NAMESPACE}/secrets/lorakeet-generated"
        release.plane.patch(path, {"data": None})
        standby.is_held_down = False
        eventually(lambda: standby.passes("liveness"))
        # The new operator has decided what to do with its first read once it reads again.
        release.plane.wait_for_requests(2, "GET", "secrets")
    eventually(lambda: "data" in release.plane.get(path))
    assert release.secret("token") == token


def admin(release, router, route, changes=None):
    headers = {"Authorization": f"Bearer {release.secret('admin-token')}"}
    method = "GET" if changes is None else "PATCH"
    url = f"http://{router.ip}:8001/admin/{route}"
    return release.http.request(method, url, json=changes, headers=headers)


def test_any_router_explains_the_requests_of_all(release):
    def answer_of_both(router, route):
        """Ask until the other router has answered too, since it gets only two seconds."""

        def ask():
            response = admin(release, router, route)
            is_whole = response.is_success and not response.json().get("missingRouters")
            return is_whole and response.json()

        return eventually(ask)

    first, second = release.routers()
    request_id = release.request(PINNED, PROMPT, router=first).headers["x-request-id"]
    assert answer_of_both(second, f"requests/{request_id}")["router"] == first.name
    release.complete(PINNED, PROMPT, router=second)
    listed = answer_of_both(first, f"requests?model={PINNED}&limit=200")
    assert {each["router"] for each in listed["requests"]} == {first.name, second.name}
    # Requests go on, so only steps that have ended can be compared.
    time.sleep(STEP_SECONDS - time.time() % STEP_SECONDS + 0.1)
    ended = time.time() - STEP_SECONDS
    both = answer_of_both(second, "traffic")
    with first.paused():
        alone = admin(release, second, "traffic").json()
    assert (both["missingRouters"], alone["missingRouters"]) == ([], [first.name])
    of_both, of_one = (
        Counter({p["time"]: p["requests"] for p in each["points"] if p["time"] <= ended})
        for each in (both, alone)
    )
    assert of_both > of_one > Counter()


def test_a_purge_outlives_the_operator_and_waits_for_an_agent_that_is_away(release):
    def report(router, method="GET"):
        headers = {"Authorization": f"Bearer {release.secret('admin-token')}"}
        url = f"http://{router.ip}:8001/admin/purges/team-c"
        return release.http.request(method, url, json={}, headers=headers).json()

    def unconfirmed():
        parties = report(second).get("parties")
        return parties and [party["name"] for party in parties if not party["confirmed"]]

    first, second = release.routers()
    away, _ = release.kubelet.pods("agent")
    away.kill(hold_down=True)
    begun = report(first, "POST")
    kinds = Counter(party["kind"] for party in begun["parties"])
    assert begun["known"] and kinds == {"agent": 2, "router": 2, "operator": 1}
    release.leader().kill()
    eventually(lambda: unconfirmed() == [away.name])
    away.is_held_down = False
    eventually(lambda: unconfirmed() == [])
    assert report(first)["id"] == begun["id"]


def test_an_override_outlives_the_operator_and_an_upgrade(release):
    def ram_sizes():
        return {agent["tiers"]["ram"]["size"] for agent in release.agents().values()}

    first, second = release.routers()
    assert admin(release, first, "settings/default", {"kv.ram.size": "5Mi"}).is_success
    eventually(lambda: ram_sizes() == {5 * 1024**2})
    assert release.http.post(f"http://{release.leader().ip}:8080/v1/overrides").status_code == 401
    release.helm("upgrade")
    path = f"/api/v1/namespaces/{NAMESPACE}/configmaps/lorakeet-overrides"
    saved = release.plane.get(path)["data"]
    operators = release.kubelet.pods("operator")
    for pod in operators:
        pod.kill(hold_down=True)
    refused = admin(release, second, "settings/default", {"kv.ram.size": "6Mi"})
    assert refused.status_code == 503 and "operator does not answer" in refused.text
    for pod in operators:
        pod.is_held_down = False
    eventually(lambda: admin(release, second, "settings/default", {"kv.ram.slots": 5}).is_success)
    assert "size: 5Mi" in admin(release, second, "settings").json()["pools"][0]["values"]
    assert ram_sizes() == {5 * 1024**2}

    release.plane.patch(path, {"data": {"overrides.json": saved["overrides.json"][:30]}})
    assert "is damaged" in admin(release, first, "settings/default", {"kv.ram.slots": 6}).text
    release.plane.patch(path, {"data": {"overrides.json": None}})
    assert admin(release, first, "settings/default", {}).is_success
    eventually(lambda: ram_sizes() == {4 * 1024**3})


def test_keys_and_limits_hold_on_every_router(release):
    def statuses(key, model="base:default"):
        return {release.request(model, PROMPT, 1, r, key).status_code for r in release.routers()}

    assert statuses("hush-new") == {401}
    release.plane.apply(key_yaml("team-b/more", new="hush-new"))
    eventually(lambda: statuses("hush-new", "other") == {200})
    assert statuses("hush-new", PINNED) == {404}
    release.plane.kubectl("delete", "secret", "-n", "team-b", "more")
    eventually(lambda: statuses("hush-new") == {401})
    for router in release.routers():
        assert release.http.get(f"http://{router.ip}:8001/metrics").status_code == 401

    with release.long_reply("base:default", 1000, tenant="team-c") as request_id:
        eventually(lambda: statuses(key_of("team-c")) == {429})
    eventually(lambda: 200 in statuses(key_of("team-c")))
    with release.redis() as store:
        assert b"hush" not in b"".join(store.hvals("lorakeet:catalog"))
    assert "hush" not in release.logs()
    usage = f'"{request_id}","clientRequestId":null,"caller":"team-c","keyId":"keys/ci"'
    eventually(lambda: usage in release.logs())
