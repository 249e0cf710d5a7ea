"""Clients and agent frameworks on their default settings, with only the base URL changed."""

import json

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
import pytest

from support.parrot import REPORT, THOUGHT

QUESTION = "How warm is Oslo?"


class Report(pydantic.BaseModel):
    city: str
    degrees: int


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture(autouse=True)
def base_urls(cluster, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{cluster.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "any")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", cluster.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "any")
    monkeypatch.setenv("NO_PROXY", "*")
    agents.set_tracing_disabled(True)


@pytest.fixture
def weather():
    def weather(city: str) -> str:
        """Say how warm a city is."""
        weather.asked.append(city)
        return "9 degrees"

    weather.asked = []
    return weather


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_openai_clients_responses_helpers(is_streamed):
    tools = [openai.pydantic_function_tool(Place, name="weather")]
    history = [{"role": "user", "content": QUESTION}]

    def respond():
        asked = {"model": "parrot", "input": history, "tools": tools, "text_format": Report}
        with openai.OpenAI() as client:
            if not is_streamed:
                return client.responses.parse(**asked)
            with client.responses.stream(**asked) as stream:
                return stream.get_final_response()

    thought, call = respond().output
    assert (thought.content[0].text, call.parsed_arguments) == (THOUGHT, Place(city="Oslo"))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "9 degrees"}
    history += [thought, call, result]
    assert respond().output_parsed == Report(**REPORT)


async def test_the_openai_agents_sdk(weather):
    tools = [agents.function_tool(weather)]
    agent = agents.Agent(
        "guide", instructions="Help.", model="parrot", tools=tools, output_type=Report
    )
    whole = await agents.Runner.run(agent, QUESTION)
    streamed = agents.Runner.run_streamed(agent, QUESTION)
    assert [event async for event in streamed.stream_events()]
    assert whole.final_output == streamed.final_output == Report(**REPORT)
    assert weather.asked == ["Oslo", "Oslo"]


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
@pytest.mark.parametrize("is_streamed", [False, True])
async def test_pydantic_ai(weather, provider, is_streamed):
    agent = pydantic_ai.Agent(f"{provider}:parrot", tools=[weather], output_type=Report)
    async with agent:
        if is_streamed:
            async with agent.run_stream(QUESTION) as stream:
                output = await stream.get_output()
        else:
            output = (await agent.run(QUESTION)).output
    assert (weather.asked, output) == (["Oslo"], Report(**REPORT))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_anthropic_client(is_streamed):
    tools = [{"name": "weather", "input_schema": Place.model_json_schema()}]
    history = [{"role": "user", "content": QUESTION}]
    asked = {"model": "parrot", "system": "Help.", "messages": history, "tools": tools}
    with anthropic.Anthropic() as client:

        def respond(**more):
            if not is_streamed:
                return client.messages.parse(max_tokens=99, **asked, **more)
            with client.messages.stream(max_tokens=99, **asked, **more) as stream:
                return stream.get_final_message()

        first = respond()
        usage = first.usage
        counted = client.messages.count_tokens(**asked).input_tokens
        assert counted == usage.input_tokens + usage.cache_read_input_tokens
        thought, call = first.content
        assert (thought.thinking, call.input) == (THOUGHT, {"city": "Oslo"})
        assert first.stop_reason == "tool_use"
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "9 degrees"}
        history += [
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [result]},
        ]
        second = respond(output_format=Report)
    assert (second.parsed_output, second.stop_reason) == (Report(**REPORT), "end_turn")
    assert second.usage.cache_read_input_tokens > 0


def test_the_anthropic_clients_tool_runner(weather):
    with anthropic.Anthropic() as client:
        last = client.beta.messages.tool_runner(
            model="parrot",
            max_tokens=99,
            tools=[anthropic.beta_tool(weather)],
            messages=[{"role": "user", "content": QUESTION}],
        ).until_done()
    assert (weather.asked, json.loads(last.content[0].text)) == (["Oslo"], REPORT)
