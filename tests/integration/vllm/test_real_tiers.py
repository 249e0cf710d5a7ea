"""The KV tiers under real vLLM, through `lorakeet up`. Only `make test-vllm` collects these."""

import os
import random
import re
import signal
from pathlib import Path

import httpx
import psutil

from support.cluster import Cluster, adapter_yaml, eventually, steady_load
from support.tiers import files_in
from support.vllm.driver import SETTINGS
from support.vllm.models import prompt_of
from support.vllm.server import PYTHON, QUICK_ARGUMENT, QUICK_ENVIRONMENT, real_vllm

# The prompts are long enough that a hit outweighs loading an adapter, even with the tiny model.
CACHED = 3072
PROMPT = prompt_of(CACHED + 20)


def scored(cluster, name, prompt=PROMPT):
    reply = cluster.complete(name, prompt, 4, logprobs=5)
    return reply, reply.logprobs


def total(cluster, tier, figure):
    return sum(agent["tiers"][tier][figure] for agent in cluster.agents().values())


def test_each_adapters_kv_comes_back_from_disk_on_the_agent_that_has_it(model, adapters, tmp_path):
    names = ["a", "b", "rslora", "patterns"]
    file = tmp_path / "adapters.yaml"
    file.write_text("---\n".join(adapter_yaml(name, adapters[name], replicas=2) for name in names))
    settings = ["engine=vllm", f"vllm.python={PYTHON}", f"vllm.extraArgs=[{QUICK_ARGUMENT}]"]
    settings += ["slots=4", "kv.device.size=16Mi", f"kv.fast.path={tmp_path}", "kv.restore=always"]
    arguments = [file, "--model", model, "--agents=2", *(f"--set={each}" for each in settings)]
    with Cluster(*arguments, env=QUICK_ENVIRONMENT) as cluster:
        assert {scored(cluster, name)[0].cached for name in names} == {0}
        on_device = {name: scored(cluster, name) for name in names}
        assert len({str(scores) for _, scores in on_device.values()}) == len(names)
        eventually(lambda: total(cluster, "ram", "bytes") == len(names) * CACHED * 1024)
        assert not files_in(tmp_path)

    # Every process is new, vLLM's too.
    with Cluster(*arguments, env=QUICK_ENVIRONMENT) as cluster:
        for name, (before, expected) in reversed(on_device.items()):
            reply, scores = scored(cluster, name)
            assert (reply.agent, scores) == (before.agent, expected)
            assert reply.cached == cluster.predicted_hits(reply) == before.cached == CACHED
        eventually(lambda: total(cluster, "fast", "hitTokens") == len(names) * CACHED)

        eventually(lambda: total(cluster, "ram", "bytes"))
        assert cluster.change_settings({"kv.ram.enabled": False}).is_success
        eventually(lambda: total(cluster, "ram", "bytes") == total(cluster, "ram", "size") == 0)


def test_vllm_holds_no_block_or_memory_of_an_agent_that_is_killed(model, tmp_path):
    sizes = SETTINGS | {"maxModelLen": 4096, "kv": {"device": {"size": "8Mi"}}}
    prompts = [prompt_of(CACHED + 20, seed) for seed in range(6)]
    with real_vllm(model, sizes, QUICK_ARGUMENT) as url:
        workers = [p for p in psutil.Process().children(True) if p.name().startswith("VLLM::")]
        settings = ["engine=vllm", f"vllm.url={url}", "slots=4", "kv.restore=always"]
        flags = [f"--set={each}" for each in settings]

        def shared_files():
            maps = "".join(Path(f"/proc/{p.pid}/maps").read_text() for p in workers).splitlines()
            return {line.split()[4] for line in maps if "lorakeet-kv" in line}

        def held_share():
            page = httpx.get(f"{url}/metrics", trust_env=False).text
            return float(re.search(r"(?m)^vllm:kv_cache_usage_perc\S+ (\S+)", page)[1])

        def send():
            body = {"model": str(model), "prompt": random.choice(prompts), "max_tokens": 1}
            cluster.http.post(f"{cluster.url}/v1/completions", json=body)

        with Cluster(os.devnull, "--model", model, *flags) as cluster:
            scored(cluster, str(model), prompts[0])
            _, expected = scored(cluster, str(model), prompts[0])
            for _ in range(2):
                pid = cluster.agents()["default-0"]["pid"]
                (old,) = shared_files()
                with steady_load(send):
                    eventually(lambda: total(cluster, "ram", "hitTokens") > 10 * CACHED)
                    os.kill(pid, signal.SIGKILL)
                eventually(lambda: old not in shared_files())  # noqa: B023
                eventually(lambda: cluster.agents()["default-0"]["pid"] not in (None, pid), 120)  # noqa: B023
                eventually(lambda: cluster.agents()["default-0"]["ready"])
                eventually(lambda: not held_share())
            for prompt in prompts:
                scored(cluster, str(model), prompt)
            reply, scores = scored(cluster, str(model), prompts[0])
            assert (reply.cached, scores) == (CACHED, expected)
