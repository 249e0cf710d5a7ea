"""A random model knows no JSON, so whatever fits a schema here is the grammar's doing."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

CHAT = [{"role": "user", "content": "Describe a bird."}]
MODELS = ["tiny", "a", "hermes", "llama", "foreign"]
STRING = re.compile(r'"(?:[^"\\]|\\.)*(?:"|\\?$)')
MOST_WHITESPACE = 25


class Wing(pydantic.BaseModel):
    side: Literal["left", "右"]
    feathers: int = pydantic.Field(ge=0, le=999)


class Bird(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=8)
    wings: list[Wing] = pydantic.Field(min_length=1, max_length=2)
    talks: bool | None


def objects(values):
    def described(fields, least):
        required = list(fields)[:least]
        return {
            "type": "object",
            "properties": fields,
            "required": required,
            "additionalProperties": False,
        }

    names = st.sampled_from(["a", "größe", 'quo"te', "<|end|>", ""])
    return st.builds(described, st.dictionaries(names, values, max_size=3), st.integers(0, 3))


LEAVES = st.sampled_from(
    [
        {"type": ["boolean", "null"]},
        {"type": "integer", "minimum": -5, "exclusiveMaximum": 120, "multipleOf": 5},
        {"type": "number", "minimum": 0.5, "maximum": 2},
        {"type": "string", "minLength": 2, "maxLength": 6},
        {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
        {"type": "string", "format": "ipv4"},
        {"enum": ["🦜", 1, None, "<tool_call>", "a\nb"]},
        {"const": {"x": [1]}},
    ]
)
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: (
        objects(inner)
        | inner.map(lambda item: {"type": "array", "items": item, "maxItems": 3})
        | st.lists(inner, min_size=1, max_size=2).map(lambda options: {"anyOf": options})
    ),
    max_leaves=5,
)


def fitting(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}


def assert_little_whitespace(text):
    assert max(map(len, re.findall(r"\s*", STRING.sub("x", text)))) <= MOST_WHITESPACE


def test_replies_that_stop_fit_their_schema(cluster):
    finishes = []

    @settings(max_examples=80)
    @given(SCHEMAS, st.sampled_from(MODELS), st.integers(0, 999))
    def check(schema, model, seed):
        reply = cluster.client.chat.completions.create(
            model=model,
            messages=CHAT,
            response_format=fitting(schema),
            seed=seed,
            n=3,
            max_tokens=150,
        )
        for choice in reply.choices:
            assert_little_whitespace(choice.message.content)
            finishes.append(choice.finish_reason)
            if choice.finish_reason == "stop":
                checker = jsonschema.FormatChecker()
                jsonschema.validate(
                    json.loads(choice.message.content), schema, format_checker=checker
                )

    check()
    assert finishes.count("stop") > 0.8 * len(finishes)


def bias_for(cluster, model, **biases):
    def token(text):
        body = {"model": model, "prompt": text, "add_special_tokens": False}
        return cluster.http.post(f"{cluster.url}/tokenize", json=body).json()["tokens"][-1]

    return {token(text): bias for text, bias in biases.items()}


def test_a_model_that_wants_only_whitespace_still_ends_its_object(client, cluster):
    biases = bias_for(cluster, "a", **{"\n": 100, " ": 100, "\t": 100, "}": 50})
    (choice,) = client.chat.completions.create(
        model="a", messages=CHAT, response_format={"type": "json_object"}, logit_bias=biases, seed=0
    ).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == ({}, "stop")
    assert_little_whitespace(choice.message.content)


@pytest.mark.parametrize("model", ["a", "foreign"])
def test_the_parse_and_stream_helpers(client, model):
    ask = {"model": model, "messages": CHAT, "response_format": Bird, "seed": 1}
    bird = client.chat.completions.parse(**ask).choices[0].message.parsed
    with client.chat.completions.stream(**ask) as stream:
        (done,) = (event for event in stream if event.type == "content.done")
    assert isinstance(bird, Bird) and done.parsed == bird
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**ask, max_tokens=3)


TOOLS = [openai.pydantic_function_tool(kind) for kind in (Wing, Bird)]
BIRD = {"type": "function", "function": {"name": "Bird"}}
ONLY_BIRDS = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [BIRD]}}


@pytest.mark.parametrize("model", ["a", "hermes", "llama"])
@pytest.mark.parametrize(
    ("choice", "names"), [("required", {"Wing", "Bird"}), (BIRD, {"Bird"}), (ONLY_BIRDS, {"Bird"})]
)
def test_tool_choice_forces_calls_that_fit(client, cluster, model, choice, names):
    ask = {"model": model, "messages": CHAT, "tools": TOOLS, "tool_choice": choice, "seed": 0}
    ask |= {"n": 8, "logit_bias": {1: 6}, "temperature": 2}
    whole = client.chat.completions.parse(**ask)
    with client.chat.completions.stream(**ask) as stream:
        streamed = stream.get_final_completion()
    made = [
        [
            [call.function.parsed_arguments for call in each.message.tool_calls]
            for each in reply.choices
        ]
        for reply in (whole, streamed)
    ]
    assert made[0] == made[1]
    assert {type(arguments).__name__ for calls in made[0] for arguments in calls} == names
    assert {(c.finish_reason, c.message.content) for c in whole.choices} == {("tool_calls", None)}
    assert choice != BIRD or {len(calls) for calls in made[0]} == {1}


@pytest.mark.parametrize(
    ("model", "opener"), [("hermes", "<tool_call>"), ("llama", "<|python_tag|>")]
)
def test_a_strict_tool_that_the_model_chooses_gets_arguments_that_fit(cluster, model, opener):
    def ask(bias):
        return (
            cluster.client.chat.completions.create(
                model=model,
                messages=CHAT,
                tools=TOOLS[:1],
                parallel_tool_calls=False,
                logit_bias=bias_for(cluster, model, **{opener: bias}),
                seed=0,
                max_tokens=200,
            )
            .choices[0]
            .message
        )

    (call,) = ask(100).tool_calls
    assert Wing.model_validate_json(call.function.arguments)
    assert (text := ask(-100)).content and not text.tool_calls


def test_tools_and_a_format_together_give_one_or_the_other(cluster):
    ask = {"model": "hermes", "messages": CHAT, "tools": TOOLS[:1], "response_format": Wing}
    reply = cluster.client.chat.completions.parse(
        **ask, n=16, seed=0, parallel_tool_calls=False, temperature=2
    )
    kinds = {(bool(c.message.parsed), bool(c.message.tool_calls)) for c in reply.choices}
    assert kinds == {(True, False), (False, True)}


def test_a_schema_that_is_too_intricate_is_refused_and_harms_no_other_reply(cluster):
    def ask(schema, **options):
        return (
            cluster.client.chat.completions.create(
                model="a", messages=CHAT, response_format=fitting(schema), seed=0, **options
            )
            .choices[0]
            .message.content
        )

    long = {"type": "array", "items": {"type": "boolean"}, "minItems": 100, "maxItems": 100}
    chain = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(9000)}
    intricate = {"$ref": "#/$defs/d0", "$defs": chain | {"d9000": {"type": "object"}}}
    expected = ask(long)
    with ThreadPoolExecutor() as threads:
        others = [threads.submit(ask, long) for _ in range(4)]
        with pytest.raises(openai.BadRequestError, match="schema") as caught:
            ask(intricate)
    assert (caught.value.code, caught.value.param) == ("invalid_schema", "response_format")
    assert [other.result() for other in others] == [expected] * 4
