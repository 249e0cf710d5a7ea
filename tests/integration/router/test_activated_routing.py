"""An activated adapter's requests go to the base model's blocks, and keep the adapter's name."""

import asyncio
import contextlib

import pytest

from lorakeet_core.protocol.adapter import AdapterStatus, Condition
from lorakeet_core.protocol.block_keys import Activation, RevisionId, block_keys, root_key
from lorakeet_core.protocol.catalog import CatalogEntry
from lorakeet_core.protocol.state_stream import Gauges, Rates, RevisionState, StateUpdate, TierStats
from support.cluster import sum_of_samples
from support.models import INVOCATION, invoking_prompt, random_prompt, tiny_tokenizer
from support.waiting import until

JUDGE = RevisionId("default/judge", "sha256:1")
OTHER = RevisionId("default/other", "sha256:2")
PLAIN = RevisionId("default/plain", "sha256:3")
ROOT = root_key("model", None, "default")
PROMPT = invoking_prompt(70, after=15)
REUSED = "lorakeet_reused_prompt_tokens_total"
GAUGES = Gauges(
    rates=Rates(prefill_token=0.001, fetch=0.001), tiers={"ram": TierStats(restore_token=1e-6)}
)


async def answers(send):
    await send("fine", finish="length")


@pytest.fixture
def judged(route):
    """Only agent 0 has read the adapters, and only agent 2 has the KV that a test gives."""

    @contextlib.asynccontextmanager
    async def judged(*scripts, invocation=INVOCATION, **kv):
        ready = Condition(True, "Ready", "")
        adapters = {
            r.name: CatalogEntry("default", 0, 0, AdapterStatus(*[ready] * 3, revision=r.digest))
            for r in (JUDGE, OTHER, PLAIN)
        }
        holdings = (
            RevisionState(JUDGE, "disk", vocab_size=384, invocation=invocation),
            RevisionState(OTHER, "disk", vocab_size=384, invocation=invocation),
            RevisionState(PLAIN, "disk", vocab_size=384),
        )
        async with route(*scripts, agents=3, adapters=adapters) as http:
            for name, fields in (("0", {"holdings": holdings}), ("1", {}), ("2", kv)):
                http.seen.updates[name].put_nowait(StateUpdate("epoch", 1, GAUGES, **fields))
            await until(lambda: all(s.sequence for s in http.seen.router.fleet.live.values()))
            yield http

    return judged


async def ask(http, model, prompt=PROMPT, **fields):
    """Return the agent that was called, what it was sent, and the router's explanation."""
    body = {"model": model, "prompt": prompt, "max_tokens": 8} | fields
    response = await http.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    explanation = await http.admin.get(f"/admin/requests/{response.headers['x-request-id']}")
    return *http.seen.calls[-1], explanation.json()


@pytest.mark.parametrize("tier", ["device", "ram"])
async def test_it_goes_to_the_base_models_blocks(judged, tier):
    keys = tuple(block_keys(ROOT, PROMPT))
    landmarks = {"ram": (keys[0], keys[1], keys[3])}
    kv = {"blocks": keys} if tier == "device" else {"landmarks": landmarks}
    async with judged(*[answers] * 3, **kv) as http:
        agent, sent, _ = await ask(http, "judge")
        assert (agent, sent.revision, sent.expected_hit_tokens) == ("2", JUDGE, 64)
        for model, fields in (("plain", {}), ("judge", {"cache_salt": "salt"})):
            _, sent, _ = await ask(http, model, **fields)
            assert sent.expected_hit_tokens == 0


@pytest.mark.parametrize("position", [0, 15, 16, 70])
async def test_its_own_blocks_have_the_keys_that_an_agent_gives_them(judged, position):
    prompt = invoking_prompt(position, after=85 - position)
    keys = tuple(block_keys(ROOT, prompt, Activation(JUDGE, position)))
    async with judged(answers, answers, blocks=keys) as http:
        hits = [(await ask(http, model, prompt))[1] for model in ("judge", "other")]
    assert [sent.expected_hit_tokens for sent in hits] == [80, position // 16 * 16]


async def test_with_no_invocation_it_routes_as_the_base_model_under_its_own_name(judged):
    prompt = random_prompt(88)
    async with judged(answers, blocks=tuple(block_keys(ROOT, prompt))) as http:
        agent, sent, explanation = await ask(http, "judge", prompt)
    assert (agent, sent.revision, sent.expected_hit_tokens) == ("2", JUDGE, 80)
    assert (explanation["model"], explanation["revision"]) == (JUDGE.name, JUDGE.digest)
    assert explanation["predicted"]["adapterLevel"] == "slot"


async def test_judges_that_come_together_go_to_one_agent(judged):
    async def waits(send):
        await until(lambda: len(http.seen.calls) == 2)
        await answers(send)

    async with judged(waits, waits) as http:
        await asyncio.gather(ask(http, "judge"), ask(http, "other"))
    (one, first), (other, second) = http.seen.calls
    assert one == other and {first.expected_hit_tokens, second.expected_hit_tokens} == {0, 64}


async def test_judges_tokenise_a_context_once(judged):
    invocation = tuple(tiny_tokenizer().encode("<|start|>judge"))
    text = "The quick brown fox. " * 3 + "<|start|>judge"
    reused = []
    async with judged(*[answers] * 4, invocation=invocation) as http:
        for model in ("base", "judge", "other", "plain"):
            _, sent, _ = await ask(http, model, text)
            reused.append(sum_of_samples((await http.admin.get("/metrics")).text, REUSED))
    assert reused == [len(sent.prompt) * times for times in (0, 1, 2, 2)]


async def test_a_moved_reply_says_where_its_prompt_ended(judged):
    async def dies(send):
        await send("one two")
        await until(lambda: any(a.requests and not a.prompts for a in agents.values()))
        send.die()

    async with judged(dies, answers) as http:
        agents = http.seen.router.fleet.pools["default"].agents
        await ask(http, "judge")
    (_, first), (_, second) = http.seen.calls
    assert first.reply_tokens == 0 < second.reply_tokens == len(second.prompt) - len(PROMPT)
