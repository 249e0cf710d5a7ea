"""The built-in engine against transformers + PEFT."""

import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch

from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native.checkpoint import Checkpoint
from lorakeet_node_agent.engines.native.kernels.reference import attention
from lorakeet_node_agent.engines.native.kernels.reference.layers import ReferenceLayers
from lorakeet_node_agent.engines.native.kv_cache import allocate_blocks
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.lora_bind import bind
from lorakeet_node_agent.engines.native.model_runner import ModelRunner
from lorakeet_node_agent.engines.native.slots import PageLayout, with_own_pages
from lorakeet_node_agent.model.config import read_model_config
from lorakeet_node_agent.model.peft.adapter import read_peft
from support.engines import run_engine
from support.fake_tier_io import device_only
from support.models import BLOCK_BYTES, make_adapter, random_prompt
from support.paths import ROOT

SLOTS = {None: None, "a": 0, "b": 1, "c": 2, "d": 3}
WAYS = {
    "kernels": {"threads": 2},
    "overlapped": {"overlaps": True},
    "reference": {"kernels": "torch"},
}


def load_all(driver, adapters):
    for name, folder in adapters.items():
        driver.load(SLOTS[name], folder)
    return driver


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


@pytest.fixture
def driver(tiny_model, tiny_adapters, way):
    with run_engine(tiny_model, step_tokens=48, **way) as driver:
        assert (driver.engine.kernels == "torch") == ("kernels" in way)
        yield load_all(driver, tiny_adapters)


def test_the_test_adapters_all_change_the_reply(references):
    replies = {tuple(r.greedy(random_prompt(40), 8)) for r in references.values()}
    assert len(replies) == len(references)


@pytest.mark.parametrize("name", SLOTS)
def test_alone_cold_then_from_cached_blocks(driver, references, name):
    for length, hit in ((1, 0), (16, 0), (17, 16), (64, 48), (150, 144)):
        prompt = random_prompt(length, seed=length)
        for cached in (0, hit):
            (result,) = driver.run(driver.request(prompt, 20, SLOTS[name]))
            assert (result.cached, len(result.tokens), result.last.finish) == (cached, 20, "length")
            result.assert_matches(references[name])


