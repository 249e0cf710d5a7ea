"""Each part fails in turn, under steady requests that are all checked against the reference."""

import itertools
import json
import re
import shutil
import socket
import ssl
import time
from collections import Counter

import pytest

from lorakeet_router.telemetry.request_history import STEP_SECONDS
from support.cluster import eventually, key_yaml
from support.kube.capture import overheard, source_prefix
from support.kube.release import NAMESPACE, SMALL_POOL, TLS_NAME, key_of
from support.kube.traffic import PROMPT, Traffic
from support.paths import ROOT

PINNED = "team-a/pinned"
OTHER = "team-b/other"
SECRETS = f"/api/v1/namespaces/{NAMESPACE}/secrets"
PRIORITIES = itertools.count(2)


@pytest.fixture(scope="module")
def release(install, tiny_adapters):
    team_c = {"maxRequests": 1, "allowedPrefixes": [source_prefix()]}
    with install({"pools": {"default": SMALL_POOL}, "tenants": {"team-c": team_c}}) as release:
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
    authorities = release.authorities()
    leader = release.leader()
    (standby,) = set(release.kubelet.pods("operator")) - {leader}
    with leader.paused():
        standby.kill(hold_down=True)
        paths = [f"{SECRETS}/lorakeet-{suffix}" for suffix in ("generated", "tls")]
        for path in paths:
            release.plane.patch(path, {"data": None})
        standby.is_held_down = False
        eventually(lambda: standby.passes("liveness"))
        # The new operator has decided what to do with its first read once it reads again.
        release.plane.wait_for_requests(2, "GET", "secrets")
    eventually(lambda: all("data" in release.plane.get(path) for path in paths))
    assert (release.secret("token"), release.authorities()) == (token, authorities)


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


def test_a_capture_holds_no_secret(release, tiny_adapters, tmp_path):
    """test_without_tls.py shows that the same capture otherwise finds each of them."""
    # Other tests have left the agents with this adapter's files, unless its digest is new.
    adapter = shutil.copytree(tiny_adapters["c"], tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 3}))
    assert overheard(release, adapter) == set()


def assert_new_calls_work(release):
    """Open connections would hide a fault, so Redis's are cut, and routers' peer calls are new."""
    with release.redis() as redis:
        redis.client_kill_filter(_type="normal", skipme=True)
    for router in release.routers():
        eventually(lambda r=router: not admin(release, r, "traffic").json()["missingRouters"])
        assert admin(release, router, "settings/default", {}).is_success
    release.apply(OTHER, version="2", priority=next(PRIORITIES), replicas=2)


def served_certificate(pod, caller):
    """Return the certificate that a pod serves, if the CAs that `caller` has mounted accept it."""
    (container,) = pod.body["spec"]["containers"]
    address = pod.ip, container["ports"][-1]["containerPort"]
    trust = ssl.create_default_context(cafile=caller.mounts["/etc/lorakeet-tls"] / "ca.crt")
    with trust.wrap_socket(socket.create_connection(address), server_hostname=TLS_NAME) as tls:
        return ssl.DER_cert_to_PEM_cert(tls.getpeercert(binary_form=True))


def test_the_ca_and_the_certificate_are_replaced_while_pods_lag(release):
    def entry(key):
        return release.secret(key, "lorakeet-tls")

    def wait_for_pods(pods):
        for pod in pods:
            if folder := pod.mounts.get("/etc/lorakeet-tls"):
                eventually(lambda f=folder: (f / "changed-at").read_text() == entry("changed-at"))
            eventually(lambda p=pod: served_certificate(p, late[0]) == entry("tls.crt"))

    pods = release.kubelet.pods()
    processes = [pod.process for pod in pods]
    late = [release.kubelet.pods(component)[0] for component in ("router", "agent", "redis")]
    first_ca = entry("ca.crt")
    # After the guide's command, each further step would come ten minutes later.
    time_passes = {"stringData": {"changed-at": "2020-01-01T00:00:00+00:00"}}
    for step in range(3):
        for pod in late:
            pod.is_behind = True
        before = entry("tls.crt"), entry("ca.crt")
        if step:
            release.plane.patch(f"{SECRETS}/lorakeet-tls", time_passes)
        else:
            release.plane.shell(trust_commands("lorakeet-ca")[0])
        eventually(lambda b=before: (entry("tls.crt"), entry("ca.crt")) != b)
        wait_for_pods(set(pods) - set(late))
        assert all(served_certificate(pod, caller) for pod in pods for caller in release.routers())
        assert_new_calls_work(release)
        for pod in late:
            pod.is_behind = False
        wait_for_pods(late)
    assert first_ca not in entry("ca.crt") and entry("ca.crt").count("BEGIN") == 1
    assert [pod.process for pod in release.kubelet.pods()] == processes
    assert "its certificate" not in release.logs(), "no handshake has failed"


def trust_commands(word):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/guides/trust.md").read_text())
    return [block for block in blocks if word in block]


def test_the_token_is_changed_while_pods_lag(release):
    def statuses(token):
        headers = {"Authorization": f"Bearer {token}"}
        callees = [(pod, 8100) for pod in release.kubelet.pods("agent")]
        callees += [(pod, 8080) for pod in release.kubelet.pods("operator")]
        return [release.call("GET", *c, "/none", headers=headers).status_code for c in callees]

    old = release.secret("token")
    late = [release.kubelet.pods(component)[0] for component in ("router", "agent")]
    add_new, drop_old = trust_commands("previous-token")
    for pod in late:
        pod.is_behind = True
    release.plane.shell(add_new)
    new = release.secret("token")
    eventually(lambda: statuses(new) == [401, 404, 404, 404])
    assert_new_calls_work(release)
    for pod in late:
        pod.is_behind = False
    eventually(lambda: all("token has changed" in pod.output for pod in late))
    release.plane.shell(drop_old)
    eventually(lambda: statuses(old) == [401] * 4)
    assert statuses(new) == [404] * 4
