"""Streaming and failover, in front of scripted agents."""

import asyncio
import contextlib
import json
import time
from collections import defaultdict
from operator import attrgetter
from unittest import mock

import openai
import pytest
from msgspec import structs

from lorakeet_core.catalog.api_keys import hash_key
from lorakeet_core.errors import Overloaded, RequestError, Unavailable, UnknownRevision
from lorakeet_core.protocol.adapter import AdapterStatus, Condition
from lorakeet_core.protocol.block_keys import block_keys, root_key
from lorakeet_core.protocol.catalog import Access, ApiKey, CatalogEntry, TenantLimits
from lorakeet_core.protocol.generate import DEFAULT_MAX_WAIT_SECONDS
from lorakeet_core.protocol.state_stream import Gauges, Load, StateUpdate
from lorakeet_router.api import handler
from lorakeet_router.fleet import fleet
from lorakeet_router.http import exchange
from lorakeet_router.inference import dispatcher, suspects
from lorakeet_router.routing import agent as agent_view
from lorakeet_router.routing import pool
from lorakeet_router.tenants.auth import Caller
from support.waiting import until

BODY = {"model": "base", "prompt": "hello", "stream": True}


def events(response):
    *data, last = response.text.removesuffix("\n\n").split("\n\n")
    assert last == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in data]


