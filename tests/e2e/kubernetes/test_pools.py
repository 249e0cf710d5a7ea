"""Placement over nodes, zones and pools, with the user's own token and Redis."""

import shutil
import subprocess
import time

import pytest
import redis

from support.certificates import issued
from support.cluster import eventually, secret_yaml
from support.kube.control_plane import ZONES
from support.kube.release import MODEL, NAMESPACE, TLS_NAME, stand_in_agents
from support.ports import free_port

SET = "lorakeet-agent-default"
PASSWORD = "p@ss/w:rd #1"


@pytest.fixture(scope="module")
def own_redis(plane, tmp_path_factory):
    """A Redis that takes only TLS and a user with a password. It yields its URL and certificate."""
    folder = tmp_path_factory.mktemp("redis")
    port = free_port()
    key = folder / "key"
    certificate = folder / "certificate"
    subject = ["-subj", "/CN=redis", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    plane.run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files)
    (folder / "config").write_text(f"""
        bind 127.0.0.1
        port 0
        tls-port {port}
        tls-cert-file {certificate}
        tls-key-file {key}
        tls-auth-clients no
        save ""
        user default off
        user us on ">{PASSWORD}" ~lorakeet:* &lorakeet:* +@all
    """)
    command = [plane.programs["redis-server"], folder / "config"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            yield f"rediss://us@127.0.0.1:{port}/1", certificate
        finally:
            server.kill()


def certificate_yaml(files):
    return secret_yaml(f"{NAMESPACE}/own-tls", {k: v.decode() for k, v in files.items()}, {})


@pytest.fixture(scope="module")
def installed(install, plane, own_redis):
    url, certificate = own_redis
    plane.ensure_namespace(NAMESPACE)
    data = ["--from-literal=token=made by echo\n", f"--from-literal=password={PASSWORD}"]
    data += ["--from-literal=reader=hush-reader"]
    secret = ["secret", "generic", "own", "-n", NAMESPACE]
    plane.kubectl("create", *secret, *data, f"--from-file=ca.crt={certificate}")
    plane.apply(certificate_yaml(issued(TLS_NAME)))
    east = {"topology.kubernetes.io/zone": "east"}
    values = {
        "existingSecret": "own",
        "tls": {"existingSecret": "own-tls"},
        "auth": {
            "adminTokenSecret": {"name": "own", "key": "password"},
            "readTokenSecret": {"name": "own", "key": "reader"},
        },
        "redis": {"url": url, "passwordSecret": {"name": "own"}, "caSecret": {"name": "own"}},
        "agent": stand_in_agents(load_seconds=0.3),
        "operator": {"replicas": 1},
        "router": {"replicas": 1},
        "pools": {
            "default": {"model": MODEL, "replicas": 4, "slots": 2},
            "daemons": {
                "model": MODEL,
                "servedNames": ["second"],
                "kind": "DaemonSet",
                "nodeSelector": east,
            },
        },
    }
    with install(values) as release:
        yield release
    plane.kubectl("delete", "secret", "own", "own-tls", "-n", NAMESPACE)


@pytest.fixture
def release(installed):
    yield installed
    installed.delete_adapters()
    installed.plane.kubectl("scale", "sts", SET, "-n", NAMESPACE, "--replicas=4")
    installed.wait_for_rollout()


def nodes_of(release, agents):
    return [release.pod(agent).body["spec"]["nodeName"] for agent in agents]


def test_the_users_token_and_redis_are_the_only_ones(release, own_redis):
    url, certificate = own_redis
    with redis.Redis.from_url(url, password=PASSWORD, ssl_ca_certs=certificate) as client:
        assert client.exists("lorakeet:catalog")
    assert not release.kubelet.pods("redis")
    objects = release.plane.kubectl("get", "secrets,roles", "-n", NAMESPACE, "-oyaml")
    assert "generated" not in objects
    assert PASSWORD not in release.logs() and "made by echo" not in release.logs()


def test_an_expired_certificate_of_the_users_is_refused_and_named(release):
    def problems():
        return release.forwarded(release.routers()[0], "GET", "state").json()["problems"]

    release.plane.apply(certificate_yaml(issued(TLS_NAME, days_old=91)))
    assert eventually(problems) == [{"where": "the pods' certificate", "message": "it has expired"}]
    eventually(lambda: all("refused: it has expired" in p.output for p in release.kubelet.pods()))
    assert release.forwarded(release.routers()[0], "PATCH", "settings/default", json={}).is_success
    release.plane.apply(certificate_yaml(issued(TLS_NAME)))
    eventually(lambda: not problems())


def test_replicas_spread_over_zones_then_nodes(release, tiny_adapters):
    for replicas in (2, 3, 2):
        release.apply("team-a/wide", tiny_adapters["a"], pinned=True, replicas=replicas)
        eventually(lambda count=replicas: len(release.pinned_on("team-a/wide")) == count)
        nodes = nodes_of(release, release.pinned_on("team-a/wide"))
        assert len(set(nodes)) == replicas and {ZONES[node] for node in nodes} == {"east", "west"}


def test_replicas_part_again_when_a_zone_returns(release, tiny_adapters):
    west = [
        pod for pod in release.kubelet.pods("agent") if nodes_of(release, [pod.name]) == ["west-1"]
    ]
    for pod in west:
        pod.kill(hold_down=True)
    release.apply("team-a/two", tiny_adapters["a"], pinned=True, replicas=2)
    nodes = nodes_of(release, release.status("team-a/two")["pinnedAgents"])
    assert sorted(nodes) == ["east-1", "east-2"]
    for pod in west:
        pod.is_held_down = False
    eventually(lambda: "west-1" in nodes_of(release, release.status("team-a/two")["pinnedAgents"]))


def test_each_pool_has_its_own_agents_and_pins(release, tiny_adapters):
    release.apply("team-a/here", tiny_adapters["a"], pinned=True, replicas=4)
    release.apply("team-a/there", tiny_adapters["b"], pinned=True, replicas=2, pool="daemons")
    assert release.pinned_on("team-a/here") == [f"{SET}-{n}" for n in range(4)]
    daemons = release.pinned_on("team-a/there")
    assert sorted(nodes_of(release, daemons)) == ["east-1", "east-2"]
    assert {release.pod(name).labels["lorakeet.dev/pool"] for name in daemons} == {"daemons"}


def test_a_lost_agents_pin_is_placed_again_by_priority(release, tiny_adapters):
    for priority in range(4):
        release.apply(f"team-a/p{priority}", tiny_adapters["a"], pinned=True, priority=priority)
    (lost,) = release.pinned_on("team-a/p3")
    weakest = release.pinned_on("team-a/p0")
    release.pod(lost).kill(hold_down=True)
    assert release.wait_reason("team-a/p0", "Pinned", "Outranked")["outrankedBy"] == "team-a/p3"
    eventually(lambda: release.pinned_on("team-a/p3") == weakest)
    release.pod(lost).is_held_down = False
    eventually(lambda: release.status("team-a/p0")["pinnedAgents"] == [lost])


@pytest.mark.parametrize("how", ["restarted", "replaced"])
def test_a_pod_that_comes_back_empty_is_noticed(release, tiny_adapters, how):
    release.apply("team-a/all", tiny_adapters["a"], pinned=True, replicas=4)
    agent = release.pod(f"{SET}-1")
    generation = release.status("team-a/all")["observedGeneration"]
    agent.kill(hold_down=True)
    gap = release.wait_reason("team-a/all", "Pinned", "TooFewAgents")
    assert (gap["pinnedReplicas"], gap["Ready"]["status"]) == (3, "True")
    shutil.rmtree(agent.store)
    if how == "replaced":
        release.plane.kubectl("delete", "pod", "-n", NAMESPACE, agent.name, "--wait=false")
    else:
        agent.is_held_down = False
    release.wait("team-a/all", "Pinned")
    assert (release.pod(agent.name).ip == agent.ip) == (how == "restarted")
    assert release.status("team-a/all")["observedGeneration"] == generation
    eventually(lambda: agent.name in release.pinned_on("team-a/all"))


def test_scaling_in_loads_pins_and_files_elsewhere_first(release, tiny_adapters):
    names = [f"team-a/{name}" for name in "abcd"]
    for priority, name in enumerate(names):
        release.apply(name, tiny_adapters[name[-1]], pinned=True, priority=priority)
    on_last = [n for n in names if release.pinned_on(n)[0] in (f"{SET}-2", f"{SET}-3")]
    for name in set(names) - set(on_last):
        release.apply(name, pinned=False)
    shutil.rmtree(release.adapters / "team-a")
    leaving = [release.pod(f"{SET}-{n}") for n in (2, 3)]
    with release.leader().paused():
        release.plane.kubectl("scale", "sts", SET, "-n", NAMESPACE, "--replicas=2")
        eventually(lambda: all(pod.stopping_since for pod in leaving))
        eventually(lambda: all(release.agents()[pod.name]["leaving"] for pod in leaving))
        # They have begun to drain, and an agent that waited for no handover would end in this time.
        time.sleep(1.5)
        assert all(pod.process.poll() is None for pod in leaving), "nothing is handed over yet"
    while not all(pod.is_gone for pod in leaving):
        agents = release.agents().values()
        assert {name for agent in agents for name in agent["pinned"]} == set(on_last)
    assert [pod.exit_code for pod in leaving] == [0, 0]
    for name in names:
        eventually(lambda name=name: release.status(name)["agents"] == [f"{SET}-0", f"{SET}-1"])


def test_a_revision_outlives_its_source_and_a_scale_to_zero(release, tiny_adapters):
    def scale(replicas):
        release.plane.kubectl("scale", "sts", SET, "-n", NAMESPACE, f"--replicas={replicas}")

    release.apply("team-a/kept", tiny_adapters["a"])
    revision = release.status("team-a/kept")["revision"]
    agents = [release.pod(f"{SET}-{number}") for number in range(4)]
    # If they drained, each would wait in vain for another to take its files.
    for agent in agents:
        agent.kill(hold_down=True)
    scale(0)
    eventually(lambda: all(agent.is_gone for agent in agents))
    release.wait_reason("team-a/kept", "Ready", "NoAgents")
    release.put_files("team-a/kept", tiny_adapters["b"])
    scale(4)
    release.wait("team-a/kept")
    status = release.status("team-a/kept")
    assert (status["revision"], status["Serving"]["status"]) == (revision, "True")


def test_an_agent_that_was_away_drops_a_deleted_adapter(release, tiny_adapters):
    release.plane.ensure_namespace("brief")
    release.apply("brief/all", tiny_adapters["a"], pinned=True, replicas=4)
    agents = release.kubelet.pods("agent")
    for agent in agents:
        agent.kill(hold_down=True)
    assert release.wait_reason("brief/all", "Ready", "NoAgents")["Serving"]["status"] == "False"
    release.plane.kubectl("delete", "namespace", "brief", "--wait=false")
    eventually(lambda: not release.objects())
    for agent in agents:
        agent.is_held_down = False
    eventually(lambda: all(agent.ready for agent in agents))
    eventually(lambda: not any(agent["resident"] for agent in release.agents().values()))
