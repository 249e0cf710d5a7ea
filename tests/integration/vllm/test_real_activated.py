"""Activated adapters and `auto` sizes on real vLLM. Only `make test-vllm` collects these."""

import asyncio
import os
import subprocess

import pytest

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.protocol.generate import LogitsParams
from lorakeet_node_agent.engines.vllm import trials
from lorakeet_node_agent.engines.vllm.connector_folder import install_connector
from support.cluster import Cluster, adapter_yaml
from support.models import INVOCATION
from support.paths import ROOT
from support.vllm.activated import JUDGES, assert_scores_match, invoking, judge, load_judges
from support.vllm.driver import DEVICE_SIZE, SETTINGS, attached_to, driving
from support.vllm.models import prompt_of
from support.vllm.server import ONE_THREAD, PYTHON, QUICK_ARGUMENT, QUICK_ENVIRONMENT, real_vllm
from support.vllm.tiers import Rig

EXAMPLES = ROOT / "examples/lorakeet_examples"
SCORED = LogitsParams(logprobs=2)
# The GPUs' model runner cannot run here, but the part of it that the plugin wraps can.
SECOND_RUNNER = """
from types import SimpleNamespace as Fields
import numpy
from vllm.lora.request import LoRARequest
from vllm.plugins import load_general_plugins
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu.lora_utils import LoraState
from vllm.v1.worker.worker_base import WorkerWrapperBase

load_general_plugins()
state = LoraState(4)
step = SchedulerOutput.make_empty()
for index, (name, extra) in enumerate({"on": {"lorakeet_activation": [18]}, "plain": None}.items()):
    lora = LoRARequest(name, index + 1, name)
    state.add_request(name, index, lora)
    sampling = Fields(extra_args=extra)
    step.scheduled_new_reqs.append(NewRequestData(name, [], [], sampling, None, (), 16, lora))
worker = Fields(_apply_mm_cache=id, worker=Fields(execute_model=id))
WorkerWrapperBase.execute_model(worker, step)
_, tokens, _ = state.make_lora_inputs(["plain", "on"], numpy.array([1, 0]), numpy.array([2, 4]))
print(*tokens)
"""
# So can the tables that the GPUs' kernels read, whose package needs Triton only for the kernels.
KERNEL_TABLES = """
import runpy
from types import SimpleNamespace as Fields
import vllm
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper import punica_gpu
from vllm.plugins import load_general_plugins

load_general_plugins()
file = f"{vllm.__path__[0]}/lora/ops/triton_ops/lora_kernel_metadata.py"
punica_gpu.LoRAKernelMeta = runpy.run_path(file)["LoRAKernelMeta"]
config = Fields(max_loras=2, specialize_active_lora=False)
wrapper = punica_gpu.PunicaWrapperGPU(3, 1, "cpu", lora_config=config)
for tokens in (0, 7, 7), (0, 0, 0):
    wrapper.update_metadata(LoRAMapping(tokens, (7,)), [None, 7], 3, 100)
    print(*wrapper.token_mapping_meta.token_lora_mapping.tolist())
"""


@pytest.fixture(scope="module", params=["with the connector", "with no tiers, in small steps"])
def rig(request, model, tmp_path_factory):
    is_plain = "no tiers" in request.param
    more = ["--max-num-batched-tokens=50"] if is_plain else []
    without = ("--kv-transfer-config",) if is_plain else ()
    with real_vllm(model, SETTINGS | DEVICE_SIZE, QUICK_ARGUMENT, *more, without=without) as url:
        yield Rig(model, tmp_path_factory.mktemp("activated"), url)


async def test_the_invocation_may_be_anywhere_in_a_block(rig, adapters, reference):
    async with driving(rig.model, rig.folder, attached_to(rig.url)) as driver:
        await load_judges(driver, adapters)
        for position in (*range(128, 257), 0, 1, 15, 16, 126, 127):
            name = JUDGES[position % 2]
            prompt = invoking(position, after=position % 3)
            reply = await judge(driver, name, prompt, "anywhere")
            assert_scores_match(reply, prompt, reference(name))
            assert reply.last.cached_tokens == (128 if position > 128 else 0)
        prompt = invoking(300)
        base = await driver.run(prompt, 2, root="anywhere", logits_params=SCORED)
        assert base.last.cached_tokens == 256
        assert_scores_match(base, prompt, reference(None))


