"""From `helm install` to `helm uninstall`."""

import shutil

import pytest

from support.cluster import PATIENCE, eventually
from support.kube.pod import Pod
from support.kube.release import CHART, NAME, NAMESPACE, SMALL_POOL, answer, key_of
from support.kube.traffic import Traffic
from support.models import random_prompt

CRD = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/adapters.lorakeet.dev"


@pytest.mark.kubelet
def test_install_apply_chat_update_delete_upgrade_uninstall(
    install, plane, tiny_adapters, references, tmp_path
):
    disk = {"kv": {"cold": {"enabled": True, "size": "1Gi", "minTokens": 0}, "restore": "always"}}
    disk["volumes"] = {"cold": {"claim": {"size": "2Gi"}}}
    last_defaults = {"agent": {"volumes": {"store": {"emptyDir": {}}}}}
    pools = {"pools": {"default": SMALL_POOL}}, {"pools": {"default": disk}}
    with install(*pools, last_defaults) as release:
        if isinstance(release.kubelet.pods()[0], Pod):
            nodes = [pod.body["spec"]["nodeName"] for pod in release.kubelet.pods("agent")]
            assert len(set(nodes)) == 2, "each node has one GPU"
            assert all(pod.passes("liveness") for pod in release.kubelet.pods())

        # Two namespaces use one name.
        release.apply("team-a/sql", tiny_adapters["a"], pinned=True, priority=7)
        assert release.chat("team-a/sql") == answer(references["a"])
        release.apply("team-b/sql", tiny_adapters["b"], replicas=2)
        assert release.chat("team-b/sql") == answer(references["b"]) != answer(references["a"])
        prompt = random_prompt(40)
        assert release.request("sql", prompt, key=key_of("default")).status_code == 404
        first = release.complete("team-a/sql", prompt)
        other = release.complete("team-b/sql", prompt)
        again = release.complete("team-b/sql", prompt)
        assert (first.cached, other.cached, again.cached) == (0, 0, 32)
        table = plane.kubectl("get", "adapters", "--all-namespaces").splitlines()
        assert [" ".join(line.split()[:-1]) for line in table] == [
            "NAMESPACE NAME POOL READY PINNED PRIORITY REPLICAS REVISION REASON",
            f"team-a sql default True True 7 1 {first.revision[7:19]} Ready",
            f"team-b sql default True False 0 2 {other.revision[7:19]} Ready",
        ]

        # New weights take the same path. Every router has them as soon as the wait ends.
        release.apply("team-a/sql", tiny_adapters["c"], version="2", pinned=True, priority=7)
        for router in release.routers():
            reply = release.complete("team-a/sql", prompt, router=router)
            assert reply.text == references["c"].text(prompt, 8)
            assert reply.revision == release.status("team-a/sql")["revision"] != first.revision

        # A deleted Adapter's request finishes, and its namesake goes on.
        with release.long_reply("team-b/sql", 2000 // PATIENCE):
            release.delete("team-b/sql")
            eventually(lambda: release.request("team-b/sql", prompt, 1).status_code == 404)
            assert sum(agent["running"] for agent in release.agents().values())
        assert release.chat("team-a/sql") == answer(references["c"])

        # An upgrade changes the CRD and replaces every pod but Redis. The revision outlives
        # both of the agents that had it, and its source.
        shutil.rmtree(release.adapters / "team-a/sql")
        release.chart = shutil.copytree(CHART, tmp_path / "chart")
        for path, old, new in [
            (release.chart / "files/adapters.yaml", "A LoRA adapter", "An upgraded adapter"),
            (release.chart / "Chart.yaml", "appVersion: ", "appVersion: 1"),
        ]:
            path.write_text(path.read_text().replace(old, new))
        long_prompt = random_prompt(260, seed=1)
        release.complete("team-a/sql", long_prompt)
        before = release.kubelet.pods()
        token = release.secret("token")
        with Traffic(
            release, {"team-a/sql": [references["c"]], "base:default": [references[None]]}
        ):
            # The store becomes a claim, by the steps that the changelog gives.
            last_defaults.clear()
            release.upgrade_by_the_changelog()
            # The next upgrade is an ordinary one, in which the StatefulSet replaces its pods.
            before += release.kubelet.pods("agent")
            release.helm("upgrade", {"pools": {"default": {"slots": 4}}})
            release.wait_for_rollout()
        for pod in release.kubelet.pods("agent"):
            (store,) = (each for each in pod.body["spec"]["volumes"] if each["name"] == "store")
            assert store["persistentVolumeClaim"]["claimName"] == f"store-{pod.name}"
        kept = [pod for pod in before if not pod.is_gone]
        assert kept == release.kubelet.pods("redis")
        assert not any(pod.restarts for pod in before + release.kubelet.pods())
        assert {pod.exit_code for pod in before if pod not in kept} == {0}
        assert [agent["slots"] for agent in release.agents().values()] == [4, 4]
        assert release.secret("token") == token
        assert "An upgraded adapter" in str(plane.get(CRD))
        eventually(
            lambda: (
                release.pinned_on("team-a/sql")
                == release.status("team-a/sql")["pinnedAgents"]
                != []
            )
        )
        assert [reason for reason, _ in release.events("team-a/sql")] == ["Pinned", "NewRevision"]
        # The adapter goes into a slot of both agents, or a slow load could outweigh the hit.
        release.apply("team-a/sql", version="2", pinned=True, priority=7, replicas=2)
        eventually(lambda: len(release.pinned_on("team-a/sql")) == 2)
        assert release.complete("team-a/sql", long_prompt).cached == 256, "KV outlives its pod"

        # Uninstalling keeps the CRD and the Adapters, which can still be deleted.
        pods = release.kubelet.pods()
        plane.run("helm", "uninstall", NAME, "-n", NAMESPACE)
        eventually(lambda: not release.kubelet.pods(), 50)
        assert {pod.exit_code for pod in pods} == {0}
        assert plane.get(CRD) and release.object("team-a/sql")
        assert not plane.get(f"/api/v1/namespaces/{NAMESPACE}/secrets")["items"]
        release.delete("team-a/sql")
        assert not release.objects()
