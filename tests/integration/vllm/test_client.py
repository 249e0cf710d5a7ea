"""What the agent makes of a vLLM that is set up wrongly, loses events or goes away."""

import re
import shutil
from dataclasses import replace

import pytest

from lorakeet_connector.messages import ACTIVATION
from lorakeet_core.errors import AdapterRefused, BadRequest, EngineLost, SetupError, Unavailable
from lorakeet_core.protocol.block_keys import block_keys
from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.protocol.generate import Grammar, LogitsParams, SamplingParams
from lorakeet_node_agent.engines.vllm import engine, trials
from lorakeet_node_agent.engines.vllm.bans import check_bans
from lorakeet_node_agent.engines.vllm.client import can_resume, check_sampling
from support.ports import free_port
from support.vllm.driver import DEVICE_SIZE, attached_to, driving, root_of
from support.vllm.models import prompt_of
from support.vllm.tapes import Player, taped_vllm
from support.waiting import until

# The contract's tape has these.
PROMPTS = [prompt_of(400, seed) for seed in (10, 11)]
FIRST_KEYS = [block_keys(root_of("root"), prompt)[0] for prompt in PROMPTS]


@pytest.fixture
def player(model, monkeypatch):
    monkeypatch.setattr(engine, "HEALTH_SECONDS", 0.02)
    with Player("contract", model) as player:
        yield player


async def refusal(model, state_dir, settings):
    with pytest.raises(SetupError) as caught:
        async with driving(model, state_dir, settings):
            pass
    return str(caught.value)


def replacing(old, new):
    return lambda status, text: (status, re.sub(old, new, text))


@pytest.mark.taped
async def test_every_missing_flag_is_named_at_once(model, tmp_path):
    without = "--enable-", "--kv-events", "VLLM_ALLOW"
    with taped_vllm(
        "bare",
        model,
        {"maxModelLen": 256} | DEVICE_SIZE,
        "--no-enable-prefix-caching",
        without=without,
    ) as url:
        message = await refusal(model, tmp_path, attached_to(url))
    assert message.partition("start it with ")[2].split("; ") == [
        "--max-model-len=512 (or set maxModelLen=256)",
        "--kv-events-config with enable_kv_cache_events and an endpoint",
        "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
        "--enable-prompt-tokens-details",
        "--enable-prefix-caching",
    ]


@pytest.mark.parametrize(
    ("path", "change", "cause"),
    [
        ("/version", replacing(r"0\.\d+\.\d+", "0.20.2"), "version '0.20.2', and 0.32 or newer"),
        ("/version", lambda *_: (404, "<html>"), "it is some other server"),
        ("/version", lambda *_: (200, "<html>"), "its answers are not those of vLLM"),
        ("/v1/models", lambda *_: (401, '{"error": "Unauthorized"}'), "it has an API key"),
        ("/v1/models", replacing('"root":"', '"root":"org/other","_":"'), "it serves 'org/other'"),
        ("/kv_event_sources", lambda *_: (404, ""), "set vllm.eventsUrl"),
        ("/kv_event_sources", replacing('{"0":', '{"1":{},"0":'), "it is data parallel"),
        ("/kv_event_sources", replacing("/events", "/elsewhere"), "no KV events come"),
        ("/metrics", replacing('max_lora="4"', 'max_lora="1"'), "--max-loras=4 (or set slots=1)"),
        ("/metrics", lambda *_: (200, ""), "no --disable-log-stats"),
        (
            "/v1/load_lora_adapter",
            lambda *_: (404, '{"error": {"message": "No adapter found"}}'),
            "choose a --state-dir that it shares",
        ),
    ],
)
async def test_an_unfit_server_is_named_at_start(
    player, model, tmp_path, monkeypatch, path, change, cause
):
    if cause == "no KV events come":
        monkeypatch.setattr(trials, "EVENT_SECONDS", 0.05)
    player.overrides[path] = change
    assert cause in await refusal(model, tmp_path, attached_to(player.url))


async def test_auto_takes_the_slots_that_an_attached_server_has(player, model, adapters, tmp_path):
    auto = attached_to(player.url) | {"slots": "auto", "maxSeqs": "auto"}
    async with driving(model, tmp_path, auto) as driver:
        info = driver.engine.info
        footprint = (await driver.engine.read_adapter(adapters["one-module"])).footprint
    room = info.adapter_memory.room
    assert (room.slots, room.bytes, info.max_seqs) == (4, 4 * footprint.bytes, 32)
    cause = await refusal(model, tmp_path, auto | {"maxPinned": 4})
    assert "--max-loras=5 (or set maxPinned=3)" in cause


