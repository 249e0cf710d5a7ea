"""An agent under a real memory limit."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from lorakeet_core.quantities import parse_size
from support.cluster import eventually
from support.kube.release import MODEL
from support.models import make_adapter, make_tiny_model, random_prompt
from support.reference import Reference

LIMIT = "1Gi"
DISK = {"enabled": True, "size": "64Mi", "minTokens": 0}
# The sizes of the device's and RAM's tiers are left to follow from the limit.
POOL = {"model": MODEL, "modelSize": "16Mi", "replicas": 1, "maxRank": 16}
POOL["kv"] = {"ram": {"minTokens": 0}, "fast": DISK, "cold": DISK}
POOL["resources"] = {"requests": {"cpu": "500m"}, "limits": {"memory": LIMIT}}
# A token has 32 KiB of KV and costs little work, so an emulated CPU can fill the tiers.
WIDE_KV = {"hidden_size": 16, "num_hidden_layers": 4, "max_position_embeddings": 256}
WIDE_KV |= {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}


@pytest.mark.kubelet
def test_full_tiers_and_a_whole_model_as_an_adapter_do_not_kill_it(install, tmp_path):
    def fill_some():
        prompts = [random_prompt(33, next(seeds)) for _ in range(32)]
        list(threads.map(lambda prompt: release.complete("team-a/good", prompt, 1), prompts))
        assert not agent.restarts
        (state,) = release.agents().values()
        tiers = state["tiers"].values()
        return len(tiers) == 4 and all(tier["bytes"] > 0.8 * tier["size"] > 0 for tier in tiers)

    model = make_tiny_model(tmp_path / "model", **WIDE_KV)
    good = make_adapter(model, tmp_path / "good", 0)
    whole = make_adapter(model, tmp_path / "whole", 1)
    (whole / "adapter_model.safetensors").unlink()
    weights = load_file(model / "model.safetensors") | {"lm_head.weight": torch.zeros(2**24, 16)}
    torch.save(weights, whole / "adapter_model.bin")
    seeds = itertools.count()
    pool = POOL | {"acceptedBaseModels": [str(model)]}
    with (
        install({"pools": {"default": pool}}, model=model) as release,
        ThreadPoolExecutor(8) as threads,
    ):
        (agent,) = release.kubelet.pods("agent")
        assert int(agent.run("cat", "/sys/fs/cgroup/memory.max")) == parse_size(LIMIT)
        release.apply("team-a/good", good)
        eventually(fill_some, 60)

        release.apply("team-b/whole", whole, wait=False)

        def refusal():
            fill_some()
            return release.status("team-b/whole").get("Ready", {}).get("message", "")

        eventually(lambda: "holds a whole model" in refusal())
        prompt = random_prompt(33)
        assert release.complete("team-a/good", prompt).text == Reference(model, good).text(
            prompt, 8
        )
        # This counts the agent's workers too, which a container outlives.
        assert "oom_kill 0" in agent.run("cat", "/sys/fs/cgroup/memory.events").splitlines()
        assert release.kubelet.pods("agent") == [agent] and not agent.restarts