def text_of(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


async def hangs_up(send):
    pass


async def answers(send):
    await send("fine", finish="length")


async def test_an_event_reaches_the_client_while_the_agent_still_waits(route):
    seen = asyncio.Event()

    async def waits(send):
        await send("x")
        await seen.wait()
        await send("y", finish="length")

    gzip = {"Accept-Encoding": "gzip"}
    async with (
        route(waits) as http,
        http.stream("POST", "/v1/completions", json=BODY, headers=gzip) as response,
    ):
        lines = response.aiter_lines()
        assert '"text":"x"' in await anext(lines)
        seen.set()
        assert '"text":"y"' in "".join([line async for line in lines])


@pytest.mark.parametrize(
    ("pieces", "text", "finish"),
    [(["x", " EN", "D", " OF", " more"], "x ", "stop"), (["x", " EN"], "x EN", "length")],
)
async def test_stop_strings_streamed_or_not(route, pieces, text, finish):
    async def emits(send):
        with contextlib.suppress(ConnectionError):
            for piece in pieces:
                await send(piece, finish="length" if piece == pieces[-1] else None)

    async with route(emits, emits) as http:
        body = BODY | {"stop": ["END OF"]}
        chunks = events(await http.post("/v1/completions", json=body))
        whole = (await http.post("/v1/completions", json=body | {"stream": False})).json()
    for reply in (chunks, [whole]):
        assert (text_of(reply), reply[-1]["choices"][0]["finish_reason"]) == (text, finish)


async def test_before_the_first_token_another_agent_takes_over(route):
    async def is_full(send):
        await send(failure=Overloaded("full").failure)

    async with route(hangs_up, is_full, answers, agents=3) as http:
        assert text_of(events(await http.post("/v1/completions", json=BODY))) == "fine"


async def is_new(send):
    await send(failure=UnknownRevision("no desired state").failure)


@pytest.mark.parametrize(("last", "status"), [(answers, 200), (is_new, 503)])
async def test_a_lone_agent_is_given_a_while_to_receive_its_desired_state(route, last, status):
    async with route(*[is_new] * dispatcher.MAX_SYNC_WAITS, last) as http:
        assert (await http.post("/v1/completions", json=BODY)).status_code == status


async def test_agents_that_have_no_desired_state_yet_use_up_no_tries(route):
    async with route(*[is_new] * 4, hangs_up, hangs_up, answers, agents=7) as http:
        assert text_of(events(await http.post("/v1/completions", json=BODY))) == "fine"


async def test_an_agent_that_goes_silent_is_given_up_on(route, monkeypatch):
    monkeypatch.setattr("lorakeet_core.client.link.SILENCE_SECONDS", 1.0)
    monkeypatch.setattr("lorakeet_node_agent.requests.link.HEARTBEAT_SECONDS", 600)

    async def hangs(send):
        await asyncio.Event().wait()

    async with route(hangs, answers, agents=2, access=Access()) as http:
        monkeypatch.setattr(dispatcher, "LOSS_NOTICE_SECONDS", 0.5)
        assert text_of(events(await http.post("/v1/completions", json=BODY))) == "fine"


@pytest.mark.parametrize(("agents", "tries"), [(0, 0), (1, 1), (5, 3)])
async def test_retries_are_bounded_and_end_in_a_503(route, agents, tries):
    async with route(*[hangs_up] * tries, agents=agents) as http:
        response = await http.post("/v1/completions", json=BODY)
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")


async def test_a_failure_of_the_request_itself_is_not_retried(route):
    async def fails(send):
        await send(failure=RequestError("logits are not finite").failure)

    async with route(fails, agents=2) as http:
        response = await http.post("/v1/completions", json=BODY)
    assert (response.status_code, "not finite" in response.text) == (500, True)


def dies_after(text, **fields):
    async def script(send):
        await send(text, **fields)
        await asyncio.sleep(0.05)
        send.die()

    return script


@pytest.mark.parametrize("stream", [True, False])
async def test_another_agent_goes_on_from_the_tokens_already_made(route, stream):
    async def ends(send):
        await send("D more", cached_tokens=64, finish="length")

    body = BODY | {"stream": stream, "stop": "END", "stream_options": {"include_usage": True}}
    async with route(dies_after("x EN"), ends, agents=2) as http:
        response = await http.post("/v1/completions", json=body)
    chunks = events(response) if stream else [response.json()] * 2
    (one, first), (other, second) = http.seen.calls
    made = len(second.prompt) - len(first.prompt)
    assert one != other and made > 0 and second.prompt[:-made] == first.prompt
    assert second.sampling == structs.replace(first.sampling, max_tokens=16 - made)
    assert text_of(chunks[:-1]) == "x ", "the stop string spans the two agents"
    usage = chunks[-1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(first.prompt), made + 1)
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0


async def test_with_no_agent_left_a_stream_ends_in_an_error_and_never_in_a_finish(route):
    async with route(dies_after("x"), agents=1) as http:
        first, last = events(await http.post("/v1/completions", json=BODY))
    assert first["choices"][0]["finish_reason"] is None
    assert last["error"]["code"] == "unavailable"


async def test_a_request_that_two_agents_died_of_reaches_no_third_and_is_not_sent_again(route):
    async with (
        route(dies_after(""), dies_after(""), agents=5) as http,
        openai.AsyncOpenAI(base_url=f"{http.base_url}/v1", api_key="any") as client,
    ):
        with pytest.raises(openai.InternalServerError, match="sent to no other"):
            await client.completions.create(**BODY)
        with pytest.raises(openai.InternalServerError, match="this very request"):
            await client.completions.create(**BODY)
    assert len(http.seen.calls) == 2


def code_of(response):
    last = events(response)[-1] if response.status_code == 200 else response.json()
    return last.get("error", {}).get("code")


async def test_a_reply_that_got_on_between_two_deaths_is_not_blamed(route):
    scripts = dies_after("x"), dies_after("1 2 3 4"), answers
    async with route(*scripts, agents=3) as http:
        assert text_of(events(await http.post("/v1/completions", json=BODY))) == "x1 2 3 4fine"


async def test_a_long_reply_moves_as_often_as_it_has_to(route, monkeypatch):
    monkeypatch.setattr(dispatcher, "STEADY_SECONDS", 0)
    async with route(*[dies_after("1 2 3 ")] * 4, answers, agents=2) as http:
        response = await http.post("/v1/completions", json=BODY | {"max_tokens": 50})
    assert text_of(events(response)) == "1 2 3 " * 4 + "fine"


@pytest.mark.parametrize(
    ("tenants", "code"), [(("other",), None), (("default", "other"), "suspect_request")]
)
async def test_only_another_tenants_files_excuse_a_request(route, tenants, code):
    third = [] if code else [answers]
    async with route(dies_after(""), dies_after(""), *third, agents=3) as http:
        for name in "012":
            http.seen.updates[name].put_nowait(
                StateUpdate("epoch", 1, Gauges(checking_for=tenants))
            )
        fleet = http.seen.router.fleet
        await until(lambda: all(state.gauges.checking_for for state in fleet.live.values()))
        assert code_of(await http.post("/v1/completions", json=BODY)) == code


def test_a_request_that_is_sent_again_and_again_runs_out_of_excuses():
    tracker = suspects.SuspectTracker("router")
    verdicts = []
    for sending in range(suspects.MAX_EXCUSES + 2):
        agent = mock.Mock(state=mock.Mock(gauges=Gauges(checking_for=("other",))))
        suspect = suspects.Suspect(sending, "default", "tenant", lambda: b"same")
        tracker.admit(suspect, agents_up=3)
        tracker.note_sent(suspect, agent)
        verdicts.append(tracker.judge_loss(suspect, agent))
        tracker.note_ended(suspect)
    assert not any(verdicts[:-1]) and verdicts[-1].code == "suspect_request"


class Killer:
    """Scripts an agent that dies with all its calls, a moment after it gets one prompt."""

    BODY = BODY | {"prompt": [7]}

    def __init__(self, http, calls_before_death):
        self.deaths = 0
        self._http = http
        self._company = calls_before_death
        self._running = defaultdict(list)

    async def script(self, send):
        agent = next(name for name, call in self._http.seen.calls if call is send.request)
        await send()
        self._running[agent].append(send)
        if send.request.prompt == [7]:
            await until(lambda: len(self._running[agent]) > self._company(self.deaths))
            await asyncio.sleep(0.05)
            self.deaths += 1
            for call in self._running.pop(agent):
                call.die()
        elif self.deaths and not self._company(self.deaths):
            await asyncio.sleep(0.1)
            self._running[agent].remove(send)
            await answers(send)
        else:
            await asyncio.Event().wait()


@pytest.fixture
def in_order(monkeypatch):
    """Requests that fail together go on to the same agent, as those with one prefix do."""
    monkeypatch.setattr(dispatcher, "healthy_of", lambda agents, _: [min(agents, key=by_name)])


def by_name(agent):
    return agent.name


async def test_those_that_were_lost_with_a_killer_are_served_and_it_is_stopped(route, in_order):
    async with route(*[lambda send: killer.script(send)] * 8, agents=4) as http:
        killer = Killer(http, lambda deaths: 0 if deaths else 3)
        bodies = [BODY, Killer.BODY, BODY, BODY]
        replies = await asyncio.gather(*(http.post("/v1/completions", json=b) for b in bodies))
    assert list(map(code_of, replies)) == [None, "suspect_request", None, None]
    assert killer.deaths == 2


async def test_those_that_wait_for_an_agent_still_go_one_at_a_time(route, in_order, monkeypatch):
    wait_for_agents = fleet.Fleet.wait_for_agents
    waiting = set()

    async def is_down_until_all_wait(self, name, seconds):
        if killer.deaths:
            waiting.add(asyncio.current_task())
            if len(waiting) < 3:
                await until(lambda: len(waiting) >= 3)
        return await wait_for_agents(self, name, seconds)

    async with route(*[lambda send: killer.script(send)] * 6, agents=4) as http:
        killer = Killer(http, lambda deaths: 0 if deaths else 2)
        monkeypatch.setattr(fleet.Fleet, "wait_for_agents", is_down_until_all_wait)
        bodies = [BODY, Killer.BODY, BODY]
        replies = await asyncio.gather(*(http.post("/v1/completions", json=b) for b in bodies))
    assert list(map(code_of, replies)) == [None, "suspect_request", None]


async def test_a_killer_that_its_client_sends_again_is_found_in_a_pool_of_one(route, monkeypatch):
    monkeypatch.setattr(suspects, "_SILENCE_SPREAD_SECONDS", 0)
    async with route(*[dies_after("")] * 2, agents=1) as http:
        replies = [await http.post("/v1/completions", json=BODY) for _ in range(3)]
    assert list(map(code_of, replies)) == ["unavailable", "suspect_request", "suspect_request"]
    assert len(http.seen.calls) == 2


async def test_two_that_cannot_be_told_apart_are_both_stopped_and_neither_is_blamed(
    route, in_order, monkeypatch
):
    monkeypatch.setattr(suspects, "TURN_WAIT_SECONDS", 0)
    async with route(*[lambda send: killer.script(send)] * 6, agents=4) as http:
        killer = Killer(http, lambda deaths: 1 if deaths < 2 else 0)
        bodies = [BODY, Killer.BODY]
        replies = await asyncio.gather(*(http.post("/v1/completions", json=b) for b in bodies))
        assert list(map(code_of, replies)) == ["unavailable"] * 2
        replies = [await http.post("/v1/completions", json=body) for body in bodies]
    assert list(map(code_of, replies)) == [None, "suspect_request"]
    assert killer.deaths == 3


def test_one_that_may_have_killed_two_agents_is_not_sent_to_the_last():
    tracker = suspects.SuspectTracker("router")
    agent = mock.Mock(state=mock.Mock(gauges=Gauges(load={"other": Load(prompts=1)})))
    suspect = suspects.Suspect("request", "default", "t", lambda: b"same")
    tracker.note_sent(suspect, agent)
    assert [type(tracker.judge_loss(suspect, agent)) for _ in range(2)] == [type(None), Unavailable]
    with pytest.raises(Unavailable, match="has lost agents"):
        tracker.admit(suspects.Suspect("again", "default", "t", lambda: b"same"), agents_up=1)
    tracker.admit(suspects.Suspect("another", "default", "t", lambda: b"other"), agents_up=1)


async def test_an_agent_that_takes_no_calls_is_ejected_after_the_first(route, monkeypatch):
    monkeypatch.setattr(dispatcher, "ACCEPT_SECONDS", 0.5)
    monkeypatch.setattr(agent_view, "FIRST_EJECTION_SECONDS", 600)
    # Every request would go to the deaf agent, if it were not ejected.
    monkeypatch.setattr(
        pool, "choose", lambda context: min(context.candidates, key=attrgetter("agent"))
    )
    async with route(*[answers] * 5, agents=2, deaf="0") as http:
        for _ in range(5):
            assert text_of(events(await http.post("/v1/completions", json=BODY))) == "fine"
    assert [name for name, _ in http.seen.calls] == ["0", *"1" * 5]


async def test_a_waiting_stream_gets_keep_alives_that_the_openai_client_passes_over(
    route, monkeypatch
):
    monkeypatch.setattr(handler, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.02)
    heard = asyncio.Event()

    async def waits(send):
        await heard.wait()
        heard.clear()
        await answers(send)

    async with (
        route(waits, waits) as http,
        openai.AsyncOpenAI(base_url=f"{http.base_url}/v1", api_key="any") as client,
    ):
        async with http.stream("POST", "/v1/completions", json=BODY) as response:
            lines = response.aiter_lines()
            assert [await anext(lines) for _ in range(4)] == [": keep-alive", ""] * 2
            assert response.headers["x-lorakeet-agent"] == "0"
            heard.set()
            assert "fine" in "".join([line async for line in lines])
        stream = await client.completions.create(**BODY)
        heard.set()
        assert [event.choices[0].text async for event in stream] == ["fine"]


@pytest.mark.parametrize("sequence", [1, 3], ids=["repeated", "lost"])
async def test_a_gap_in_a_state_stream_is_mended_by_one_snapshot(route, sequence):
    p, q = (block_keys(root_key("model", None, "default"), [n] * 48) for n in (5, 6))
    async with route(answers, answers, agents=2) as http:
        seen = http.seen
        gauges = Gauges()
        index = seen.router.fleet.pools["default"].prefix_index.tiers["device"]
        seen.updates["0"].put_nowait(StateUpdate("epoch", 1, gauges, blocks=tuple(p)))
        await until(lambda: index.holders(p[0]))
        seen.held["0"] = tuple(q)
        seen.updates["0"].put_nowait(StateUpdate("epoch", sequence, gauges))
        await until(lambda: index.holders(q[0]) and not index.holders(p[0]))
        for token in (5, 6):
            await http.post("/v1/completions", json=BODY | {"prompt": [token] * 49})
    (_, for_p), (agent, for_q) = seen.calls
    assert (for_p.expected_hit_tokens, agent, for_q.expected_hit_tokens) == (0, "0", 48)
    assert sorted(seen.snapshots) == ["0", "0", "1"]


async def test_a_refused_prompt_costs_no_tokens_and_tells_only_the_owner_why(route):
    async def cannot_load(send):
        await send(failure=Unavailable("a/x cannot be loaded: s3://private").failure)

    status = AdapterStatus(*[Condition(True, "Ready")] * 3, revision="sha256:1")
    adapters = {"a/x": CatalogEntry("default", 0, 0, status, shared_with=("*",))}
    keys = {hash_key(tenant.encode()): ApiKey(tenant, "id") for tenant in "ab"}
    access = Access(True, keys, {"*": TenantLimits(tokens_per_minute=1, max_wait=1)})
    scripts = cannot_load, cannot_load, dies_after("x"), answers

    def ask(tenant):
        headers = {"Authorization": f"Bearer {tenant}"}
        return http.post("/v1/completions", json=BODY | {"model": "a/x"}, headers=headers)

    async with route(*scripts[:2], adapters=adapters, access=access) as http:
        assert ["private" in (await ask(tenant)).text for tenant in "ab"] == [True, False]
        http.seen.router.limiter.require_tokens(
            Caller("a", "id", access.limits["*"]), time.monotonic()
        )
    async with route(*scripts[2:], agents=2, adapters=adapters, access=access) as http:
        assert [(await ask("b")).status_code for _ in range(2)] == [200, 429]
    assert [call.max_wait for _, call in http.seen.calls] == [1, DEFAULT_MAX_WAIT_SECONDS]
