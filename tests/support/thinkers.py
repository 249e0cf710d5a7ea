"""A scripted model that thinks before it answers, and what its replies must be on any engine.

It would always answer `ANSWER`, so any other answer is a grammar's doing. Its thought fits no
grammar, so it is whole only if the grammar left it free.
"""

import json
import re
import shutil

import pytest
from tokenizers import AddedToken

from support import tool_templates

ANSWER = "Hello there!"
_END = "<|return|>"
_CUE = "<|ponder|>"
_CALL = '{"name": "unlock", "arguments": {"gate": "south"}}'
_PONDERED = f"Perhaps <tool_call>{_CALL}</tool_call> or not."
_ANALYSIS = "User greets."
SPECIAL = [_CUE, "<think>", "</think>", "<|channel|>", "<|message|>", _END]
LINES = [
    [_CUE, "<think>", "Perhaps ", "<tool_call>", _CALL, "</tool_call>", " or not.", "</think>"],
    ["</think>", ANSWER, _END],
    # After a tag that comes twice, a presence penalty turns the model to its second choice.
    ["assistant", "<|channel|>", "analysis", "<|message|>", _ANALYSIS, "<|end|>", "<|start|>"],
    ["<|start|>", "assistant"],
    ["<|channel|>", "final", "<|message|>", ANSWER],
]
_THOUGHT = "<think>{{ m.reasoning }}</think>"
TEMPLATES = {
    "opened": tool_templates.template(tool_templates.TAGGED, _THOUGHT, "<think>"),
    "opening": tool_templates.template(tool_templates.TAGGED, _THOUGHT, _CUE),
    "xml": tool_templates.template(tool_templates.QWEN_CALLS, _THOUGHT, "<think>"),
    "harmony": tool_templates.HARMONY,
}
"""By the name of each adapter. The thought of `opened` and `xml` is opened by their prompts."""

_PROPERTIES = {
    "gate": {"enum": ["north"]},
    "turns": {"type": "integer", "minimum": 7, "maximum": 7},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_SCHEMA |= {"additionalProperties": False}
_FITTING = {"gate": "north", "turns": 7}
_FUNCTION = {"name": "unlock", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_FORMAT = {"type": "json_schema", "json_schema": {"name": "gate", "schema": _SCHEMA}}
# The script does not say whether another call follows, so either could come.
_ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
_CASES = {
    "free": ({}, ANSWER.__eq__),
    "tools": ({"tools": _TOOLS}, ANSWER.__eq__),
    "strict": ({"tools": [_TOOLS[0] | {"function": _FUNCTION | {"strict": True}}]}, ANSWER.__eq__),
    "schema": ({"response_format": _FORMAT}, lambda text: json.loads(text) == _FITTING),
    "regex": ({"structured_outputs": {"regex": "[0-9]{3}-x"}}, re.compile("[0-9]{3}-x").fullmatch),
    "required": ({"tools": _TOOLS} | _ONE_CALL, "".__eq__),
}
every_case = pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name in TEMPLATES for case in _CASES]
)


def add_tokens(tokenizer):
    """Add the tokens of `LINES`, and an end token other than Harmony's end of a message."""
    tokenizer.add_tokens([AddedToken(text, special=True) for text in SPECIAL], special_tokens=True)
    known = tokenizer.get_vocab()
    tokenizer.add_tokens(list({text: 0 for line in LINES for text in line if text not in known}))
    tokenizer.eos_token = _END


def copy_with_templates(adapter, tokenizer, folder):
    """Put a copy of an adapter in `folder` for each of the templates."""
    for name, template in TEMPLATES.items():
        shutil.copytree(adapter, folder / name)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder / name)
        ends = {"eos_token_id": tokenizer.eos_token_id}
        (folder / name / "generation_config.json").write_text(json.dumps(ends))


def assert_thought_is_free_and_apart(cluster, name, case):
    fields, fits = _CASES[case]
    asked = {"model": name, "messages": [{"role": "user", "content": "Hi."}], "max_tokens": 300}
    asked |= {"temperature": 0, "presence_penalty": 2, "extra_body": fields}
    create = cluster.client.chat.completions.create
    choice = create(**asked).choices[0]
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    assert message.reasoning == (_ANALYSIS if name == "harmony" else _PONDERED)
    assert fits(message.content or ""), message.content
    if case == "required":
        assert (calls, choice.finish_reason) == ([("unlock", _FITTING)], "tool_calls")
    else:
        assert (calls, choice.finish_reason) == ([], "stop")
    deltas = [event.choices[0].delta.model_dump() for event in create(**asked, stream=True)]
    for key in ("reasoning", "content"):
        assert "".join(each.get(key) or "" for each in deltas) == (getattr(message, key) or "")
    assert any(each["tool_calls"] for each in deltas) == bool(calls)
