"""Chat completions, Responses and Anthropic's messages ask and answer alike, each in its shape."""

import asyncio
import contextlib
import json
import random
import re
from types import SimpleNamespace

import anthropic
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic_core import from_json
from transformers import AutoTokenizer

from lorakeet_core.catalog.api_keys import hash_key
from lorakeet_core.errors import RequestError
from lorakeet_core.protocol.catalog import Access, ApiKey
from lorakeet_core.protocol.generate import Logprobs
from lorakeet_router.api import handler
from lorakeet_router.http import exchange
from support import tool_templates

ASKED = [{"role": "user", "content": "Is Oslo warm?"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Says how warm it is.", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSE_TOOLS = [{"type": "function"} | FUNCTION]
MESSAGE_TOOLS = [
    {"name": "weather", "description": FUNCTION["description"], "input_schema": SCHEMA}
]
BODIES = {
    "/v1/chat/completions": {"model": "base", "messages": ASKED},
    "/v1/responses": {"model": "base", "input": ASKED},
    "/v1/messages": {"model": "base", "messages": ASKED, "max_tokens": 900},
}
RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
MESSAGE_EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)


@pytest.fixture
def chat_template():
    thought = "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}"
    return tool_templates.HERMES.replace("{{ m.content }}", thought)


@pytest.fixture
def clients(route):
    @contextlib.asynccontextmanager
    async def clients(*scripts, key="k", **options):
        settings = {"api_key": key, "max_retries": 0}
        async with (
            route(*scripts, max_model_len=4000, **options) as http,
            openai.AsyncOpenAI(base_url=f"{http.base_url}/v1", **settings) as theirs,
            anthropic.AsyncAnthropic(base_url=str(http.base_url), **settings) as others,
        ):
            yield SimpleNamespace(
                http=http,
                chat=theirs.chat.completions,
                responses=theirs.responses,
                messages=others.messages,
                calls=http.seen.calls,
            )

    return clients


def says(*pieces, finish="stop"):
    async def script(send):
        with contextlib.suppress(ConnectionError):
            for piece in pieces:
                await send(piece)
            await send("<|end|>" if finish == "stop" else "", finish=finish)

    return script


def called(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def events_in(response):
    return [json.loads(data) for data in re.findall(r"(?m)^data: (\{.*)", response.text)]


async def read_chat(client, stop, is_streamed):
    body = BODIES["/v1/chat/completions"] | {"tools": CHAT_TOOLS, "stop": stop}
    if is_streamed:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        async for chunk in await client.chat.create(**body, stream=True):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
        (choice,) = state.current_completion_snapshot.choices
    else:
        (choice,) = (await client.chat.create(**body)).choices
    message = choice.message
    calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
    return getattr(message, "reasoning", ""), message.content or "", calls, choice.finish_reason


async def read_response(client, stop, is_streamed):
    body = BODIES["/v1/responses"] | {"tools": RESPONSE_TOOLS, "stop": stop, "stream": is_streamed}
    reply = await client.http.post("/v1/responses", json=body)
    events = [RESPONSE_EVENT.validate_python(event) for event in events_in(reply)]
    response = events[-1].response if is_streamed else Response.model_validate(reply.json())
    items = [
        (item.type, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in response.output
    ]
    if is_streamed:
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
        deltas = [event for event in events if event.type.endswith(".delta")]
        for index, (_, text) in enumerate(items):
            assert "".join(each.delta for each in deltas if each.output_index == index) == text
    return items, [item.status for item in response.output], response.status


async def read_message(client, stop, is_streamed):
    body = BODIES["/v1/messages"] | {"tools": MESSAGE_TOOLS, "stop_sequences": stop}
    if is_streamed:
        async with client.messages.stream(**body) as stream:
            message = await stream.get_final_message()
    else:
        message = await client.messages.create(**body)
    anthropic.types.Message.model_validate(message.to_dict())
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    for block in blocks:  # The client's stream helper parses as much of half a call as it can.
        if unfinished := block.get("input", {}).get("INVALID_JSON"):
            block["input"] = from_json(unfinished, allow_partial=True)
    return blocks, message.stop_reason, message.stop_sequence


FRAGMENTS = [
    *("<think>", "</think>", called("Oslo"), called("Köln 🦜"), called("END OF")),
    *(called("Oslo")[:-20], "<tool_call>", "END OF", "END", "Well, ", "語", "\n", " "),
]


@pytest.mark.parametrize("read", [read_chat, read_response, read_message])
async def test_however_tokens_split_a_reply_its_joined_stream_equals_the_whole(clients, read):
    rng = random.Random(0)
    cases = []
    scripts = []
    for _ in range(60):
        text = rng.choice(["", "<think>"]) + "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 6)))
        cuts = sorted(rng.sample(range(len(text)), min(len(text), rng.randint(1, 12))))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        finish = rng.choice(["stop", "stop", "length"])
        cases.append((text, rng.choice([[], ["END OF"]])))
        scripts += [says(text, finish=finish), says(*pieces, finish=finish)]
    async with clients(*scripts) as client:
        for text, stop in cases:
            assert await read(client, stop, False) == await read(client, stop, True), text


async def test_each_dialect_parts_a_thought_a_text_and_calls(clients):
    reply = f"<think>Perhaps {called('Rome')}</think>Let me see.{called('Oslo')}\n{called('Köln')}"
    thought = f"Perhaps {called('Rome')}"
    oslo, koeln = (f'{{"city": "{city}"}}' for city in ("Oslo", "Köln"))
    async with clients(*[says(*reply)] * 3) as client:
        chat = await read_chat(client, [], True)
        items, _, status = await read_response(client, [], True)
        blocks, stop_reason, _ = await read_message(client, [], True)
    assert chat == (thought, "Let me see.", [("weather", oslo), ("weather", koeln)], "tool_calls")
    calls = [("function_call", oslo), ("function_call", koeln)]
    assert (items, status) == (
        [("reasoning", thought), ("message", "Let me see."), *calls],
        "completed",
    )
    said = [block.get("thinking") or block.get("text") or block["input"] for block in blocks]
    assert said == [thought, "Let me see.", {"city": "Oslo"}, {"city": "Köln"}]
    assert stop_reason == "tool_use"


async def test_a_reply_that_is_cut_or_stopped_says_so(clients):
    cut = says(called("Oslo")[:-18], finish="length")
    async with clients(cut, cut, says("one END OF two"), says()) as client:
        items, statuses, status = await read_response(client, [], False)
        assert (items[0][0], statuses, status) == ("function_call", ["incomplete"], "incomplete")
        assert (await read_message(client, [], False))[1] == "max_tokens"
        text = [{"type": "text", "text": "one "}]
        assert await read_message(client, ["END OF"], False) == (text, "stop_sequence", "END OF")
        assert (await read_response(client, [], False))[0] == [("message", "")]


async def test_a_message_may_ask_for_more_tokens_than_the_context_holds(clients):
    async with clients(says("x", finish="length")) as client:
        message = await client.messages.create(**BODIES["/v1/messages"] | {"max_tokens": 8192})
    ((_, call),) = client.calls
    assert len(call.prompt) + call.sampling.max_tokens == 4000
    assert message.stop_reason == "model_context_window_exceeded"


async def test_one_conversation_makes_one_prompt_in_every_dialect(
    clients, chat_template, tiny_model
):
    function = {"name": "weather", "arguments": {"city": "Köln"}}
    arguments = json.dumps(function["arguments"])
    turn = {"role": "assistant", "content": "I will look.", "reasoning": "Hm."}
    result = {"role": "tool", "tool_call_id": "c1", "content": "+9"}
    system = {"role": "system", "content": "Be brief."}
    last = {"role": "user", "content": "And now?"}

    def chat(function):
        call = {"id": "c1", "type": "function", "function": function}
        return [system, *ASKED, turn | {"tool_calls": [call]}, result, last]

    items = [
        {"role": "user", "content": [{"type": "input_text", "text": ASKED[0]["content"]}]},
        {"type": "reasoning", "id": "r", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "I will look."}]},
        {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c1", "output": "+9"},
        last,
    ]
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "text", "text": "I will look.", "cache_control": {"type": "ephemeral"}},
        {"type": "tool_use", "id": "c1", "name": "weather", "input": function["arguments"]},
    ]
    answer = [
        {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "+9"}]},
        {"type": "text", "text": "And now?"},
    ]
    turns = [*ASKED, {"role": "assistant", "content": blocks}, {"role": "user", "content": answer}]
    async with clients(*[says("x")] * 3) as client:
        history = chat(function | {"arguments": arguments})
        await client.chat.create(model="base", messages=history, tools=CHAT_TOOLS)
        await client.responses.create(
            model="base", instructions="Be brief.", input=items, tools=RESPONSE_TOOLS
        )
        asked = {"model": "base", "system": "Be brief.", "messages": turns, "tools": MESSAGE_TOOLS}
        await client.messages.create(max_tokens=9, **asked)
        counted = await client.messages.count_tokens(**asked)
    expected = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        chat(function), CHAT_TOOLS, chat_template=chat_template, add_generation_prompt=True
    )["input_ids"]
    assert [call.prompt for _, call in client.calls] == [expected] * 3
    assert counted.input_tokens == len(expected)