async def test_a_full_batch_of_every_kind_is_right_though_vllm_preempts(rig, adapters, reference):
    async def run(seed):
        prompt = invoking(330 + 3 * seed, after=45 - 3 * seed, seed=2 * seed)
        name = [*JUDGES, *JUDGES, "a", None][seed % 6]
        if name in JUDGES:
            return name, prompt, await judge(driver, name, prompt, "full", 40)
        root = name or "full"
        return name, prompt, await driver.run(prompt, 40, name and 2, root, logits_params=SCORED)

    async with driving(rig.model, rig.folder, attached_to(rig.url)) as driver:
        await load_judges(driver, adapters)
        await driver.load(2, adapters["a"])
        before = rig.metric("vllm:num_preemptions_total")
        for name, prompt, reply in await asyncio.gather(*map(run, range(12))):
            assert_scores_match(reply, prompt, reference(name))
        assert rig.metric("vllm:num_preemptions_total") > before
        # Each of these is two runs of tokens, and together they fill vLLM's 8 places.
        prompts = [invoking(2, seed=seed) for seed in range(24)]
        replies = await asyncio.gather(*(judge(driver, "judge", p, "short", 1) for p in prompts))
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_scores_match(reply, prompt, reference("judge"))


async def test_a_vllm_without_the_plugin_refuses_them_by_name(model, adapters, tmp_path):
    env = ONE_THREAD | QUICK_ENVIRONMENT | {"VLLM_PLUGINS": ""}
    with real_vllm(model, SETTINGS | DEVICE_SIZE, QUICK_ARGUMENT, env=env) as url:
        async with driving(model, tmp_path, attached_to(url)) as driver:
            await driver.load(0, adapters["a"])
            with pytest.raises(AdapterRefused, match=r"alora_invocation_tokens.*needs the plugin"):
                await driver.engine.read_adapter(adapters["judge"])


async def test_a_real_model_passes_the_trial_by_far_more_than_rounding(
    smollm, tmp_path, monkeypatch
):
    # In bfloat16, one step of a logit is 0.125.
    monkeypatch.setattr(trials, "_LEAST_EFFECT", 2.0)
    settings = {"dtype": "bfloat16", "kv": {"device": {"size": "64Mi"}}}
    with real_vllm(smollm, SETTINGS | settings, QUICK_ARGUMENT, "--block-size=32") as url:
        async with driving(smollm, tmp_path, attached_to(url)) as driver:
            assert (await driver.engine.read_adapter(EXAMPLES / "mood")).invocation


def printed_by(script, folder):
    install_connector(folder)
    env = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.check_output([PYTHON, "-c", script], env=env, text=True).splitlines()


def test_the_gpus_model_runner_gets_the_same_mask(tmp_path_factory):
    assert printed_by(SECOND_RUNNER, tmp_path_factory.mktemp("v"))[-1] == "2 2 0 0 1 1"


def test_the_gpus_kernels_see_no_earlier_adapter_in_a_step_that_is_all_masked(tmp_path_factory):
    assert printed_by(KERNEL_TABLES, tmp_path_factory.mktemp("v"))[-2:] == ["-1 1 1", "-1 -1 -1"]


async def test_auto_gives_a_launched_vllm_the_slots_that_fit(model, adapters, tmp_path):
    # A slot has rank 16 in float32, on two layers, the embedding and the head.
    slot = 16 * 4 * (2 * (2 * 256 + 2 * 192 + 3 * 224) + 2 * 388)
    settings = DEVICE_SIZE | {"engine": "vllm", "slots": "auto", "maxSeqs": "auto"}
    settings |= {"vllm": {"python": PYTHON, "extraArgs": [QUICK_ARGUMENT]}}
    settings |= {"adapters": {"deviceSize": int(20.5 * slot)}}
    async with driving(model, tmp_path, settings) as driver:
        info = driver.engine.info
        assert (info.adapter_memory.room.slots, info.max_seqs) == (20, 32)
        assert info.adapter_memory.room.bytes == 20 * slot


def test_a_cluster_with_the_defaults_finds_the_last_invocation_or_none(
    model, adapters, reference, tmp_path
):
    (file := tmp_path / "adapters.yaml").write_text(
        "---\n".join(adapter_yaml(name, adapters[name], replicas=2) for name in JUDGES)
    )
    settings = ["engine=vllm", f"vllm.python={PYTHON}", f"vllm.extraArgs=[{QUICK_ARGUMENT}]"]
    flags = [f"--set={each}" for each in (*settings, "kv.device.size=64Mi")]
    once = invoking(3000, after=5)
    prompts = [once, [*once, *prompt_of(200), *INVOCATION], once[:3000]]

    def check(name, prompt):
        reply = cluster.complete(name, prompt, 3, logprobs=0)
        tokens = reference(name).greedy(prompt, 3)
        rows = reference(name).logits(prompt, tokens).log_softmax(-1)
        expected = [float(row[token]) for row, token in zip(rows, tokens, strict=True)]
        assert reply.logprobs["token_logprobs"] == pytest.approx(expected, abs=1e-3)
        return reply

    with Cluster(file, "--model", model, "--agents=2", *flags, env=QUICK_ENVIRONMENT) as cluster:
        first = check("judge", once)
        for prompt in prompts:
            reply = check("critic", prompt)
            assert (reply.agent, reply.cached) == (first.agent, 2944)
