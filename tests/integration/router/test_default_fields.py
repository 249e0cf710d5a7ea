"""A model's sampling defaults fill in each field that a request leaves out, and no other."""

import pytest

from lorakeet_core.protocol.generate import LogitsParams
from lorakeet_core.protocol.tokenizer import SamplingDefaults

CHAT = {"model": "base", "messages": [{"role": "user", "content": "Hi"}]}


async def answers(send):
    await send("fine", finish="length")


@pytest.mark.parametrize(
    ("field", "default", "given"),
    [
        ("temperature", 0.5, 0),
        ("top_p", 0.5, 1),
        ("top_k", 5, 0),
        ("min_p", 0.5, 0),
        ("repetition_penalty", 1.5, 1),
        ("presence_penalty", 0.5, 0),
        ("frequency_penalty", 0.5, 0),
        ("max_tokens", 20, 30),
    ],
)
async def test_a_request_wins_even_with_a_neutral_value(route, field, default, given):
    defaults = SamplingDefaults(**{field: default})
    async with route(*[answers] * 3, sampling_defaults=defaults) as http:
        for fields, expected in (({}, default), ({field: None}, default), ({field: given}, given)):
            assert (await http.post("/v1/chat/completions", json=CHAT | fields)).is_success
            sent = http.seen.calls[-1][1].sampling
            holder = sent if hasattr(sent, field) else sent.logits_params or LogitsParams()
            assert getattr(holder, field) == expected


async def test_a_default_length_yields_to_the_context(route):
    async with route(answers, sampling_defaults=SamplingDefaults(max_tokens=2048)) as http:
        assert (await http.post("/v1/chat/completions", json=CHAT)).is_success
        sent = http.seen.calls[-1][1]
        assert len(sent.prompt) + sent.sampling.max_tokens == 100
