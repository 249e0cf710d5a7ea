"""Writes the fixtures of `test_released.py`, by running a released commit as a user would.

Run it with that commit's code and test support, and name a new folder after the commit:

    git worktree add --detach ../released 1b6cf5a
    cd ../released && make .venv/.dev
    PYTHONPATH=tests .venv/bin/python $OLDPWD/tests/integration/released/write_fixtures.py \
        $OLDPWD/tests/integration/released/1b6cf5a

Never write a release's folder again: its worth is that today's code did not write it.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import obstore
import torch

from support.cluster import Cluster, adapter_yaml, eventually, secret_yaml, source
from support.kube.control_plane import ControlPlane
from support.kube.kubelet import Kubelet
from support.kube.release import NAMESPACE, SMALL_POOL, Release
from support.models import make_adapter, make_tiny_model, random_prompt
from support.reference import Reference
from support.s3 import S3Server

# Stored files name their sources, so everything is made under a path that says nothing of the host.
WORK = Path("/tmp/lorakeet")
NAME = "team-a/released"
PROMPT = random_prompt(3 * 16 + 4)


def make_model_and_adapters():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 256}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    # Large weights make each token depend on the whole prompt, so that wrong KV changes the reply.
    model = make_tiny_model(
        WORK / "tiny-model", dtype=torch.bfloat16, initializer_range=0.5, **sizes, **heads
    )
    adapters = {}
    for seed, name in enumerate("abc"):
        form = {"rank": 1, "strength": 1.0, "target_modules": ["k_proj", "v_proj"]}
        adapters[name] = make_adapter(model, WORK / "adapters" / name, seed, **form)
        (adapters[name] / "README.md").unlink()
    replies = {Reference(model, adapter).text(PROMPT, 8) for adapter in adapters.values()}
    assert len(replies) == len(adapters), "a reply must show which adapter served it"
    return model, adapters


def write_state_and_kv(model, adapters, out):
    """Serve `a` and then `b` from one path, override a setting, and cache one prompt on disk."""
    manifest = WORK / "adapters.yaml"
    settings = ["dtype=float32", f"kv.fast.path={WORK / 'kv'}", "kv.fast.minTokens=0"]
    settings += ["kv.fast.dailyWriteBudget=1Mi"]
    flags = ["--model", model, "--agents=1", "--state-dir", WORK / "state"]
    manifest.touch()
    digests = {}
    with Cluster(manifest, *flags, *(f"--set={each}" for each in settings)) as cluster:
        for version in "ab":
            files = shutil.copytree(adapters[version], WORK / "source", dirs_exist_ok=True)
            manifest.write_text(adapter_yaml(NAME, files, version, pinned=True))
            digests[version] = cluster.wait_ready(NAME, after=digests.get("a"))["revision"]
        token = re.search(r"/ui#token=(.+)", cluster.output)[1]
        cluster.http.patch(
            f"{cluster.admin_url}/admin/settings/default",
            json={"kv.ram.size": "3Mi"},
            headers={"Authorization": f"Bearer {token}"},
        ).raise_for_status()
        eventually(lambda: cluster.agents()["default-0"]["tiers"]["ram"]["size"] == 3 * 2**20)
        cluster.complete(NAME, PROMPT)
        history = cluster.adapter(NAME)["history"]
    shutil.copy(manifest, out)
    for folder in ("state", "kv"):
        shutil.copytree(WORK / folder, out / folder)
    return history


def write_status_and_archive(model, adapters, out):
    """Serve `a` and then `b` through the chart, and try `c` as a canary."""
    folders = {part: WORK / part for part in ("s3", "control-plane", "pods", "release")}
    for folder in folders.values():
        folder.mkdir()
    with (
        S3Server(folders["s3"]) as s3,
        ControlPlane(folders["control-plane"]) as plane,
        Kubelet(plane, folders["pods"]) as kubelet,
    ):
        sources = {
            "allowedPrefixes": ["s3://adapters/{namespace}/"],
            "s3Endpoints": [s3.url],
            "archiveUri": "s3://adapters/archive",
            "archiveSecretRef": {"name": "archive"},
        }
        values = {"pools": {"default": SMALL_POOL}, "sources": sources}
        plane.ensure_namespace(NAMESPACE)
        plane.apply(secret_yaml(f"{NAMESPACE}/archive", s3.secret()))
        with Release(kubelet, folders["release"], model, values) as release:
            plane.apply(secret_yaml("team-a/released", s3.secret()))
            spec = {"secret": "released", "pinned": True}
            for version in "ab":
                uri = s3.upload(NAME, adapters[version])
                release.apply(NAME, uri=uri, version=version, **spec)
            tried = source(s3.upload(NAME, adapters["c"]), "c", secret="released")
            canary = {"source": tried, "percent": 10}
            release.apply(NAME, uri=uri, version="b", canary=canary, **spec)
            backup = plane.kubectl("get", "adapter", "-n", *NAME.split("/"), "-oyaml")
            (out / "kubernetes.yaml").write_text(backup)
            for key in s3.keys("archive"):
                (out / key).parent.mkdir(parents=True, exist_ok=True)
                (out / key).write_bytes(obstore.get(s3._store(), key).bytes())


def main(out):
    out.mkdir()
    WORK.mkdir()
    try:
        model, adapters = make_model_and_adapters()
        shutil.copytree(model, out / "tiny-model")
        shutil.copytree(WORK / "adapters", out / "adapters")
        history = write_state_and_kv(model, adapters, out)
        write_status_and_archive(model, adapters, out)
        (out / "seen.json").write_text(json.dumps({"prompt": PROMPT, "history": history}) + "\n")
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