@pytest.mark.parametrize(
    ("salt", "position", "cause"), [("never", 128, "before its"), ("last", 129, "did not apply")]
)
async def test_activated_adapters_are_refused_if_vllm_misplaces_the_position(
    player, model, adapters, tmp_path, monkeypatch, salt, position, cause
):
    """The trial's request for one position gets the answer that was recorded for the other."""
    whole_reply = trials.whole_reply
    other = {"never": "last", "last": "never"}[salt]

    async def misplacing(client, body):
        if "vllm_xargs" in body and salt in body["cache_salt"]:
            body["vllm_xargs"][ACTIVATION][0] = position
            body["cache_salt"] = body["cache_salt"].replace(salt, other)
        return await whole_reply(client, body)

    monkeypatch.setattr(trials, "whole_reply", misplacing)
    async with driving(model, tmp_path, attached_to(player.url)) as driver:
        await driver.engine.read_adapter(adapters["a"])
        with pytest.raises(AdapterRefused, match=f"alora_invocation_tokens.*{cause}"):
            await driver.engine.read_adapter(adapters["judge"])


async def test_a_vllm_that_fails_an_activated_request_still_serves_plain_adapters(
    player, model, adapters, tmp_path, monkeypatch
):
    monkeypatch.setattr(trials, "activation_fields", lambda _: {"vllm_xargs": "not on the tape"})
    async with driving(model, tmp_path, attached_to(player.url)) as driver:
        await driver.engine.read_adapter(adapters["a"])
        with pytest.raises(AdapterRefused, match=r"alora_invocation_tokens.*answered 418"):
            await driver.engine.read_adapter(adapters["judge"])


async def test_an_adapter_that_favours_other_tokens_by_as_much_passes_the_trial(
    player, model, adapters, tmp_path, monkeypatch
):
    whole_reply = trials.whole_reply

    async def equally_sure(client, body):
        outputs = await whole_reply(client, body)
        if len(body["prompt"]) != 129 or "logprobs" not in body:
            return outputs
        (scores,) = outputs[0].logprobs
        top = tuple((token, -1.0 - place) for place, (token, _) in enumerate(scores.top))
        return [replace(outputs[0], logprobs=(replace(scores, top=top),))]

    monkeypatch.setattr(trials, "whole_reply", equally_sure)
    async with driving(model, tmp_path, attached_to(player.url)) as driver:
        assert (await driver.engine.read_adapter(adapters["judge"])).invocation


async def test_another_model_in_a_folder_of_the_same_name_is_named(player, model, tmp_path):
    other = shutil.copytree(model, tmp_path / model.name)
    (other / "tokenizer.json").write_text("{}")
    player.overrides["/v1/models"] = replacing(re.escape(str(model)), str(other))
    assert "it serves" in await refusal(model, tmp_path, attached_to(player.url))


