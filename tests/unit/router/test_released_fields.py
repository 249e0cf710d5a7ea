"""Values that ask for nothing, which clients send and a release has accepted."""

import json

import pytest

from lorakeet_router.api.bodies.fields import parse_body
from lorakeet_router.api.completions.requests import ChatBody, CompletionBody

ZERO = ("frequency_penalty", "min_p", "min_tokens", "presence_penalty", "top_logprobs")
NUMBERS = dict.fromkeys(ZERO, 0) | dict.fromkeys(("best_of", "n", "repetition_penalty"), 1)
OTHERS = {
    **dict.fromkeys(("echo", "include_obfuscation", "logprobs"), False),
    **{"annotations": [], "tool_calls": [], "tools": [], "logit_bias": {}, "suffix": ""},
    **{"modalities": ["text"], "response_format": {"type": "text"}, "tool_choice": "none"},
}
TURNS = [
    {"role": role, "content": "x", "tool_calls": [], "annotations": []}
    for role in ("system", "user", "assistant")
]


@pytest.mark.parametrize("number", [int, float])
@pytest.mark.parametrize(
    ("kind", "given"), [(ChatBody, {"messages": TURNS}), (CompletionBody, {"prompt": "x"})]
)
def test_they_are_still_accepted(kind, given, number):
    numbers = {key: number(value) for key, value in NUMBERS.items()}
    body = parse_body(kind, json.dumps({"model": "a"} | given | numbers | OTHERS).encode())
    request = body.request()
    assert (request.n, request.logprobs, request.tools, request.constraint) == (1, None, None, None)
    assert (body.min_tokens, body.repetition_penalty) == (0, 1)
