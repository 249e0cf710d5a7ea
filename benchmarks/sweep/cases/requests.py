"""What clients ask of the three APIs. The engine is scripted, so this is the cost of the rest.

A row has a name, a usual size, and a function from the `Inputs` and a size to a request's fields.
Beside those, `reply` is what the engine says, `sign` is what the response must show, and `before`
has the fields that differ in an earlier request, which is not measured.
"""

import asyncio
import json
from functools import partial

import aiohttp

from support.replies import FORMS
from sweep.case import Case
from sweep.dialects import DIALECTS, Dialect
from sweep.scripted_engine import CONTEXT

_ROWS = {"type": "array", "items": {"type": "object"}}
_WRITE = {"name": "write", "description": "Writes a file."}
_WRITE["parameters"] = {"type": "object", "properties": {"rows": _ROWS, "text": {"type": "string"}}}


def _next_turn(messages, draw, **fields):
    turn = [{"role": "assistant", "content": "Yes."}, *draw.ask()]
    return {"messages": messages + turn, "before": {"messages": messages}} | fields


def _agent_history(draw, calls):
    tools = draw.tools(10)
    return {"messages": draw.tool_turns(calls, tools), "tools": tools}


def _in_parts(draw, count):
    parts = [{"type": "text", "text": draw.prose(20)} for _ in range(count)]
    return [{"role": "user", "content": parts}]


def _pondered(draw, count):
    return [
        message | {"reasoning": draw.prose(50)} if message["role"] == "assistant" else message
        for message in draw.turns(count)
    ]


def _enum(values):
    return {"schema": {"enum": values}, "reply": json.dumps(values[0])}


def _calls(form, calls, **fields):
    reply = FORMS[form][1]([("write", arguments) for arguments in calls])
    return {"model": form, "tools": [_WRITE], "reply": reply, "sign": "call"} | fields


def _choice_of(form, tools):
    reply = FORMS[form][1]([(tools[-1]["name"], {})])
    return {"model": form, "tools": tools, "required": True, "reply": reply, "sign": "call"}


def _thought(text):
    return {"model": "thinker", "reply": f"<think>\n{text}\n</think>\n\nYes.", "sign": "thought"}


def _harmony_thought(text):
    reply = f"<|channel|>analysis<|message|>{text}<|start|>assistant<|channel|>final<|message|>Yes."
    return {"model": "harmony", "reply": reply, "sign": "thought"}


def _one_of(kind, write, words):
    return {"structured_outputs": {kind: write(words)}, "reply": words[0]}


def _gbnf(words):
    rules = [f'w{number} ::= "{word}"' for number, word in enumerate(words)]
    return "\n".join(["root ::= " + " | ".join(f"w{n}" for n in range(len(words))), *rules])


def _grown(text, draw):
    return {"prompt": f"{text} {draw.prose(20)}", "before": {"prompt": text}}


CHATS = [
    ("many-messages:messages", 100, lambda d, n: {"messages": d.turns(n)}),
    ("next-turn:messages", 100, lambda d, n: _next_turn(d.turns(n), d)),
    ("long-message:tokens", 5000, lambda d, n: {"messages": d.ask(n)}),
    ("non-ascii:messages", 50, lambda d, n: {"messages": d.turns(n, d.foreign)}),
    ("past-calls:calls", 30, _agent_history),
    ("many-tools:tools", 12, lambda d, n: {"tools": d.tools(n)}),
    ("big-tool:properties", 100, lambda d, n: {"tools": d.tools(1, n)}),
    ("big-schema:properties", 30, lambda d, n: {"schema": d.schema(n), "reply": "{}"}),
    ("long-reply:tokens", 300, lambda d, n: {"reply": d.prose(n)}),
    ("non-ascii-reply:characters", 100, lambda d, n: {"reply": d.foreign(n)}),
    ("long-thought:tokens", 300, lambda d, n: _thought(d.prose(n))),
    ("long-call:tokens", 300, lambda d, n: _calls("hermes", [{"text": d.prose(n)}])),
    ("many-calls:calls", 8, lambda d, n: _calls("hermes", [{"text": w} for w in d.words(n)])),
]
"""These go through each API, whole and streamed."""

