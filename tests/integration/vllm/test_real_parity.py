"""The same requests to plain vLLM and to Lorakeet on vLLM.

A reply is the same if Lorakeet's has every value of vLLM's that says anything.
"""

import re
from itertools import groupby

import pytest

from support.cluster import Cluster, adapter_yaml
from support.vllm.models import END, prompt_of
from support.vllm.server import PYTHON, QUICK_ARGUMENT, QUICK_ENVIRONMENT, plain_vllm

COMPLETIONS = "/v1/completions"
CHATS = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
# These tokens spell the letters, so that a reply of the random model is text.
LETTERS = list(range(66, 92))
Q = 82
ASKED = [{"role": "user", "content": "Is it warm?"}]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA |= {"additionalProperties": False}
FUNCTION = {"name": "f", "description": "Checks.", "parameters": SCHEMA}
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"ok": true}'}}
HISTORY = [
    *ASKED,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "9"},
]
BEGUN = [*ASKED, {"role": "assistant", "content": "It is"}]
GREEDY = {"temperature": 0, "max_tokens": 8}
TEXT = GREEDY | {"prompt": "The fox", "allowed_token_ids": LETTERS}
CHAT = GREEDY | {"messages": ASKED, "allowed_token_ids": LETTERS, "return_token_ids": True}
BOUND = GREEDY | {"messages": ASKED, "max_tokens": 60}
RESPONSE = {"input": "Is it warm?", "temperature": 0, "max_output_tokens": 8}
MESSAGE = GREEDY | {"messages": ASKED}
ANTHROPIC_TOOLS = [{"name": "f", "description": "Checks.", "input_schema": SCHEMA}]

REQUESTS = {
    "text": (COMPLETIONS, TEXT),
    "batch": (COMPLETIONS, TEXT | {"prompt": ["a", "b c"]}),
    "logprobs": (COMPLETIONS, TEXT | {"logprobs": 0}),
    "echo": (COMPLETIONS, TEXT | {"echo": True}),
    "echo of ids": (COMPLETIONS, TEXT | {"echo": True, "prompt": [0, *LETTERS]}),
    "scored echo": (
        COMPLETIONS,
        TEXT | {"echo": True, "logprobs": 2, "return_tokens_as_token_ids": True},
    ),
    "no tokens": (COMPLETIONS, TEXT | {"echo": True, "logprobs": 0, "max_tokens": 0}),
    "scored end": (
        COMPLETIONS,
        GREEDY | {"prompt": "a", "echo": True, "logprobs": 0, "logit_bias": {END: 100}},
    ),
    "prompt_logprobs": (COMPLETIONS, TEXT | {"prompt": LETTERS * 12, "prompt_logprobs": 0}),
    "token ids": (COMPLETIONS, TEXT | {"return_token_ids": True}),
    "truncated": (COMPLETIONS, TEXT | {"truncate_prompt_tokens": 3, "return_token_ids": True}),
    "truncated right": (
        COMPLETIONS,
        TEXT | {"truncate_prompt_tokens": 3, "truncation_side": "right", "return_token_ids": True},
    ),
    "truncated to fit": (
        COMPLETIONS,
        TEXT | {"prompt": prompt_of(1500), "truncate_prompt_tokens": -1},
    ),
    "bad words": (COMPLETIONS, TEXT | {"logit_bias": {Q: 100}, "bad_words": ["qqq"]}),
    "stop": (COMPLETIONS, TEXT | {"logit_bias": {Q: 100}, "stop": "qq"}),
    "stop kept": (
        COMPLETIONS,
        TEXT | {"logit_bias": {Q: 100}, "stop": "qq", "include_stop_str_in_output": True},
    ),
    "stop token kept": (
        COMPLETIONS,
        TEXT | {"logit_bias": {Q: 100}, "stop_token_ids": [Q], "include_stop_str_in_output": True},
    ),
    "special tokens": (
        COMPLETIONS,
        GREEDY | {"prompt": "a", "logit_bias": {0: 100}, "skip_special_tokens": False},
    ),
    "penalties": (COMPLETIONS, TEXT | {"repetition_penalty": 1.5, "frequency_penalty": 1}),
    "priority": (COMPLETIONS, TEXT | {"priority": 5}),
    "chat": (CHATS, CHAT),
    "chat's scores": (
        CHATS,
        CHAT | {"logprobs": True, "top_logprobs": 2, "return_tokens_as_token_ids": True},
    ),
    "chat's prompt_logprobs": (CHATS, CHAT | {"prompt_logprobs": 0}),
    "continued": (
        CHATS,
        CHAT
        | {
            "messages": BEGUN,
            "continue_final_message": True,
            "add_generation_prompt": False,
            "echo": True,
        },
    ),
    "client's keys": (CHATS, CHAT | {"messages": [ASKED[0] | {"id": "m1", "opts": {}}]}),
    "no effort": (CHATS, CHAT | {"reasoning_effort": "none"}),
    "past calls": (
        CHATS,
        CHAT | {"messages": HISTORY, "tools": [{"type": "function", "function": FUNCTION}]},
    ),
    "choice": (CHATS, BOUND | {"structured_outputs": {"choice": ["yes", "no"]}}),
    "regex": (CHATS, BOUND | {"structured_outputs": {"regex": "[0-9]{3}-[ab]"}}),
    "grammar": (CHATS, BOUND | {"structured_outputs": {"grammar": 'root ::= "is " ("a" | "b")'}}),
    "json": (CHATS, BOUND | {"structured_outputs": {"json": {"type": "boolean"}}}),
    "response": (RESPONSES, RESPONSE | {"instructions": "Be brief."}),
    "response to items": (
        RESPONSES,
        RESPONSE | {"input": [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]},
    ),
    "message": (MESSAGES, MESSAGE | {"system": "Be brief."}),
    "count": (MESSAGES + "/count_tokens", {"messages": ASKED, "tools": ANTHROPIC_TOOLS}),
    "tokenize": (
        "/tokenize",
        {"messages": BEGUN, "continue_final_message": True, "add_generation_prompt": False},
    ),
    "detokenize": ("/detokenize", {"tokens": [0, *LETTERS, END]}),
}
_PROMPT_SCORES = ".choices.prompt_logprobs"
_USAGE = ".usage.completion_tokens", ".usage.total_tokens"
_RESPONSE = {".tool_choice", ".output.status"}
_TOP = ".choices.logprobs.content.top_logprobs"
# docs/reference/api.md lists each of these.
DIFFERENT = {
    "scored echo": {_PROMPT_SCORES, ".choices.logprobs.text_offset"},
    "no tokens": {_PROMPT_SCORES, *_USAGE},
    "scored end": {_PROMPT_SCORES},
    "continued": {".prompt_logprobs"},
    "truncated to fit": {".choices.text", ".usage.prompt_tokens", ".usage.completion_tokens"},
    "chat's scores": {f"{_TOP}.{key}" for key in ("token", "logprob", "bytes")},
    "response": {*_RESPONSE, ".output.content.text"},
    "response to items": {*_RESPONSE, ".output.content.text"},
    "message": {".content.text"},
    "count": {".context_management"},
}
# These differ from reply to reply, or tell of the server and not of the answer.
OF_THE_SERVER = {"id", "created", "created_at", "system_fingerprint", "service_tier"}


