"""From the last release's images and chart to today's, by the changelog's steps."""

import shutil

import pytest

from support.cluster import eventually
from support.guest.cluster import images
from support.guest.images import RELEASED_SOURCE
from support.kube.release import CHART, SMALL_POOL, answer
from support.models import random_prompt

KEPT = ("revision", "history")
PROMPT = random_prompt(260)


@pytest.mark.kubelet
def test_adapters_histories_and_kv_outlive_the_upgrade(install, tiny_adapters, references):
    def kept():
        return {name: [release.status(name)[field] for field in KEPT] for name in served}

    disk = {"kv": {"cold": {"enabled": True, "size": "1Gi", "minTokens": 0}, "restore": "always"}}
    disk["volumes"] = {"cold": {"claim": {"size": "2Gi"}}}
    pools = {"pools": {"default": SMALL_POOL}}, {"pools": {"default": disk}}
    release = install(*pools, images("released-"))
    release.chart = RELEASED_SOURCE / "charts/lorakeet"
    served = {"team-a/sql": "c", "team-b/sql": "b"}
    with release:
        # The adapter is in a slot of both agents, or a slow load could outweigh the hit.
        pinned = {"pinned": True, "replicas": 2}
        release.apply("team-a/sql", tiny_adapters["a"], **pinned)
        first = release.status("team-a/sql")["revision"]
        release.apply("team-a/sql", tiny_adapters["c"], version="2", **pinned)
        release.apply("team-b/sql", tiny_adapters["b"])
        assert release.complete("team-a/sql", PROMPT).cached == 0
        before = kept()
        # With the sources gone, a revision that is lost cannot be read again unnoticed.
        for name in served:
            shutil.rmtree(release.adapters / name)
        old_pods = release.kubelet.pods()

        release.chart = CHART
        release.upgrade_by_the_changelog(images(), {"tls": {"enabled": False}})
        release.helm("upgrade", {"tls": {"enabled": True}})
        release.wait_for_rollout()

        for pod in old_pods:
            assert pod.is_gone
            # A Release fails at its end if a pod had Warnings, and the last release's pods do.
            release.kubelet.history.remove(pod)
        eventually(lambda: len(release.pinned_on("team-a/sql")) == 2)
        for name, adapter in served.items():
            release.wait(name)
            assert release.chat(name) == answer(references[adapter])
        assert kept() == before
        reply = release.complete("team-a/sql", PROMPT)
        assert (reply.cached, reply.text) == (256, references["c"].text(PROMPT, 8))
        release.apply("team-a/sql", version="2", digest=first, **pinned)
        assert release.chat("team-a/sql") == answer(references["a"]), "a rollback finds its files"
