"""Both ends of a link, over a socket: whatever befalls one call, the others go on."""

import asyncio
import contextlib
import random
import time
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest
from aiohttp import web

from lorakeet_core.client import link as router_end
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.errors import (
    AgentLost,
    BadRequest,
    BodyTooLarge,
    Overloaded,
    RequestError,
    Unauthorized,
    Unavailable,
)
from lorakeet_core.protocol.auth import authorization
from lorakeet_core.protocol.common import LINK_PATH
from lorakeet_core.protocol.generate import (
    GenerateRequest,
    Logprobs,
    Output,
    SamplingParams,
    Timings,
)
from lorakeet_node_agent.requests import link as agent_end
from lorakeet_node_agent.server import serve_link
from support.agents import TOKEN
from support.waiting import until

REQUEST = GenerateRequest("", "r", "model", None, "t", None, [], SamplingParams(9))
LAST = Output((9,), finish="length")


class Wire:
    """A client and an agent's end of its link. The test plays the engine."""

    def __init__(self):
        self.client = AgentClient(TOKEN)
        self.url = ""
        self.ends = []
        self.submitted = {}
        self.cancelled = []
        self.refusals = {}

    def submit(self, request):
        if request.id in self.refusals:
            raise self.refusals[request.id]
        self.submitted[request.id] = SimpleNamespace(request=request)
        return self.submitted[request.id]

    def cancel(self, active):
        self.cancelled.append(active.request.id)

    async def serve(self, request):
        self.ends.append(agent_end.RouterLink(self))
        await serve_link(request, self.ends[-1])

    def begin(self, name, receive=lambda _: None, accept_seconds=600, **changes):
        request = replace(REQUEST, id=name, **changes)
        return asyncio.create_task(self.client.generate(self.url, request, receive, accept_seconds))

    async def call(self, name, then=lambda _: None):
        """Return a call that has been accepted, with the outputs that have come since."""
        outputs = []

        def receive(output):
            outputs.append(output)
            return then(output) if output.tokens else None

        task = self.begin(name, receive)
        await until(lambda: outputs)
        assert outputs.pop() == Output()
        return SimpleNamespace(task=task, outputs=outputs, send=self.submitted[name].send)


@pytest.fixture
async def wire(monkeypatch):
    monkeypatch.setattr(router_end, "SILENCE_SECONDS", 600)
    monkeypatch.setattr(router_end, "CONNECT_SECONDS", 600)
    wire = Wire()
    app = web.Application()
    app.router.add_get(LINK_PATH, wire.serve)
    server = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    wire.url = f"http://127.0.0.1:{server.addresses[0][1]}"
    async with contextlib.aclosing(wire.client):
        yield wire
    await server.cleanup()


@pytest.fixture
async def bystander(wire):
    """This call runs all through a test, and must then end well on the link that it began on."""
    call = await wire.call("bystander")
    yield call
    call.send(LAST)
    await call.task
    assert call.outputs[-1] == LAST and len(wire.ends) == 1
    assert "bystander" not in wire.cancelled


def random_output(rng, cached):
    tokens = tuple(rng.randrange(2**20) for _ in range(rng.choice([1, 1, 1, 3])))
    scores = tuple(Logprobs(-rng.random()) for _ in tokens) if rng.random() < 0.2 else ()
    return Output(tokens, cached, logprobs=scores)


@pytest.mark.parametrize("seed", range(5))
async def test_each_call_gets_its_own_outputs_unchanged_and_in_order(wire, monkeypatch, seed):
    monkeypatch.setattr(agent_end, "SCORES_AT_ONCE", 3)
    monkeypatch.setattr("lorakeet_core.protocol.link.FRAME_BYTES", 1)
    rng = random.Random(seed)

    def sometimes_waits(_):
        return (lambda: asyncio.sleep(0)) if rng.random() < 0.2 else None

    calls = [await wire.call(str(number), sometimes_waits) for number in range(6)]
    for call in calls:
        scores = tuple(Logprobs(-1.0, rank=rank) for rank in range(rng.choice([0, 1, 30])))
        first = Output((1,), 16, timings=Timings(0.5), prompt_logprobs=scores)
        call.made = [
            first,
            *(random_output(rng, rng.choice([16, 16, 32])) for _ in range(40)),
            LAST,
        ]
    for step in range(42):
        for call in calls:
            call.send(call.made[step])
        if rng.random() < 0.5:
            await asyncio.sleep(0)
    await asyncio.gather(*(call.task for call in calls))
    assert [call.outputs for call in calls] == [call.made for call in calls]
    assert len(wire.ends) == 1 and not wire.cancelled


