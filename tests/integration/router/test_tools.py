"""The `openai` client's tool calls and sampling options, in front of scripted agents."""

import asyncio
import contextlib
import json

import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from lorakeet_core.errors import RequestError, Unavailable
from lorakeet_core.protocol.generate import Logprobs
from support import tool_templates

ROOMY = {"max_model_len": 4000}
ASKED = [{"role": "user", "content": "Is Köln or Oslo warmer?"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Says <how> warm it is.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
REPLIES = {
    tool_templates.HERMES: "\n".join(
        f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
        for city in ("Köln", "Oslo")
    ),
    tool_templates.LLAMA: "; ".join(
        f'{{"name": "weather", "parameters": {{"city": "{city}"}}}}' for city in ("Köln", "Oslo")
    ),
}
REPLIES[None] = REPLIES[tool_templates.HERMES]
every_template = pytest.mark.parametrize("chat_template", REPLIES, ids=["hermes", "llama", "plain"])


def says(text):
    async def script(send):
        with contextlib.suppress(ConnectionError):
            for character in text:
                await send(character)
            await send("<|end|>", finish="stop")

    return script


@pytest.fixture
def chat(route):
    @contextlib.asynccontextmanager
    async def chat(*scripts, **options):
        async with (
            route(*scripts, **ROOMY | options) as http,
            openai.AsyncOpenAI(
                base_url=f"{http.base_url}/v1", api_key="k", max_retries=0
            ) as client,
        ):
            yield client.chat.completions, http.seen.calls

    return chat


def cities(message):
    return [json.loads(call.function.arguments)["city"] for call in message.tool_calls]


@every_template
async def test_several_calls_come_whole_and_streamed(chat, chat_template):
    ask = {"model": "base", "messages": ASKED, "tools": [WEATHER]}
    async with chat(*[says(REPLIES[chat_template])] * 2) as (completions, calls):
        whole = await completions.create(**ask)
        async with completions.stream(**ask) as stream:
            chunks = [event.chunk async for event in stream if event.type == "chunk"]
            streamed = await stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        assert (cities(choice.message), choice.finish_reason) == (["Köln", "Oslo"], "tool_calls")
        assert not choice.message.content
        assert len({call.id for call in choice.message.tool_calls}) == 2
    for reply in (whole, *chunks):
        type(reply).model_validate(reply.to_dict())
    assert [call.sampling.logits_params for _, call in calls] == [None, None]


@every_template
async def test_results_go_back_as_the_template_wants_them(chat, chat_template, tiny_model):
    class Weather(pydantic.BaseModel):
        city: str

    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    async with chat(says(REPLIES[chat_template]), says("Köln.")) as (completions, calls):
        first = await completions.parse(model="base", messages=ASKED, tools=tools)
        one, other = (message := first.choices[0].message).tool_calls
        assert one.function.parsed_arguments == Weather(city="Köln")
        results = [
            {"role": "tool", "tool_call_id": other.id, "content": [{"type": "text", "text": "-3"}]},
            {"role": "tool", "tool_call_id": one.id, "content": "+9"},
        ]
        history = [*ASKED, message, *results]
        second = await completions.create(model="base", messages=history, tools=tools)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Köln.", "stop")
    prompt = AutoTokenizer.from_pretrained(tiny_model).decode(calls[1][1].prompt)
    order = ['{"city": "Köln"}', '{"city": "Oslo"}', "-3", "+9"]
    if chat_template == tool_templates.LLAMA:
        order = ['{"city": "Köln"}', "ipython\n+9", '{"city": "Oslo"}', "ipython\n-3"]
    assert sorted(order, key=prompt.index) == order and '"Weather"' in prompt


@pytest.mark.parametrize("chat_template", [tool_templates.HERMES, tool_templates.LLAMA], ids="hl")
async def test_the_prompt_is_that_of_transformers(chat, chat_template, tiny_model):
    def history(role, arguments):
        call = {
            "id": "1",
            "type": "function",
            "function": {"name": "weather", "arguments": arguments},
        }
        return [
            {"role": role, "content": "Be brief."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "+9", "tool_call_id": "1"},
        ]

    variables = {"enable_thinking": False}
    async with chat(says("x")) as (completions, calls):
        await completions.create(
            model="base",
            messages=history("developer", '{"city":"Köln"}'),
            tools=[WEATHER],
            extra_body={"chat_template_kwargs": variables},
        )
    assert calls[0][1].prompt == AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        history("system", {"city": "Köln"}),
        [WEATHER],
        chat_template=chat_template,
        add_generation_prompt=True,
        return_dict=False,
        **variables,
    )


async def test_tool_choice_none_and_one_call_at_a_time(chat):
    ask = {"model": "base", "messages": ASKED, "tools": [WEATHER]}
    async with chat(*[says(REPLIES[None])] * 2) as (completions, _):
        (none,) = (await completions.create(**ask, tool_choice="none")).choices
        (one,) = (await completions.create(**ask, parallel_tool_calls=False)).choices
    assert (none.message.content, none.message.tool_calls) == (REPLIES[None], None)
    assert (cities(one.message), one.finish_reason) == (["Köln"], "tool_calls")


@pytest.mark.parametrize("chat_template", ["{{ tools }}{{ messages }}"])
async def test_a_form_of_calls_that_we_cannot_read_is_refused(chat):
    async with chat() as (completions, _):
        with pytest.raises(openai.BadRequestError, match="form that cannot be read"):
            await completions.create(model="base", messages=ASKED, tools=[WEATHER])


async def test_the_agent_that_takes_over_is_told_how_much_is_reply(chat):
    async def fails(send):
        await send("{")
        await send('"')
        await send(failure=Unavailable("leaving").failure)

    async with chat(fails, says('a":1}'), agents=2) as (completions, calls):
        reply = await completions.create(
            model="base", messages=ASKED, response_format={"type": "json_object"}
        )
    assert reply.choices[0].message.content == '{"a":1}'
    assert [call.sampling.logits_params.continued for _, call in calls] == [0, 2]


async def test_the_stream_helper_copes_with_choices_that_begin_out_of_order(chat):
    last_has_spoken = asyncio.Event()

    async def by_seed(send):
        number = send.request.sampling.seed
        if number == 1:
            await last_has_spoken.wait()
            await asyncio.sleep(0.05)
        await send(str(number), finish="stop", logprobs=(Logprobs(-number),))
        if number == 2:
            last_has_spoken.set()

    ask = {"model": "base", "messages": ASKED, "n": 3, "seed": 0, "logprobs": True}
    async with chat(*[by_seed] * 3) as (completions, _), completions.stream(**ask) as stream:
        choices = (await stream.get_final_completion()).choices
    assert [(c.message.role, c.message.content) for c in choices] == [
        ("assistant", n) for n in "012"
    ]
    assert [[each.logprob for each in c.logprobs.content] for c in choices] == [[0], [-1], [-2]]


async def test_one_choice_that_fails_ends_them_all(chat):
    async def goes_on(send):
        await send("x")
        await asyncio.Event().wait()

    async def fails(send):
        await send(failure=RequestError("logits are not finite").failure)

    async with chat(goes_on, fails) as (completions, _):
        with pytest.raises(openai.InternalServerError, match="not finite"):
            await completions.create(model="base", messages=ASKED, n=2)


@pytest.mark.parametrize("chat_template", [tool_templates.OPENS_THOUGHT], ids=[""])
async def test_a_call_that_is_only_pondered_is_reasoning(chat):
    thought = f"Maybe {REPLIES[None]}? No."
    async with chat(says(f"{thought}\n</think>\n\nKöln.")) as (completions, _):
        reply = await completions.create(model="base", messages=ASKED, tools=[WEATHER])
    (choice,) = reply.choices
    assert (choice.message.reasoning, choice.message.content) == (thought, "Köln.")
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")
    assert reply.usage.completion_tokens_details.reasoning_tokens > len(thought)


@pytest.mark.parametrize("chat_template", [tool_templates.PYTHON], ids=[""])
async def test_arguments_come_in_pieces_and_a_broken_call_stays_unfinished(chat):
    ask = {"model": "base", "messages": ASKED, "tools": [WEATHER]}
    scripts = says('[weather(city="Köln")]'), says('[weather(city="Köln"]')
    async with chat(*scripts) as (completions, _):
        chunks = [chunk.choices[0] async for chunk in await completions.create(**ask, stream=True)]
        (broken,) = (await completions.create(**ask)).choices
    pieces = [call.function.arguments for each in chunks for call in each.delta.tool_calls or ()]
    assert ("".join(pieces), chunks[-1].finish_reason) == ('{"city": "Köln"}', "tool_calls")
    assert "ö" in pieces
    (call,) = broken.message.tool_calls
    assert (call.function.arguments, broken.finish_reason) == ('{"city": "Köln"', "stop")


@pytest.mark.parametrize(
    "chat_template",
    ["{% for t in tools %}<tool_call>{{ t.function.description + '!' }}{% endfor %}{{ messages }}"],
)
async def test_a_tool_needs_no_description_even_if_the_template_does(chat):
    bare = {"type": "function", "function": {"name": "now"}}
    async with chat(says("x")) as (completions, _):
        reply = await completions.create(model="base", messages=ASKED, tools=[bare])
    assert reply.choices[0].message.content == "x"


@pytest.mark.parametrize("chat_template", ["{{ messages[0].reasoning_content }}"])
async def test_what_gateways_and_vllm_clients_add_is_accepted(chat, tiny_model):
    dumped = {"role": "assistant", "content": "Oslo", "refusal": "", "reasoning_content": "Hm."}
    dumped |= {"provider_specific_fields": {"refusal": None}, "cache_control": {"type": "x"}}
    defaults = {"use_beam_search": False, "length_penalty": 1.0, "bad_words": [], "priority": 0}
    async with chat(says("x")) as (completions, calls):
        await completions.create(model="base", messages=[dumped], stop="", extra_body=defaults)
        with pytest.raises(openai.BadRequestError, match="use response_format"):
            await completions.create(model="base", messages=ASKED, extra_body={"guided_json": {}})
    assert AutoTokenizer.from_pretrained(tiny_model).decode(calls[0][1].prompt) == "Hm."


async def test_past_calls_are_bounded(chat):
    calls = [{"function": {"name": "f", "arguments": ""}}] * 10_001
    async with chat() as (completions, _):
        with pytest.raises(openai.BadRequestError, match="over 10000 tool calls"):
            await completions.create(
                model="base", messages=[{"role": "assistant", "tool_calls": calls}]
            )


async def test_stop_strings_count_when_only_the_end_of_a_schema_is_put_off(chat):
    ask = {"model": "base", "messages": ASKED, "response_format": {"type": "json_object"}}
    async with chat(says('{"a":1}')) as (completions, _):
        reply = await completions.create(**ask, stop=":", extra_body={"ignore_eos": True})
    assert reply.choices[0].message.content == '{"a"'