def test_a_mixed_batch_cold_then_from_cached_blocks(driver, references, monkeypatch):
    # The reference kernels then attend to the long sequences alone, and to short ones in groups.
    monkeypatch.setattr(attention, "_GROUP_BYTES", 2**16)
    names = [*SLOTS, *SLOTS, "c", None]
    prompts = [random_prompt(5 + 7 * index**2 % 400, seed=index) for index in range(len(names))]
    for warm in (False, True):
        results = driver.run(
            *(driver.request(p, 60, SLOTS[name]) for p, name in zip(prompts, names, strict=True))
        )
        for name, result in zip(names, results, strict=True):
            result.assert_matches(references[name])
            assert result.cached == warm * ((len(result.prompt) - 1) // 16 * 16)
    assert any(set(batch) == set(SLOTS.values()) for batch in driver.batches)
    assert len(driver.batches) < 2 * len(names) * 60 / 5, "requests share their forward passes"


def test_generated_tokens_are_reused(driver, references):
    (first,) = driver.run(driver.request(random_prompt(10), 60, 0))
    (second,) = driver.run(driver.request(first.prompt + first.tokens + [5, 6], 8, 0))
    assert second.cached == 64
    second.assert_matches(references["a"])


def test_a_burst_runs_a_shared_prefix_once(driver, references):
    shared = random_prompt(200)
    results = driver.run(*(driver.request([*shared, tail], 4, 0) for tail in range(5)))
    assert [result.cached for result in results] == [0, 192, 192, 192, 192]
    results[-1].assert_matches(references["a"])


def test_preemption_changes_no_reply(tiny_model, tiny_adapters, references, way):
    with run_engine(tiny_model, kv_bytes=12 * BLOCK_BYTES, **way) as driver:
        load_all(driver, tiny_adapters)
        assert driver.engine.info.max_model_len == 192
        results = driver.run(*(driver.request(random_prompt(20), 150, s) for s in SLOTS.values()))
        assert driver.engine.scheduler.preemptions > 0
        assert driver.engine.scheduler.allocator.available == 12
    for name, result in zip(SLOTS, results, strict=True):
        assert (len(result.tokens), result.cached) == (150, 0)
        result.assert_matches(references[name])


def test_abort_ends_one_request_and_frees_its_blocks(driver, references):
    doomed = driver.request(random_prompt(30), 16000, 0)
    aborted = driver.submit(doomed)
    other = driver.submit(driver.request([7], 200, 1))
    driver.until(lambda: aborted.tokens)
    for _ in range(2):
        driver.engine.abort(doomed.id)
    driver.until(lambda: aborted.last and other.last)
    assert aborted.last.finish == "abort"
    other.assert_matches(references["b"])
    allocator = driver.engine.scheduler.allocator
    assert allocator.available == allocator.count


def test_a_stop_token_ends_the_reply(driver, references):
    expected = references[None].greedy([9, 8, 7], 10)
    (result,) = driver.run(driver.request([9, 8, 7], 10, stop_tokens=(expected[4],)))
    assert result.tokens == expected[: expected.index(expected[4]) + 1]
    assert result.last.finish == "stop"


def test_a_seeded_reply_depends_only_on_seed_and_position(driver):
    def request(prompt, count, seed=7):
        return driver.request(prompt, count, 0, temperature=1.0, top_p=0.9, top_k=50, seed=seed)

    prompt = random_prompt(40)
    (alone,) = driver.run(request(prompt, 40))
    other_seed, in_batch, continued = driver.run(
        request(prompt, 40, seed=8), request(prompt, 40), request(prompt + alone.tokens[:15], 25)
    )
    assert in_batch.tokens == alone.tokens != other_seed.tokens
    assert continued.tokens == alone.tokens[15:]


def test_a_slot_keeps_nothing_of_its_last_adapter(driver, tiny_adapters, references):
    driver.run(driver.request(random_prompt(20), 2, SLOTS["c"], root=b"before"))
    driver.load(SLOTS["c"], tiny_adapters["d"])
    (result,) = driver.run(driver.request(random_prompt(20), 8, SLOTS["c"]))
    result.assert_matches(references["d"])


def test_a_load_that_hangs_stalls_no_request(driver, tiny_adapters, references):
    entered = threading.Event()
    release = threading.Event()

    def hang(*_):
        entered.set()
        release.wait()

    with mock.patch.object(driver.engine.runner.slots, "load", hang):
        loading = threading.Thread(target=driver.load, args=(1, tiny_adapters["c"]))
        loading.start()
        try:
            assert entered.wait(60)
            (result,) = driver.run(driver.request([3, 4], 20, 0))
        finally:
            release.set()
            loading.join()
    result.assert_matches(references["a"])


def test_a_block_copies_out_and_in_as_one_piece(driver, references):
    prompt = random_prompt(33)
    driver.run(driver.request(prompt, 1))
    blocks = driver.engine.runner.blocks
    assert blocks[1].is_contiguous() and blocks[1].nbytes == BLOCK_BYTES
    saved = blocks[1].clone()
    blocks[1].zero_()
    with pytest.raises(AssertionError):
        driver.run(driver.request(prompt, 4))[0].assert_matches(references[None])
    blocks[1].copy_(saved)
    driver.run(driver.request(prompt, 4))[0].assert_matches(references[None])


def test_an_overflowing_adapter_fails_alone(tiny_model, tiny_adapters, references, tmp_path, way):
    wild = make_adapter(tiny_model, tmp_path, seed=0, strength=5e36)
    with run_engine(tiny_model, kv_bytes=8 * BLOCK_BYTES, **way) as driver:
        driver.load(0, wild)
        driver.load(1, tiny_adapters["b"])
        driver.engine.runner.blocks.fill_(torch.nan)
        bad, *good = driver.run(
            driver.request(random_prompt(40), 30, 0),
            driver.request([5], 30, 1),
            driver.request(random_prompt(21), 30, 1),
        )
    assert "not finite" in bad.last.failure.message
    for result in good:
        result.assert_matches(references["b"])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_half_width_stays_near_the_reference(tiny_model, tiny_adapters, references, dtype, kernels):
    with run_engine(tiny_model, dtype=dtype, kernels=kernels) as driver:
        assert (driver.engine.kernels == "torch") == (kernels == "torch")
        driver.load(0, tiny_adapters["a"])
        (result,) = driver.run(driver.request(random_prompt(40), 6, 0))
    errors = {
        name: (torch.stack(result.logits) - references[name].logits(result.prompt, result.tokens))
        .abs()
        .mean()
        for name in ("a", None)
    }
    assert errors["a"] < errors[None] / 8


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_step_keeps_every_tensor_on_its_device(tiny_model, tmp_path):
    """The meta device, like CUDA, refuses arithmetic with CPU tensors."""
    options = {"use_dora": True, "modules_to_save": ["norm"], "vocab_size": 390}
    make_adapter(
        tiny_model, tmp_path, 0, target_modules=["v_proj", "embed_tokens", "lm_head"], **options
    )
    config = read_model_config(tiny_model)
    place = (torch.bfloat16, torch.device("meta"))
    model = Llama(config, Checkpoint(tiny_model, *place))
    layout = PageLayout.around(config, 1024)
    slots = with_own_pages(layout, 1, 4, layout.most_pages(4), *place)
    parts = model, allocate_blocks(config, 16, *place), slots
    runner = ModelRunner(*parts, ReferenceLayers(*parts))
    on_cpu = Llama(config, Checkpoint(tiny_model, torch.bfloat16, torch.device("cpu")))
    runner.slots.load(0, bind(read_peft(tmp_path, config, 4, torch.bfloat16), on_cpu))
    scheduler = device_only(16, step_tokens=20)
    for index, length in enumerate((3, 5, 40)):
        scheduler.add(EngineRequest(str(index), [index] * length, SamplingParams(9), b"", 0))
    for _ in range(2):
        chunks = scheduler.schedule()
        tokens = torch.zeros(sum(chunk.size for chunk in chunks), dtype=torch.long, device="meta")
        (logits,) = runner.forward(tokens, chunks)
        assert (logits.device.type, *logits.shape) == ("meta", 2, 390)
        for chunk in chunks:
            scheduler.commit(chunk)
            if chunk.samples:
                scheduler.extend(chunk.sequence, 1)


def test_engine_and_pool_import_without_the_web_stack():
    script = """
import sys
sys.modules.update(dict.fromkeys(["aiohttp", "fastapi", "pydantic", "redis", "transformers"]))
import lorakeet_node_agent.engines.native.engine, lorakeet_node_agent.adapters.pool
import support.fake_tier_io
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests").returncode == 0