async def test_a_step_is_one_frame(wire):
    calls = [await wire.call(str(number)) for number in range(5)]
    frames = []
    wire.client._links[wire.url].take = frames.append
    for number, call in enumerate(calls):
        call.send(Output((100 + number,)))
    await until(lambda: any(frame.items for frame in frames))
    assert [f.items for f in frames if f.items] == [[(n, 100 + n) for n in range(5)]]
    for call in calls:
        call.task.cancel()


async def test_an_abort_ends_only_its_own_work(wire, bystander):
    call = await wire.call("aborted")
    call.task.cancel()
    call.send(Output((1,)))  # This is on its way when the call ends.
    await until(lambda: wire.cancelled)
    assert wire.cancelled == ["aborted"]


async def test_a_receiver_that_fails_ends_only_its_own_call(wire, bystander):
    call = await wire.call("failing", lambda _: 1 / 0)
    call.send(Output((1,)))
    bystander.send(Output((2,)))
    with pytest.raises(ZeroDivisionError):
        await call.task
    await until(lambda: wire.cancelled)
    assert bystander.outputs == [Output((2,))]


async def test_a_receiver_that_waits_holds_only_its_own_outputs_even_past_the_link(wire):
    has_room = asyncio.Event()
    slow = await wire.call("slow", lambda _: has_room.wait)
    quick = await wire.call("quick")
    made = [Output((token,)) for token in range(5)]
    for output in made:
        slow.send(output)
        quick.send(output)
    wire.ends[0].close()
    with pytest.raises(AgentLost):
        await quick.task
    assert (slow.outputs, quick.outputs) == (made[:1], made)
    has_room.set()
    with pytest.raises(AgentLost):
        await slow.task
    assert slow.outputs == made


@pytest.mark.parametrize(
    ("changes", "refusal", "error"),
    [
        ({}, Overloaded("full"), Overloaded),
        ({}, KeyError("a bug"), RequestError),
        ({"tenant": 5}, None, BadRequest),
        ({"packed_prompt": bytes(2**21)}, None, BodyTooLarge),
    ],
    ids=["refused", "a bug", "malformed", "too large"],
)
async def test_a_bad_request_fails_alone(wire, bystander, monkeypatch, changes, refusal, error):
    monkeypatch.setattr(agent_end, "MAX_MESSAGE_BYTES", 2**20)
    if refusal:
        wire.refusals["bad"] = refusal
    with pytest.raises(RequestError) as raised:
        await wire.begin("bad", **changes)
    assert raised.type is error and not wire.ends[0]._arriving


async def test_an_unreadable_output_fails_alone(wire, bystander):
    call = await wire.call("garbled")
    call.send(Output(("a", "b")))
    with pytest.raises(Unavailable, match="bad Output"):
        await call.task
    await until(lambda: wire.cancelled)


