"""Activated adapters on the built-in engine equal PEFT, and share the base model's KV."""

from dataclasses import replace

import pytest

from lorakeet_core.protocol.block_keys import RevisionId, find_activation, pack_tokens
from support.engines import run_engine
from support.models import (
    BLOCK_BYTES,
    INVOCATION,
    invoking_prompt,
    make_activated_adapter,
    random_prompt,
)
from support.reference import Reference
from support.tiers import files_in, push_down_to, tiered

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BASE_ROOT = b"slot None"
# The judges, by slot. The last one's invocation can be the very last token of a prompt.
INVOCATIONS = [INVOCATION, INVOCATION, INVOCATION[:1]]
FORMS = [
    {},
    {"rank": 8, "lora_bias": True, "target_modules": ["k_proj", "v_proj", "down_proj"]},
    {"target_modules": ["q_proj", "v_proj", "lm_head"], "save": False},
]


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("judges")
    return [
        make_activated_adapter(tiny_model, root / str(slot), slot, INVOCATIONS[slot], **form)
        for slot, form in enumerate(FORMS)
    ]


@pytest.fixture(scope="module")
def expected(tiny_model, folders, references):
    judges = {slot: Reference(tiny_model, folder) for slot, folder in enumerate(folders)}
    return judges | {None: references[None]}


def load(driver, folders):
    for slot, folder in enumerate(folders):
        driver.load(slot, folder)


def request_to(driver, slot, prompt, count=4):
    """Return a request that invokes a judge, as the agent makes it, or one to the base model."""
    if slot is None:
        return driver.request(prompt, count)
    revision = RevisionId(f"default/judge-{slot}", "1")
    activation = find_activation(revision, INVOCATIONS[slot], pack_tokens(prompt))
    assert activation
    return replace(driver.request(prompt, count, slot, BASE_ROOT, revision), activation=activation)


def check(driver, expected, *asked, count=4):
    """Run (slot, prompt) pairs at once, compare them with PEFT, and return their cached tokens."""
    results = driver.run(*(request_to(driver, slot, prompt, count) for slot, prompt in asked))
    for (slot, _), result in zip(asked, results, strict=True):
        result.assert_matches(expected[slot])
    return [result.cached for result in results]


@pytest.mark.parametrize(
    "way",
    [
        {},
        {"kernels": "torch"},
        {"overlaps": True},
        {"step_tokens": 5},
        {"step_tokens": 5, "overlaps": True, "kernels": "torch"},
    ],
    ids=str,
)
def test_the_invocation_at_every_place_in_a_block(tiny_model, folders, expected, way):
    # The prompts have one context, so a block that is wrongly shared is read by a later one.
    asked = [(at % 2, invoking_prompt(at, after=at % 3 * 9)) for at in range(35)]
    asked += [(2, [*random_prompt(at), 0]) for at in (0, 1, 15, 16, 17, 32)]
    asked += [(0, invoking_prompt(at) + invoking_prompt(9)) for at in (0, 4, 20)]
    asked += [(None, invoking_prompt(at, after=20)) for at in (0, 15, 16)]
    with run_engine(tiny_model, **way) as driver:
        assert (driver.engine.kernels == "torch") == ("kernels" in way)
        load(driver, folders)
        check(driver, expected, *asked)
        again = check(driver, expected, *asked[::3])
    assert again == [(len(prompt) - 1) // 16 * 16 for _, prompt in asked[::3]]


def test_a_later_invocation_turns_an_earlier_turn_back_into_the_base_models(
    tiny_model, folders, expected
):
    first = invoking_prompt(20, after=30)
    with run_engine(tiny_model) as driver:
        load(driver, folders)
        assert check(driver, expected, (0, first)) == [0]
        assert check(driver, expected, (0, [*first, *INVOCATION])) == [16]
        assert check(driver, expected, (None, first)) == [48]


@pytest.mark.parametrize("overlaps", [False, True])
def test_preempted_replies_keep_their_position(tiny_model, folders, expected, overlaps):
    asked = [(at % 2, invoking_prompt(at, seed=at)) for at in (13, 14, 16, 21)]
    with run_engine(tiny_model, kv_bytes=40 * BLOCK_BYTES, overlaps=overlaps) as driver:
        load(driver, folders[:2])
        check(driver, expected, *asked, count=200)
        assert driver.engine.scheduler.preemptions


def test_judges_that_come_together_compute_their_context_once(tiny_model, folders, expected):
    prompt = invoking_prompt(165)
    with run_engine(tiny_model, step_tokens=64) as driver:
        load(driver, folders)
        cached = check(driver, expected, *((slot, prompt) for slot in (0, 1, 2, None)))
    assert sorted(cached) == [0, 160, 160, 160]


@pytest.mark.parametrize("tier", ["ram", "fast"])
@pytest.mark.parametrize("slots", [(None, 0, 1), (0, None, 1)], ids=str)
def test_the_context_is_shared_through_a_tier(tiny_model, folders, expected, tmp_path, tier, slots):
    prompt = invoking_prompt(100, after=40)
    cached = []
    with tiered(tiny_model, tmp_path, [tier]) as driver:
        load(driver, folders[:2])
        for slot in (*slots, 0):
            cached += check(driver, expected, (slot, prompt))
            push_down_to(driver, tier, prompt)
        assert driver.tiers[tier].hit_tokens == sum(cached)
    assert cached == [0, 96, 96, 128]


def test_a_failed_load_of_shared_kv_is_recomputed_as_the_base_model(
    tiny_model, folders, expected, tmp_path
):
    prompt = invoking_prompt(100, after=40)
    with tiered(tiny_model, tmp_path, ["fast"]) as driver:
        load(driver, folders[:2])
        check(driver, expected, (0, prompt))
        push_down_to(driver, "fast", prompt)
        for file in files_in(tmp_path):
            data = bytearray(file.read_bytes())
            data[4096 + 2 * BLOCK_BYTES :] = bytes(len(data))[4096 + 2 * BLOCK_BYTES :]
            file.write_bytes(data)
        assert check(driver, expected, (0, prompt)) == [32]
        assert driver.tiers["fast"].faults["damaged"]
        # What the judge recomputed is right for the others too.
        assert check(driver, expected, (None, prompt)) == [96]
        assert check(driver, expected, (1, prompt)) == [96]
