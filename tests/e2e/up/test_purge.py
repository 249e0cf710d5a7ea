"""`lorakeet purge`, before and after a restart. With LORAKEET_TEST_VLLM, the engine is vLLM."""

import io
import json
import os
import subprocess

from lorakeet_node_agent.kv.file_format import read_header
from support.cluster import LORAKEET, Cluster, adapter_yaml, eventually, failure, key_yaml
from support.vllm.models import make_adapter, make_model, prompt_of
from support.vllm.server import PYTHON, QUICK_ARGUMENT, QUICK_ENVIRONMENT

ADMIN = {"LORAKEET_ADMIN_TOKEN": "hush-admin"}
CACHED = 384
PROMPT = prompt_of(CACHED + 6)
LATER = prompt_of(CACHED + 6, seed=7)
SHARED = ["base:default", "b/shared"]


def cached(cluster, tenant, model, prompt=PROMPT):
    return cluster.complete(model, prompt, 2, {"Authorization": f"Bearer hush-{tenant}"}).cached


def purge(cluster, *arguments):
    command = [LORAKEET, "purge", f"--admin-port={cluster.admin_port}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | ADMIN)


def test_a_tenant_has_no_hit_and_no_file_and_another_keeps_its_hits(tmp_path):
    def labels():
        files = (io.BytesIO(path.read_bytes()) for path in (tmp_path / "kv").rglob("*.lkv"))
        return {read_header(file.read).tenancy for file in files}

    def stored():
        return {f"sha256:{path.name}" for path in tmp_path.glob("state/agents/*/store/v1/*")}

    model = make_model(tmp_path / "model")
    own, shared = (make_adapter(model, tmp_path / str(seed), seed) for seed in range(2))
    lasting = [key_yaml(f"{tenant}/keys", ci=f"hush-{tenant}") for tenant in "ab"]
    lasting.append(adapter_yaml("b/shared", shared, sharedWith=["a"]))
    deleted = [adapter_yaml("a/own", own), adapter_yaml("a/twin", shared)]
    file = tmp_path / "all.yaml"
    file.write_text("---\n".join(lasting + deleted))
    settings = [f"kv.fast.path={tmp_path / 'kv'}", "kv.fast.minTokens=256", "kv.restore=always"]
    if PYTHON:
        settings += ["engine=vllm", f"vllm.python={PYTHON}", f"vllm.extraArgs=[{QUICK_ARGUMENT}]"]
        settings += ["slots=4", "kv.device.size=16Mi"]
    arguments = [file, "--model", model, "--agents=1", "--state-dir", tmp_path / "state"]
    arguments += (f"--set={each}" for each in settings)
    environment = ADMIN | (QUICK_ENVIRONMENT if PYTHON else {})

    with Cluster(*arguments, env=environment) as cluster:
        calls = [("a", "a/own"), *((tenant, name) for tenant in "ab" for name in SHARED)]
        assert {cached(cluster, *call) for call in calls} == {0}
        assert {cached(cluster, *call) for call in calls} == {CACHED}
        # Turning RAM off writes what it has to the disk. The built-in engine has yet to save.
        assert cluster.change_settings({"kv.ram.enabled": False}).is_success
        if not PYTHON:
            assert cluster.change_settings({"kv.device.size": "4Mi"}).is_success
            for seed in range(3):
                cached(cluster, "b", "base:default", prompt_of(2000, seed + 100))
        eventually(lambda: labels() == {("a", ""), ("b", "")})

        url = f"{cluster.admin_url}/admin/purges/a"
        for headers in ({}, {"Authorization": "Bearer hush-a"}):
            for method in ("POST", "GET"):
                refused = cluster.http.request(method, url, json={}, headers=headers)
                assert refused.status_code in (401, 403)
        port = f"--admin-port={cluster.admin_port}"
        assert "not a valid name" in failure("purge", "../state", port, env=ADMIN)
        assert "no purge of namespace a" in failure("purge", "a", "--status", port, env=ADMIN)
        typo = purge(cluster, "typo")
        assert typo.returncode == 0 and "knows no namespace typo" in typo.stdout
        assert cached(cluster, "a", "a/own") == CACHED

        kept = cluster.adapter("b/shared")["revision"]
        assert stored() > {kept}
        file.write_text("---\n".join(lasting))
        eventually(lambda: not cluster.adapter("a/own"))
        result = purge(cluster, "a", "--json", "--wait-seconds=120")
        assert result.returncode == 0, result.stdout
        report = json.loads(result.stdout)
        assert [party["name"] for party in report["parties"]] == ["default-0", "operator", "local"]
        assert (labels(), stored()) == ({("b", "")}, {kept})
        assert len(list(tmp_path.glob("state/agents/*/vllm/**/*.safetensors"))) <= 1
        assert {cached(cluster, "b", name) for name in SHARED} == {CACHED}
        assert cached(cluster, "a", "base:default", PROMPT[:200]) == 0
        assert [cached(cluster, "a", "b/shared", LATER) for _ in range(2)] == [0, CACHED]

    with Cluster(*arguments, env=environment) as cluster:
        assert "Namespace a is purged" in purge(cluster, "a", "--status").stdout
        assert (labels(), stored()) == ({("b", ""), ("a", report["id"])}, {kept})
        assert {cached(cluster, "a", name) for name in SHARED} == {0}
        assert {cached(cluster, "b", name) for name in SHARED} == {CACHED}
        assert cached(cluster, "a", "b/shared", LATER) == CACHED
