"""Writes one chat for each of the three APIs. It is given in the shape of a chat completion."""

import json
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    path: str
    body: Callable[..., dict]
    signs: dict[str, str]
    """What a reply holds if it has a whole call, or a thought."""


def _chat(messages, tools=(), required=False, schema=None, **more):
    body = {"messages": messages}
    if tools:
        body["tools"] = [{"type": "function", "function": tool} for tool in tools]
    if required:
        body["tool_choice"] = "required"
    if schema:
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": schema},
        }
    return body | more


def _responses(messages, tools=(), required=False, schema=None, max_tokens=None, **more):
    body = {"input": list(map(_item, messages)), "max_output_tokens": max_tokens}
    if tools:
        body["tools"] = [{"type": "function", "strict": False} | tool for tool in tools]
    if required:
        body["tool_choice"] = "required"
    if schema:
        body["text"] = {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
    return body | more


def _item(message):
    if message["role"] == "tool":
        result = {"call_id": message["tool_call_id"], "output": message["content"]}
        return {"type": "function_call_output"} | result
    if calls := message.get("tool_calls"):
        return {"type": "function_call", "call_id": calls[0]["id"]} | calls[0]["function"]
    return message


def _messages(messages, tools=(), required=False, schema=None, **more):
    body = {"messages": list(map(_turn, messages))}
    if tools:
        body["tools"] = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
            for t in tools
        ]
    if required:
        body["tool_choice"] = {"type": "any"}
    if schema:
        body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    return body | more


def _turn(message):
    if message["role"] == "tool":
        result = {"tool_use_id": message["tool_call_id"], "content": message["content"]}
        return {"role": "user", "content": [{"type": "tool_result"} | result]}
    if calls := message.get("tool_calls"):
        function = calls[0]["function"]
        use = {"id": calls[0]["id"], "name": function["name"]}
        use["input"] = json.loads(function["arguments"])
        return {"role": "assistant", "content": [{"type": "tool_use"} | use]}
    return message


DIALECTS = {
    "chat": Dialect(
        "/v1/chat/completions",
        _chat,
        {"call": '"finish_reason":"tool_calls"', "thought": '"reasoning":"'},
    ),
    "responses": Dialect(
        "/v1/responses", _responses, {"call": '"type":"function_call"', "thought": "reasoning_text"}
    ),
    "messages": Dialect(
        "/v1/messages", _messages, {"call": '"stop_reason":"tool_use"', "thought": '"thinking":"'}
    ),
}
