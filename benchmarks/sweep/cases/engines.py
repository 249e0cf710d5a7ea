"""What reaches a real engine, which runs a tiny random model with a token for each byte."""

from functools import partial

from support.vllm.models import TOOL_CALL
from support.vllm.server import PYTHON
from sweep.case import Case

_TOKENS = 8


def _prompt(draw, tokens):
    return draw.ids(tokens, below=TOOL_CALL)


def _cached(prompt):
    return {"prompt": prompt, "before": {"prompt": prompt}}


def _bound_reply(tokens):
    regex = f"[a-z ]{{{tokens}}}"
    return {"structured_outputs": {"regex": regex}, "max_tokens": tokens, "ignore_eos": False}


SEQUENCES = [
    ("prompt:tokens", 400, lambda d, n: {"prompt": _prompt(d, n)}),
    ("cached-prompt:tokens", 400, lambda d, n: _cached(_prompt(d, n))),
    ("prompt-logprobs:tokens", 200, lambda d, n: {"prompt": _prompt(d, n), "prompt_logprobs": 5}),
    ("reply:tokens", 20, lambda d, n: {"max_tokens": n}),
    ("streamed-reply:tokens", 20, lambda d, n: {"max_tokens": n, "stream": True}),
    ("logprobs:tokens", 20, lambda d, n: {"max_tokens": n, "logprobs": 5}),
    (
        "sampling:tokens",
        20,
        lambda d, n: {"max_tokens": n, "temperature": 1, "top_p": 0.9, "repetition_penalty": 1.2},
    ),
    ("regex:tokens", 20, lambda d, n: _bound_reply(n)),
]
"""The size of these is a sequence's length."""

OTHERS = [
    ("n:choices", 6, lambda d, n: {"n": n, "temperature": 1}),
    ("prompt-list:prompts", 6, lambda d, n: {"prompt": [_prompt(d, 32) for _ in range(n)]}),
    ("bad-words:words", 5, lambda d, n: {"bad_words": [word[:6] for word in d.words(n)]}),
    ("allowed-ids:ids", 20, lambda d, n: {"allowed_token_ids": d.distinct_ids(n, TOOL_CALL)}),
    (
        "logit-bias:ids",
        20,
        lambda d, n: {"logit_bias": dict.fromkeys(d.distinct_ids(n, TOOL_CALL), 1)},
    ),
]


def _body(draw, model="lora-0"):
    body = {"model": model, "prompt": _prompt(draw, 32), "max_tokens": _TOKENS}
    return body | {"temperature": 0, "ignore_eos": True}


def _complete(engine, make, lab, draw, size):
    site = lab.engine(engine)
    body = _body(draw) | make(draw, size)
    if before := body.pop("before", None):
        site.send("/v1/completions", body | before)
    return site.measure("/v1/completions", body)


def _swap_adapters(engine, lab, draw, count):
    """Call adapters in turn. There are five times as many as slots, so most need a load."""
    site = lab.engine(engine)
    bodies = [_body(draw, f"lora-{draw.randrange(20)}") | {"max_tokens": 1} for _ in range(count)]
    return site.meter.during(lambda: [site.send("/v1/completions", body) for body in bodies])


def _cases_of(engine):
    for rows in (SEQUENCES, OTHERS):
        for name, size, make in rows:
            run = partial(_complete, engine, make)
            yield Case(f"{engine}/{name}", size, run, has_attention=rows is SEQUENCES)
    yield Case(f"{engine}/adapter-swaps:requests", 4, partial(_swap_adapters, engine))


CASES = [*_cases_of("torch"), *(_cases_of("vllm") if PYTHON else ())]
