"""The promises, on real vLLM through `lorakeet up`. Only `make test-vllm` collects these."""

import contextlib
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from lorakeet_core.protocol.digests import revision_digest
from support.cluster import Cluster, adapter_yaml, eventually, failure, has_ended, key_yaml
from support.ports import free_port
from support.reference import Reference
from support.vllm.driver import SETTINGS
from support.vllm.models import make_adapter, prompt_of
from support.vllm.server import PYTHON, QUICK_ARGUMENT, QUICK_ENVIRONMENT, real_vllm

PROMPT = prompt_of(300)
SIZES = SETTINGS | {"maxModelLen": 1024, "kv": {"device": {"size": "64Mi"}}}
LAUNCHED = ["engine=vllm", f"vllm.python={PYTHON}", "slots=4", "kv.device.size=64Mi"]


def flags(*settings):
    return [f"--set={setting}" for setting in settings]


def vllm_processes(agent):
    return [p for p in psutil.Process(agent["pid"]).children(recursive=True) if is_vllm(p)]


def is_vllm(process):
    return "vllm" in " ".join(process.cmdline()).lower()


@pytest.fixture(scope="module")
def folder(adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    shutil.copytree(adapters["a"], folder / "changing")
    (folder / "changing.yaml").write_text(adapter_yaml("changing", folder / "changing", "1"))
    (folder / "pin.yaml").write_text(adapter_yaml("pin", adapters["a"], pinned=True, replicas=2))
    return folder


@pytest.fixture(scope="module")
def launched(model, folder):
    settings = flags(*LAUNCHED, f"vllm.extraArgs=[{QUICK_ARGUMENT}]")
    with Cluster(
        folder, "--model", model, "--agents=2", *settings, env=QUICK_ENVIRONMENT
    ) as cluster:
        yield cluster


def test_new_weights_under_an_old_name_answer_at_once(launched, folder, adapters, reference):
    old, new = (reference(name).text(PROMPT, 8) for name in "ab")
    before = [launched.complete("changing", PROMPT) for _ in range(2)]
    assert [(reply.text, reply.cached) for reply in before] == [(old, 0), (old, 256)]
    shutil.copytree(adapters["b"], folder / "changing", dirs_exist_ok=True)
    (folder / "changing.yaml").write_text(adapter_yaml("changing", folder / "changing", "2"))
    launched.wait_ready("changing", after=before[0].revision)
    after = launched.complete("changing", PROMPT)
    assert (after.text, after.cached) == (new, 0) and new != old


def test_an_adapters_generation_config_fills_in_a_request(
    launched, folder, model, adapters, reference, tmp_path
):
    source = shutil.copytree(adapters["b"], tmp_path / "penalised")
    (source / "generation_config.json").write_text('{"do_sample": false, "repetition_penalty": 2}')
    (folder / "penalised.yaml").write_text(adapter_yaml("penalised", source))
    launched.wait_ready("penalised")
    reply = launched.client.completions.create(model="penalised", prompt=PROMPT, max_tokens=8)
    (folder / "penalised.yaml").unlink()
    penalised = Reference(model, source)
    penalised.model.generation_config.repetition_penalty = 2.0
    expected = penalised.text(PROMPT, 8, ignore_eos=False)
    assert reply.choices[0].text == expected != reference("b").text(PROMPT, 8, ignore_eos=False)


def test_a_second_turn_goes_to_its_holder_with_the_predicted_hit(launched, reference):
    prompts = [prompt_of(200 + 30 * seed, seed) for seed in range(1, 9)]
    with ThreadPoolExecutor(len(prompts)) as threads:
        firsts = list(threads.map(lambda prompt: launched.complete("pin", prompt, 40), prompts))
    assert len({first.agent for first in firsts}) == 2
    for prompt, first in zip(prompts, firsts, strict=True):
        # The reply's blocks count too, and only vLLM's events tell the router of those.
        turn = [*prompt, *reference("a").greedy(prompt, 40), *prompt_of(50)]
        second = launched.complete("pin", turn)
        assert second.agent == first.agent
        assert second.cached == launched.predicted_hits(second) == (len(prompt) + 39) // 128 * 128
        assert second.text == reference("a").text(turn, 8)
    assert launched.complete("pin", prompts[0], cache_salt="another").cached == 0


def test_a_greedy_reply_outlives_its_vllm_and_the_pins_come_back(launched, reference):
    with launched.stream("pin", PROMPT, 600) as (pieces, headers):
        text = next(pieces)
        name = headers["x-lorakeet-agent"]
        agent = launched.agents()[name]
        old = vllm_processes(agent)
        old[-1].kill()
        text += "".join(pieces)
    assert text == reference("a").text(PROMPT, 600)
    assert launched.metric("failovers_total") == 1
    eventually(lambda: not launched.agents()[name]["ready"])
    eventually(lambda: launched.agents()[name]["pinned"] == ["default/pin"], 300)
    assert launched.agents()[name]["tiers"]["device"]["bytes"] == 0
    assert all(map(has_ended, old))


def test_vllm_listens_only_on_loopback_and_does_not_outlive_a_kill(launched):
    processes = [p for agent in launched.agents().values() for p in vllm_processes(agent)]
    sockets = [s for p in processes for s in p.net_connections() if s.status == psutil.CONN_LISTEN]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    launched.stop(signal.SIGKILL)
    eventually(lambda: all(map(has_ended, processes)))


def test_a_pin_survives_50_adapters_and_a_restart_of_vllm(model, adapters, reference, tmp_path):
    others = {f"n{n}": make_adapter(model, tmp_path / f"n{n}", 100 + n) for n in range(50)}
    manifests = [adapter_yaml(name, path) for name, path in others.items()]
    manifests.append(adapter_yaml("pin", adapters["a"], pinned=True))
    (file := tmp_path / "adapters.yaml").write_text("---\n".join(manifests))
    port = free_port()
    prompt = prompt_of(30)
    state = tmp_path / "state"
    pinned, swapped = (reference(name).text(prompt, 8) for name in "ab")
    with contextlib.ExitStack() as server:
        url = server.enter_context(real_vllm(model, SIZES, QUICK_ARGUMENT, port=port))
        settings = flags("engine=vllm", f"vllm.url={url}", "slots=4")
        with Cluster(file, "--model", model, "--state-dir", state, *settings) as cluster:
            # If vLLM pushes the pin out, it reads these files again, and the reply shows it.
            name = "lorakeet-" + revision_digest(adapters["a"]).replace(":", "-")
            copy = state / "agents/default-0/vllm" / name
            shutil.copy(adapters["b"] / "adapter_model.safetensors", copy)
            with ThreadPoolExecutor(6) as threads:
                texts = list(threads.map(lambda n: cluster.complete(n, prompt).text, others))
            assert texts == [Reference(model, path).text(prompt, 8) for path in others.values()]
            assert cluster.complete("pin", prompt).text == pinned
            assert cluster.agents_metric("adapter_loads_total") == 51 + len(others)  # Trials.

            # Without the agent's care, four loads are enough.
            for name in list(others)[:4]:
                body = {"lora_name": name, "lora_path": str(others[name])}
                httpx.post(f"{url}/v1/load_lora_adapter", json=body, trust_env=False)
            assert cluster.complete("pin", prompt).text == swapped != pinned

            server.close()
            eventually(lambda: not cluster.agents()["default-0"]["ready"])
            server.enter_context(real_vllm(model, SIZES, QUICK_ARGUMENT, port=port))
            eventually(lambda: cluster.agents()["default-0"]["pinned"] == ["default/pin"], 120)
            assert cluster.complete("pin", prompt).text == pinned


def test_a_tenant_that_fills_vllm_gives_way_and_its_replies_go_on(
    model, adapters, reference, tmp_path
):
    manifests = [key_yaml(f"{tenant}/keys", key=tenant) for tenant in ("greedy", "other")]
    manifests += [adapter_yaml(f"greedy/{name}", adapters[name]) for name in "ab"]
    manifests.append(adapter_yaml("other/own", adapters["rslora"]))
    (file := tmp_path / "all.yaml").write_text("---\n".join(manifests))
    settings = flags(*LAUNCHED, "slots=2", "maxSeqs=4", f"vllm.extraArgs=[{QUICK_ARGUMENT}]")
    prompt = prompt_of(30)

    def ask(tenant, name, count, **options):
        headers = {"Authorization": f"Bearer {tenant}"}
        return cluster.complete(name, prompt, count, headers, **options)

    def beside_four_long_replies(**options):
        long = [threads.submit(ask, "greedy", name, 1500, **options) for name in "aabb"]
        tokens = cluster.agents_metric("output_tokens_total")
        eventually(lambda: cluster.agents_metric("output_tokens_total") > tokens + 200)
        reply = ask("other", "own", 8)
        assert not any(each.done() for each in long), cluster.output
        assert reply.text == reference("rslora").text(prompt, 8)
        return [each.result() for each in long]

    with (
        Cluster(file, "--model", model, *settings, env=QUICK_ENVIRONMENT) as cluster,
        ThreadPoolExecutor(4) as threads,
    ):
        replies = beside_four_long_replies(logprobs=0, cache_salt="first")
        pauses = cluster.agents_metric("pauses_total")
        assert pauses >= 2
        texts = {name: reference(name).text(prompt, 1500) for name in "ab"}
        assert [reply.text for reply in replies] == [texts[name] for name in "aabb"]
        assert {(r.cached, r.usage["completion_tokens"]) for r in replies} == {(0, 1500)}
        # vLLM cannot take these up again, so they leave a slot and a seat free.
        beside_four_long_replies(presence_penalty=0.5)
        assert cluster.agents_metric("pauses_total") == pauses


def test_vllms_own_reason_for_not_starting_is_shown(model):
    settings = flags(*LAUNCHED, "vllm.extraArgs=[--no-such-flag]")
    result = failure("up", os.devnull, "--port=0", "--admin-port=0", "--model", model, *settings)
    assert "unrecognized arguments: --no-such-flag" in result