@pytest.fixture(scope="module")
def servers(model, adapters, tmp_path_factory):
    file = tmp_path_factory.mktemp("parity") / "a.yaml"
    file.write_text(adapter_yaml("a", adapters["a"]))
    settings = ["engine=vllm", f"vllm.python={PYTHON}", "slots=4", "maxModelLen=1024"]
    settings += ["kv.device.size=64Mi", f"vllm.extraArgs=[{QUICK_ARGUMENT}]"]
    flags = [f"--set={setting}" for setting in settings]
    arguments = ["--enable-lora", f"--lora-modules=a={adapters['a']}", "--max-model-len=1024"]
    arguments += ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    with (
        plain_vllm(model, *arguments, "--scheduling-policy=priority") as theirs,
        Cluster(file, "--model", model, *flags, env=QUICK_ENVIRONMENT) as ours,
    ):

        def ask(path, body):
            body = {"model": "a"} | body
            return [ours.http.post(url + path, json=body) for url in (theirs, ours.url)]

        yield ask


def differences(theirs, ours, where=""):
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key in theirs.keys() - OF_THE_SERVER:
            yield from differences(theirs[key], ours.get(key), f"{where}.{key}")
    elif isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        for pair in zip(theirs, ours, strict=True):
            yield from differences(*pair, where)
    elif isinstance(theirs, float) and isinstance(ours, float):
        if abs(theirs - ours) > 1e-3:
            yield where, theirs, ours
    elif theirs != ours and (theirs or ours) and theirs is not None:
        yield where, theirs, ours


@pytest.mark.parametrize("name", REQUESTS)
def test_the_reply_is_vllms(servers, name):
    theirs, ours = servers(*REQUESTS[name])
    assert (theirs.status_code, ours.status_code) == (200, 200), (theirs.text, ours.text)
    found = {where: values for where, *values in differences(theirs.json(), ours.json())}
    assert found.keys() == DIFFERENT.get(name, set()), str(found)


@pytest.mark.parametrize(("path", "body"), [(RESPONSES, RESPONSE), (MESSAGES, MESSAGE)])
def test_a_stream_has_vllms_events_in_their_order(servers, path, body):
    theirs, ours = (
        [kind for kind, _ in groupby(re.findall(r"(?m)^event: (.*)", reply.text))]
        for reply in servers(path, body | {"stream": True})
    )
    assert [kind.replace("incomplete", "completed") for kind in ours] == theirs and len(ours) > 5