async def test_a_call_that_is_not_accepted_in_time_fails_alone(wire, bystander, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(wire.ends[0], "take", lambda frame: None)
        with pytest.raises(AgentLost, match="stopped answering"):
            await wire.begin("unheard", accept_seconds=0.01)


async def test_a_huge_prompt_keeps_no_later_request_waiting(wire, bystander):
    prompt = random.Random(0).randbytes(20 * router_end.PIECE_BYTES)
    tasks = wire.begin("huge", packed_prompt=prompt), wire.begin("small")
    await until(lambda: len(wire.submitted) == 3)
    assert list(wire.submitted) == ["bystander", "small", "huge"]
    assert wire.submitted["huge"].request.packed_prompt == prompt
    for task in tasks:
        task.cancel()


async def test_a_prompt_that_is_aborted_half_way_is_forgotten(wire, bystander):
    end = wire.ends[0]
    task = wire.begin("huge", packed_prompt=bytes(100 * router_end.PIECE_BYTES))
    gather = end._gather
    end._gather = lambda *piece: (gather(*piece), task.cancel())
    await asyncio.wait([task])
    after = await wire.call("after")
    assert not end._arriving and not wire.client._links[wire.url]._parts
    assert "huge" not in wire.submitted
    after.task.cancel()


async def test_a_prompts_scores_keep_no_other_token_waiting(wire):
    order = []
    scored = await wire.call("scored", lambda _: order.append("scored"))
    other = await wire.call("other", lambda _: order.append("other"))
    scores = (Logprobs(-1.0, ((7, -0.5),) * 5, 2),) * 10_000
    scored.send(replace(LAST, prompt_logprobs=scores))
    await asyncio.sleep(0)
    other.send(LAST)
    await asyncio.gather(scored.task, other.task)
    assert order == ["other", "scored"] and scored.outputs[0].prompt_logprobs == scores


async def test_a_router_that_goes_aborts_all_its_work(wire):
    calls = [await wire.call(name) for name in "ab"]
    await wire.client.aclose()
    await until(lambda: wire.cancelled == ["a", "b"])
    errors = await asyncio.gather(*(call.task for call in calls), return_exceptions=True)
    assert list(map(type, errors)) == [AgentLost] * 2


@pytest.mark.parametrize("writer", ["router", "agent"])
async def test_bytes_that_are_no_frame_end_the_link_and_the_next_call_opens_another(wire, writer):
    call = await wire.call("first")
    end = wire.ends[0] if writer == "agent" else wire.client._links[wire.url]
    end._transport.write(b"<html>")
    with pytest.raises(Unavailable):
        await call.task
    await until(lambda: wire.cancelled)
    call = await wire.call("second")
    call.send(LAST)
    await call.task
    assert len(wire.ends) == 2


async def test_heartbeats_go_on_while_a_call_waits_and_silence_ends_it(wire, monkeypatch):
    monkeypatch.setattr(agent_end, "HEARTBEAT_SECONDS", 0.01)
    call = await wire.call("waiting")
    link = wire.client._links[wire.url]
    accepted_at = link._heard_at
    await until(lambda: link._heard_at > accepted_at)
    assert not call.outputs
    monkeypatch.setattr(agent_end, "HEARTBEAT_SECONDS", 600)
    monkeypatch.setattr(router_end, "SILENCE_SECONDS", 0.1)
    with pytest.raises(AgentLost, match="stopped answering"):
        await call.task
    await until(lambda: wire.cancelled)


async def test_a_routers_own_pause_is_not_its_agents_silence(wire, monkeypatch):
    monkeypatch.setattr(agent_end, "HEARTBEAT_SECONDS", 0.01)
    call = await wire.call("running")
    monkeypatch.setattr(router_end, "SILENCE_SECONDS", 1)
    outputs = []
    unsent = wire.begin("unsent", outputs.append, accept_seconds=1)
    await asyncio.sleep(0)
    time.sleep(1.3)  # noqa: ASYNC251
    await until(lambda: outputs or unsent.done())
    call.send(LAST)
    wire.submitted["unsent"].send(LAST)
    await asyncio.gather(call.task, unsent)
    assert call.outputs == [LAST] and len(wire.ends) == 1


async def test_a_link_closes_once_it_is_idle_and_not_before(wire, monkeypatch):
    call = await wire.call("only")
    monkeypatch.setattr(router_end, "IDLE_SECONDS", 0)
    link = wire.client._links[wire.url]
    timer = link._timer
    await until(lambda: link._timer is not timer)
    call.send(LAST)
    await call.task
    await until(lambda: not wire.client._links)


async def test_a_server_with_no_link_refuses_the_call(wire):
    wire.url += "/elsewhere"
    with pytest.raises(AgentLost, match="opens no link"):
        await wire.begin("lost")


async def test_a_real_agent_opens_a_link_only_for_an_upgrade_with_the_token(start):
    async with start() as one, contextlib.aclosing(AgentClient("wrong")) as stranger:
        with pytest.raises(Unauthorized):
            await stranger.generate(one.url, one.request(None), lambda _: None)
        async with httpx.AsyncClient(trust_env=False, verify=False) as http:
            headers = {"Authorization": authorization(TOKEN)}
            assert (await http.get(one.url + LINK_PATH, headers=headers)).status_code == 400
        assert len((await one.generate(None))[0]) == 8


async def test_observers_hear_of_every_token_once(start):
    async with start() as one:
        heard = []
        ended = []
        observer = SimpleNamespace(
            note_tokens=lambda _, output: heard.extend(output.tokens), note_end=ended.append
        )
        one.agent.requests.observers.append(observer)
        tokens, _ = await one.generate(None, 75)
        await until(lambda: ended)
    assert heard == tokens
