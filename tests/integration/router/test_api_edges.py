"""Requests and replies at the edges of each dialect."""

import json

import anthropic
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from lorakeet_core.protocol.generate import Logprobs
from support import tool_templates

CHAT = "/v1/chat/completions"
ASKED = [{"role": "user", "content": "Is Oslo warm?"}]
CONTEXT = 4000


@pytest.fixture
def chat_template():
    return tool_templates.HERMES


def says(text, finish="stop"):
    async def script(send):
        await send(text + "<|end|>" if finish == "stop" else text, finish=finish)

    return script


async def post(http, path, **fields):
    return await http.post(path, json={"model": "base"} | fields)


@pytest.mark.parametrize(("rest", "finish"), [("True}}\n</tool_call>", "stop"), ("tr", "length")])
async def test_half_a_call_in_a_message_is_not_run(route, rest, finish):
    deleted = []

    def delete(path: str, dry_run: bool = False) -> str:
        deleted.append((path, dry_run))
        return "done"

    begun = '<tool_call>\n{"name": "delete", "arguments": {"path": "a", "dry_run": '
    async with (
        route(says(begun + rest, finish), says("Sorry."), max_model_len=CONTEXT) as http,
        anthropic.AsyncAnthropic(base_url=str(http.base_url), api_key="k") as client,
    ):
        model = AnthropicModel("base", provider=AnthropicProvider(anthropic_client=client))
        await pydantic_ai.Agent(model, tools=[delete]).run("What would deleting a do?")
    assert deleted == []


async def test_a_message_may_have_only_a_few_keys_of_its_own(route):
    keys = {f"key{number}": 1 for number in range(1000)}
    async with route() as http:
        reply = await post(http, "/tokenize", messages=[ASKED[0] | keys])
    assert (reply.status_code, reply.json().get("error", {}).get("param")) == (400, "messages")


async def test_an_echo_is_limited_though_its_prompt_is_truncated(route):
    messages = [*ASKED, {"role": "assistant", "content": "the quick brown fox " * 20_000}]
    fields = {"echo": True, "n": 128, "truncate_prompt_tokens": 4, "max_tokens": 1}
    async with route() as http:
        reply = await post(http, CHAT, messages=messages, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "echo")


async def test_a_message_that_fits_is_not_truncated_for_a_generous_max_tokens(route):
    async with route(*[says("Yes.")] * 3, max_model_len=CONTEXT) as http:
        await post(http, "/v1/messages", messages=ASKED, max_tokens=10)
        for most in (CONTEXT - 1, 2 * CONTEXT):
            fields = {"max_tokens": most, "truncate_prompt_tokens": -1}
            assert (await post(http, "/v1/messages", messages=ASKED, **fields)).status_code == 200
    whole, *others = (call.prompt for _, call in http.seen.calls)
    assert others == [whole, whole]


async def test_a_prompt_that_is_only_scored_is_truncated_to_all_that_fits(route):
    async with route(says("x", "length"), max_model_len=CONTEXT) as http:
        fields = {"prompt": [5] * 5000, "max_tokens": 0, "truncate_prompt_tokens": -1}
        reply = await post(http, "/v1/completions", **fields)
    assert reply.json()["usage"]["prompt_tokens"] == CONTEXT - 1


async def test_automatic_truncation_blames_a_reply_that_cannot_fit(route):
    async with route(max_model_len=CONTEXT) as http:
        fields = {"input": ASKED, "truncation": "auto", "max_output_tokens": 2 * CONTEXT}
        error = (await post(http, "/v1/responses", **fields)).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "max_output_tokens")


@pytest.mark.parametrize("key", ["tool_calls", "reasoning_content"])
@pytest.mark.parametrize(
    ("path", "field"), [("/v1/responses", "input"), ("/v1/messages/count_tokens", "messages")]
)
async def test_a_chat_completions_turn_is_not_silently_cut_down(route, path, field, key):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    turn = {"role": "assistant", "content": "", key: [call] if key == "tool_calls" else "Hm."}
    async with route() as http:
        reply = await post(http, path, **{field: [*ASKED, turn, *ASKED]})
    assert reply.status_code == 400
    assert key in reply.json()["error"]["message"]


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_a_prompt_is_scored_and_counted_once_across_a_failover(route, is_streamed):
    def scored(text, *, then_dies=False):
        async def script(send):
            asked = send.request
            count = 0 if asked.sampling.prompt_logprobs is None else len(asked.prompt) - 1
            scores = {"logprobs": (Logprobs(-1),), "prompt_logprobs": (Logprobs(-2),) * count}
            await send(text, finish=None if then_dies else "length", **scores)
            if then_dies:
                send.die()

        return script

    fields = {"prompt": [5, 6, 7], "echo": True, "logprobs": 0, "max_tokens": 2}
    if is_streamed:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    async with route(scored("a", then_dies=True), scored("b"), agents=2) as http:
        reply = await post(http, "/v1/completions", **fields)
    texts = reply.text.split("data: ")[1:-1] if is_streamed else [reply.text]
    chunks = list(map(json.loads, texts))
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"]]
    assert scores == [None, -2, -2, -1, -1]
    assert chunks[-1]["usage"]["total_tokens"] == 5
    assert [call.sampling.prompt_logprobs for _, call in http.seen.calls] == [0, None]