REPLY_OPTIONS = [
    ("stop-strings:strings", 6, lambda d, n: {"stop": d.names(n), "reply": d.prose(500)}),
    ("long-stop:characters", 100, lambda d, n: {"stop": ["-" * n + "."], "reply": "- " * 500}),
    ("n:choices", 10, lambda d, n: {"n": n, "reply": d.prose(20)}),
]
"""These go through both kinds of completion, whole and streamed."""

OTHER_CHATS = [
    ("many-parts:parts", 100, lambda d, n: {"messages": _in_parts(d, n)}),
    ("past-thoughts:messages", 50, lambda d, n: {"model": "thinker", "messages": _pondered(d, n)}),
    ("added-tokens:tokens", 5000, lambda d, n: {"model": "added", "messages": d.ask(n)}),
    ("own-vocabulary:tokens", 2000, lambda d, n: {"model": "own", "messages": d.ask(n)}),
    ("own-vocabulary-reply:tokens", 300, lambda d, n: {"model": "own", "reply": d.prose(n)}),
    ("blank-reply:characters", 500, lambda d, n: _thought("a" + " \n" * (n // 2) + "b")),
    ("enum:values", 300, lambda d, n: _enum(d.names(n))),
    (
        "logprobs:tokens",
        100,
        lambda d, n: {"reply": d.prose(n), "logprobs": True, "top_logprobs": 5},
    ),
    ("token-ids:tokens", 300, lambda d, n: {"reply": d.prose(n), "return_token_ids": True}),
]

COMPLETIONS = [
    ("long-prompt:tokens", 5000, lambda d, n: {"prompt": d.prose(n)}),
    ("growing-prompt:tokens", 5000, lambda d, n: _grown(d.prose(n), d)),
    ("non-ascii:characters", 2500, lambda d, n: {"prompt": d.foreign(n)}),
    ("no-spaces:characters", 5000, lambda d, n: {"prompt": d.randbytes(n // 2).hex()}),
    ("token-prompt:tokens", 10_000, lambda d, n: {"prompt": d.ids(n)}),
    ("prompt-list:prompts", 20, lambda d, n: {"prompt": [d.prose(50) for _ in range(n)]}),
    ("long-reply:tokens", 300, lambda d, n: {"reply": d.prose(n)}),
    ("logprobs:tokens", 100, lambda d, n: {"reply": d.prose(n), "logprobs": 5}),
    ("echo:tokens", 2000, lambda d, n: {"prompt": d.prose(n), "echo": True}),
    ("echo-logprobs:tokens", 300, lambda d, n: {"prompt": d.prose(n), "echo": True, "logprobs": 5}),
]

WHOLE_COMPLETIONS = [
    ("prompt-logprobs:tokens", 300, lambda d, n: {"prompt": d.prose(n), "prompt_logprobs": 5}),
    ("truncation:tokens", 5000, lambda d, n: {"prompt": d.prose(n), "truncate_prompt_tokens": 99}),
    ("bad-words:words", 100, lambda d, n: {"bad_words": d.names(n)}),
    ("allowed-ids:ids", 3000, lambda d, n: {"allowed_token_ids": d.distinct_ids(n)}),
    ("logit-bias:ids", 1000, lambda d, n: {"logit_bias": dict.fromkeys(d.distinct_ids(n), 1)}),
    ("stop-ids:ids", 100, lambda d, n: {"stop_token_ids": d.distinct_ids(n)}),
    ("choice:texts", 300, lambda d, n: _one_of("choice", list, d.names(n))),
    ("regex:branches", 300, lambda d, n: _one_of("regex", "|".join, d.names(n))),
    ("gbnf:rules", 50, lambda d, n: _one_of("grammar", _gbnf, d.names(n))),
    (
        "json-reply:records",
        5,
        lambda d, n: {"structured_outputs": {"json": _ROWS}, "reply": json.dumps(d.records(n))},
    ),
]

FORMS_OF_CALL = [
    ("code-call:lines", 20, lambda form, d, n: _calls(form, [{"text": d.code(n)}])),
    ("nested-call:records", 20, lambda form, d, n: _calls(form, [{"rows": d.records(n)}])),
    ("required:tools", 12, lambda form, d, n: _choice_of(form, d.tools(n))),
    ("required:references", 30, lambda form, d, n: _choice_of(form, d.tools(1, n, True))),
]
"""These go through each form of call."""

TOKENS = [
    ("tokenize/prompt:tokens", 5000, lambda d, n: {"prompt": d.prose(n)}),
    (
        "tokenize/pieces:tokens",
        5000,
        lambda d, n: {"prompt": d.prose(n), "return_token_strs": True},
    ),
    ("tokenize/chat:messages", 100, lambda d, n: {"messages": d.turns(n)}),
    ("detokenize/ids:tokens", 10_000, lambda d, n: {"tokens": d.ids(n)}),
    ("v1/messages/count_tokens/chat:messages", 100, lambda d, n: {"messages": d.turns(n)}),
]

_APIS = DIALECTS | {"completions": Dialect("/v1/completions", dict, {})}


def _generate(api, stream, make, lab, draw, size):
    dialect = _APIS[api]
    fields = {"prompt": draw.prose(20)} if api == "completions" else {"messages": draw.ask()}
    fields |= {"model": "hermes", "stream": stream, "max_tokens": CONTEXT // 8} | make(draw, size)
    lab.script(fields.pop("reply", "Yes."))
    sign = dialect.signs[fields.pop("sign")] if "sign" in fields else ""
    if before := fields.pop("before", None):
        lab.scripted().send(dialect.path, dialect.body(**fields | before))
    return lab.scripted().measure(dialect.path, dialect.body(**fields), sign)


def _streams_at_once(lab, draw, count):
    lab.script(draw.prose(50))
    site = lab.scripted()
    bodies = [{"model": "hermes", "messages": draw.ask(), "stream": True} for _ in range(count)]

    async def send(session, body):
        async with session.post("/v1/chat/completions", json=body) as response:
            text = await response.text()
        assert '"finish_reason":"stop"' in text, text[-500:]

    async def send_all():
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(site.cluster.url, connector=connector) as session:
            await asyncio.gather(*(send(session, body) for body in bodies))

    return site.meter.during(lambda: asyncio.run(send_all()))


def _count(path, make, lab, draw, size):
    return lab.scripted().measure(path, {"model": "hermes"} | make(draw, size))


def _through(apis, rows, modes=(False, True)):
    return [
        Case(f"{api}{'-stream' * stream}/{name}", size, partial(_generate, api, stream, make))
        for name, size, make in rows
        for api in apis
        for stream in modes
    ]


_EACH_FORM = [
    (f"{form}/{name}", size, partial(make, form))
    for name, size, make in FORMS_OF_CALL
    for form in FORMS
]
_EACH_FORM.append(("harmony/long-thought:tokens", 300, lambda d, n: _harmony_thought(d.prose(n))))

CASES = [
    *_through(DIALECTS, CHATS),
    *_through(["chat", "completions"], REPLY_OPTIONS),
    *_through(["chat"], OTHER_CHATS),
    *_through(["completions"], COMPLETIONS),
    *_through(["completions"], WHOLE_COMPLETIONS, [False]),
    *_through(["chat"], _EACH_FORM, [True]),
    Case("chat-stream/at-once:clients", 8, _streams_at_once),
    *(
        Case(name, size, partial(_count, "/" + name.rpartition("/")[0], make))
        for name, size, make in TOKENS
    ),
]