@pytest.mark.parametrize(
    "given",
    [
        {"reasoning": "Hm."},
        {"reasoning_content": "Hm.", "reasoning": "Hm."},
        {"reasoning_text": "Hm."},
        {"thinking": "Hm."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]},
    ],
)
async def test_past_reasoning_reaches_the_prompt_under_any_name(clients, given, tiny_model):
    history = [*ASKED, {"role": "assistant", "content": "Yes."} | given, *ASKED]
    async with clients() as client:
        reply = await client.http.post("/tokenize", json={"model": "base", "messages": history})
    prompt = AutoTokenizer.from_pretrained(tiny_model).decode(reply.json()["tokens"])
    assert "<think>Hm.</think>Yes." in prompt


async def test_a_last_message_of_the_assistant_is_continued_where_the_dialect_says_so(
    clients, tiny_model
):
    begun = {"role": "assistant", "content": "It is"}
    continues = {"continue_final_message": True}
    bodies = [
        ("/v1/chat/completions", {"messages": [*ASKED, begun], "echo": True} | continues),
        ("/v1/chat/completions", {"messages": [*ASKED, begun], "chat_template_kwargs": continues}),
        ("/v1/responses", {"input": [*ASKED, begun | {"status": "incomplete"}]}),
        ("/v1/messages", {"messages": [*ASKED, begun]}),
    ]
    async with clients(*[says(" warm.")] * 4) as client:
        replies = [await client.http.post(path, json=BODIES[path] | more) for path, more in bodies]
    decode = AutoTokenizer.from_pretrained(tiny_model).decode
    assert all(decode(call.prompt).endswith("assistant\nIt is") for _, call in client.calls)
    said = [reply.json()["choices"][0]["message"]["content"] for reply in replies[:2]]
    assert said == ["It is warm.", " warm."]


