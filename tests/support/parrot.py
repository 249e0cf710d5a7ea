"""An adapter of the tiny model that says set lines: each of its tokens leads to the next.

Given tools, it thinks and then calls `weather`. After that, or with no tools, it answers in JSON,
through the tool `final_result` if there is one.
"""

import json
from collections import defaultdict
from itertools import pairwise

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from support.models import make_adapter

THOUGHT = "Best look it up."
REPORT = {"city": "Oslo", "degrees": 9}
_END = "<|end|>"
_ANSWER = json.dumps(REPORT)
_CALL = [
    "<tool_call>",
    '\n{"name": "weather", "arguments": {"city": ',
    '"Oslo"}}\n',
    "</tool_call>",
]
_RESULT = ['<tool_call>\n{"name": "final_result", ', f'"arguments": {_ANSWER}}}\n</tool_call>']
_LINES = [
    ["<|ask|>", "<think>", THOUGHT, "</think>", *_CALL, _END],
    ["<|answer|>", _ANSWER[:12], _ANSWER[12:], _END],
    ["<|report|>", *_RESULT, _END],
]
_TEMPLATE = """\
{% set names = (tools or []) | map(attribute="function.name") | list %}
{% macro cue(before) %}<|start|>assistant
{% if not tools %}<|answer|>{% elif before.role != "tool" %}<|ask|>
{%- elif "final_result" in names %}<|report|>{% else %}<|answer|>{% endif %}{% endmacro %}
{% if tools %}<|start|>system
{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|end|>{% endif %}
{% for m in messages %}
{% if m.role == "assistant" %}{{ cue(loop.previtem or m) }}{% else %}<|start|>{{ m.role }}
{% endif %}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ m.content }}{% for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|end|>{% endfor %}
{% if add_generation_prompt %}{{ cue(messages[-1]) }}{% endif %}"""


def make_parrot(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(model, chat_template=_TEMPLATE)
    tokenizer.add_tokens([text for line in _LINES for text in line[:-1]])
    return make_scripted(model, folder, tokenizer, _LINES)


def make_scripted(model, folder, tokenizer, lines):
    saved = ["embed_tokens", "lm_head"]
    make_adapter(model, folder, 0, vocab_size=len(tokenizer), modules_to_save=saved)
    tokenizer.save_pretrained(folder)
    weights = load_file(file := folder / "adapter_model.safetensors")
    write_script(weights, model, tokenizer, lines)
    save_file(weights, file)
    return folder


def write_script(weights, model, tokenizer, lines):
    """Have each token lead to the next in its line. In a later line, that is its second choice."""
    norm = load_file(model / "model.safetensors")["model.norm.weight"]
    choices = defaultdict(list)
    for line in lines:
        for token, following in pairwise(tokenizer.convert_tokens_to_ids(line)):
            choices[token].append(following)
    for name, matrix in weights.items():
        if "lm_head" in name:
            matrix.zero_()
        # A huge embedding drowns what the layers add, so the head sees only the last token.
        for axis, (token, followers) in enumerate(choices.items()):
            if "embed_tokens" in name:
                matrix[token] = 1e4 * torch.eye(len(norm))[axis]
            elif "lm_head" in name:
                logits = 100 - torch.arange(len(followers))
                matrix[followers, axis] = logits / (norm[axis] * len(norm) ** 0.5)