async def test_a_server_that_is_not_there_is_named_at_once(model, tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    assert f"{url} cannot be used: no connection" in await refusal(
        model, tmp_path, attached_to(url)
    )


@pytest.mark.parametrize("is_bound_by_vllm", [True, False])
async def test_events_come_over_tcp_whichever_side_binds(player, model, tmp_path, is_bound_by_vllm):
    address = f"tcp://127.0.0.1:{free_port()}"
    player.call(player.publish_at(address, binds=is_bound_by_vllm))
    player.overrides["/kv_event_sources"] = lambda *_: (404, "")
    async with driving(model, tmp_path, attached_to(player.url, eventsUrl=address)) as driver:
        await driver.run(PROMPTS[0], 1)
        await until(lambda: FIRST_KEYS[0] in driver.blocks[DEVICE])


@pytest.mark.parametrize("can_replay", [True, False])
async def test_a_gap_is_replayed_or_else_clears_the_index(player, model, tmp_path, can_replay):
    async with driving(model, tmp_path, attached_to(player.url)) as driver:
        await driver.run(PROMPTS[0], 1)
        await until(lambda: FIRST_KEYS[0] in driver.blocks[DEVICE])
        player.withholds = 1
        player.replays_from = 0 if can_replay else len(player.batches) + 1
        await driver.run(PROMPTS[1], 1)
        player.call(player.publish([0.0, [], 0]))
        if can_replay:
            await until(lambda: driver.blocks[DEVICE] >= set(FIRST_KEYS))
        else:
            await until(lambda: not driver.blocks[DEVICE])
            await driver.run(PROMPTS[1], 1)
            await until(lambda: FIRST_KEYS[1] in driver.blocks[DEVICE])


@pytest.mark.parametrize("how", ["dies", "is unhealthy", "restarts", "forgets", "hangs"])
async def test_a_lost_vllm_ends_the_engine(player, model, tmp_path, monkeypatch, how):
    async with driving(model, tmp_path, attached_to(player.url)) as driver:
        if how == "dies":
            reply = driver.submit(prompt_of(20), 490)
            await until(lambda: reply.tokens)
            player.call(player.server.cleanup())
            await until(lambda: reply.last)
            assert reply.last.failure.code == "agent_lost"
        elif how == "is unhealthy":
            player.overrides["/health"] = lambda *_: (503, "")
        elif how == "restarts":
            player.batches.clear()
            player.call(player.publish([0.0, [], 0]))
        elif how == "forgets":
            player.overrides["/v1/completions"] = lambda *_: (404, '{"error": {"message": "no"}}')
            driver.submit(PROMPTS[0], 1)
        else:
            monkeypatch.setattr(engine, "STALL_SECONDS", 0.1)
            driver.submit(prompt_of(20), 490)
        await until(lambda: driver.crashes)
        assert isinstance(driver.crashes[0], EngineLost)


@pytest.mark.parametrize(
    ("logits_params", "stops", "error", "cause"),
    [
        (LogitsParams(tuple((token, 1.0) for token in range(1025))), 1, BadRequest, "logit_bias"),
        (LogitsParams(min_tokens=1), 101, BadRequest, "stop_token_ids"),
        (LogitsParams(min_tokens=1, grammar=Grammar("", (1,))), 1, BadRequest, "with a schema"),
        (LogitsParams(continued=1, grammar=Grammar("", (1,))), 1, Unavailable, "half a reply"),
        (LogitsParams(continued=1, presence_penalty=1.0), 1, Unavailable, "half a reply"),
    ],
)
def test_what_vllm_would_get_wrong_is_refused(logits_params, stops, error, cause):
    with pytest.raises(error, match=cause):
        check_sampling(
            SamplingParams(9, stop_tokens=tuple(range(stops)), logits_params=logits_params)
        )


@pytest.mark.parametrize(
    ("bans", "error", "cause"),
    [
        ({"allowed_tokens": tuple(range(1025))}, BadRequest, "allowed_token_ids: .* vLLM"),
        ({"bad_sequences": ((4,),) * 129}, BadRequest, "at most 128 spellings"),
        ({"bad_sequences": ((4,) * 513,) * 2}, BadRequest, "1024 tokens in all"),
        ({"bad_sequences": ((4,),), "bad_words": ()}, BadRequest, "the adapter has its own"),
        ({"bad_sequences": ((5, 6, 7),), "continued": 2}, Unavailable, "inside one of its"),
    ],
)
def test_bans_that_vllm_would_die_of_or_get_wrong_are_refused(bans, error, cause):
    with pytest.raises(error, match=cause):
        check_bans(LogitsParams(**{"bad_words": ("word",)} | bans), [4, 5, 6])


def test_a_reply_that_stopped_outside_its_bad_words_may_go_on():
    check_bans(LogitsParams(bad_sequences=((5, 6, 7),), bad_words=("w",), continued=1), [4, 5, 6])


@pytest.mark.parametrize(
    ("how", "is_resumable"),
    [
        (SamplingParams(9), True),
        (
            SamplingParams(
                9, 0.7, seed_is_given=False, logits_params=LogitsParams(repetition_penalty=1.1)
            ),
            True,
        ),
        (SamplingParams(9, logits_params=LogitsParams(bad_sequences=((4,), (5,)))), True),
        (SamplingParams(9, logits_params=LogitsParams(bad_sequences=((4, 5),))), False),
        (SamplingParams(9, 0.7), False),
        (SamplingParams(9, logits_params=LogitsParams(presence_penalty=1)), False),
        (SamplingParams(9, logits_params=LogitsParams(frequency_penalty=1)), False),
        (SamplingParams(9, logits_params=LogitsParams(grammar=Grammar("", (1,)))), False),
    ],
)
def test_only_a_reply_that_vllm_would_go_on_with_unchanged_may_be_paused(how, is_resumable):
    assert can_resume(how) == is_resumable