async def test_a_response_scores_its_text(clients):
    async def script(send):
        await send("a", logprobs=(Logprobs(-1, ((5, -0.5),)),))
        await send("b", logprobs=(Logprobs(-2, ((5, -0.5),)),), finish="length")

    async with clients(script) as client:
        response = await client.responses.create(model="base", input="Hi", top_logprobs=1)
    scores = Response.model_validate(response.to_dict()).output[0].content[0].logprobs
    assert [(each.token, each.logprob, len(each.top_logprobs)) for each in scores] == [
        ("a", -1, 1),
        ("b", -2, 1),
    ]


def turn_with(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("/v1/responses", {"previous_response_id": "resp_1"}, "previous_response_id.*stores no"),
        ("/v1/responses", {"conversation": "c"}, "conversation.*stores no"),
        ("/v1/responses", {"background": True}, "background"),
        ("/v1/responses", {"prompt": {"id": "p"}}, "'prompt'"),
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("/v1/responses", {"tool_choice": {"type": "file_search"}}, "file_search"),
        ("/v1/responses", {"tool_choice": "required"}, "needs tools"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "m"}]}, "stores no"),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input_image",
        ),
        ("/v1/responses", {"input": [{"type": "reasoning"}]}, "input"),
        ("/v1/responses", {"max_output_tokens": 9999}, "max_output_tokens can be at most"),
        ("/v1/messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("/v1/messages", turn_with({"type": "image"}), "'image'"),
        (
            "/v1/messages",
            turn_with({"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}]}),
            "'image'",
        ),
        ("/v1/messages", turn_with({"type": "thinking", "thinking": "x"}), "user cannot have"),
        (
            "/v1/messages",
            {"tool_choice": {"type": "tool", "name": "f"}, "tools": MESSAGE_TOOLS},
            "not among",
        ),
        ("/v1/messages", {"max_tokens": None}, "max_tokens"),
        ("/v1/messages", {"container": "c"}, "container"),
        (
            "/v1/chat/completions",
            {"continue_final_message": True, "add_generation_prompt": True},
            "must be false",
        ),
        (
            "/v1/chat/completions",
            {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}},
            "otherwise",
        ),
        (
            "/v1/chat/completions",
            {"structured_outputs": {"regex": "a", "choice": ["a"]}},
            "exactly one",
        ),
        (
            "/v1/chat/completions",
            {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
            "either it or",
        ),
        ("/v1/chat/completions", {"messages": [ASKED[0] | {"audio": {"id": "a"}}]}, "audio"),
    ],
)
async def test_what_cannot_be_served_is_refused_by_name(clients, path, fields, named):
    async with clients() as client:
        reply = await client.http.post(path, json=BODIES[path] | fields)
    assert reply.status_code == 400
    assert re.search(named, reply.json()["error"]["message"])


async def test_a_stored_response_is_refused_by_name(clients):
    async with clients() as client:
        with pytest.raises(openai.NotFoundError, match="stores no replies"):
            await client.responses.retrieve("resp_1")


async def test_anthropics_key_header_and_errors(clients):
    access = Access(True, {hash_key(b"hush"): ApiKey("team", "keys/a")})
    async with clients(says("x"), key="hush", access=access) as client:
        message = await client.messages.create(**BODIES["/v1/messages"])
        assert message.id == f"msg_{message._request_id}"
        post = client.http.post
        keyed = {"headers": {"x-api-key": "hush"}}
        replies = {
            "authentication_error": await post("/v1/messages", headers={"x-api-key": "other"}),
            "invalid_request_error": await post("/v1/messages/count_tokens", content="{", **keyed),
            "not_found_error": await post("/v1/messages/batches", **keyed),
        }
    for kind, reply in replies.items():
        assert anthropic.types.ErrorResponse.model_validate(reply.json()).error.type == kind


async def fails(send):
    await send("x")
    await send(failure=RequestError("logits are not finite").failure)


async def test_a_stream_that_fails_raises_in_each_client(clients):
    async with clients(*[fails] * 3) as client:
        with pytest.raises(openai.APIError, match="not finite"):
            async with client.responses.stream(**BODIES["/v1/responses"]) as stream:
                await stream.until_done()
        with pytest.raises(anthropic.APIStatusError, match="not finite"):
            await read_message(client, [], True)
        body = BODIES["/v1/responses"] | {"stream": True}
        events = events_in(await client.http.post("/v1/responses", json=body))
    error, failed = map(RESPONSE_EVENT.validate_python, events[-2:])
    assert (error.code, failed.response.status) == ("internal_error", "failed")


@pytest.mark.parametrize(
    ("path", "first", "event"),
    [
        ("/v1/responses", "response.created", RESPONSE_EVENT),
        ("/v1/messages", "message_start", MESSAGE_EVENT),
    ],
)
async def test_a_stream_that_a_keep_alive_began_is_whole(clients, path, first, event, monkeypatch):
    monkeypatch.setattr(handler, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    has_begun = asyncio.Event()

    async def slow(send):
        await has_begun.wait()
        await says("<think>Hm.</think>Yes.")(send)

    async with (
        clients(slow) as client,
        client.http.stream("POST", path, json=BODIES[path] | {"stream": True}) as reply,
    ):
        has_begun.set()
        await reply.aread()
    kinds = [event.validate_python(each).type for each in events_in(reply)]
    assert reply.text.startswith(": keep-alive") and kinds[0] == first
    assert re.findall(r"(?m)^event: (.*)", reply.text) == kinds


async def test_a_request_is_found_by_its_clients_id_and_by_its_replys(clients):
    async with clients(says("x"), says("x")) as client:
        named = {"x-request-id": "trip-7/ü".encode()}
        first = await client.http.post("/v1/responses", json=BODIES["/v1/responses"], headers=named)
        own = first.headers["x-request-id"]
        # A client that names its request after another's does not take that one's place.
        copied = {"x-request-id": own}
        await client.http.post("/v1/messages", json=BODIES["/v1/messages"], headers=copied)
        for asked in ("trip-7/ü", own, first.json()["id"]):
            found = (await client.http.admin.get(f"/admin/requests/{asked}")).json()
            assert (found["id"], found["clientRequestId"]) == (own, "trip-7/ü")
