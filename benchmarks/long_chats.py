"""An agent's long chats with tools, in each dialect, and a template that rewrites earlier turns."""

import json
import random
from pydoc_data.topics import topics

TOOLS = 40
# As Qwen3's does, it finds the last question, and shows only the thoughts that follow it.
TEMPLATE = r"""
{%- set has_system = messages[0].role == 'system' %}
{%- if tools or has_system %}
  {{- '<|im_start|>system\n' + (messages[0].content if has_system else '') }}
  {%- for tool in tools or [] %}{{- '\n' }}{{- tool | tojson }}{%- endfor %}
  {{- ('\nCall one within <tool_call></tool_call>.' if tools else '') + '<|im_end|>\n' }}
{%- endif %}
{%- set found = namespace(is_looking=true, question=0) %}
{%- for m in messages[::-1] %}
  {%- set place = messages | length - loop.index %}
  {%- if found.is_looking and m.role == 'user' and not m.content.startswith('<tool_response>') %}
    {%- set found.is_looking = false %}
    {%- set found.question = place %}
  {%- endif %}
{%- endfor %}
{%- for m in messages %}
  {%- set text = m.content if m.content is string else '' %}
  {%- if m.role == 'user' or (m.role == 'system' and not loop.first) %}
    {{- '<|im_start|>' + m.role + '\n' + text + '<|im_end|>' + '\n' }}
  {%- elif m.role == 'assistant' %}
    {%- set thought = m.reasoning_content if m.reasoning_content is string else '' %}
    {%- if not thought and '</think>' in text %}
      {%- set text = text.split('</think>')[-1].lstrip('\n') %}
    {%- endif %}
    {%- if loop.index0 > found.question and (thought or loop.last) %}
      {{- '<|im_start|>' + m.role + '\n<think>\n' + thought.strip('\n') + '\n</think>\n\n' + text }}
    {%- else %}
      {{- '<|im_start|>' + m.role + '\n' + text }}
    {%- endif %}
    {%- for call in m.tool_calls or [] %}
      {%- if text or not loop.first %}{{- '\n' }}{%- endif %}
      {%- set called = call.function if call.function else call %}
      {{- '<tool_call>\n{"name": "' }}{{- called.name }}{{- '", "arguments": ' }}
      {{- called.arguments if called.arguments is string else called.arguments | tojson }}
      {{- '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- elif m.role == 'tool' %}
    {%- if messages[loop.index0 - 1].role != 'tool' %}{{- '<|im_start|>user' }}{%- endif %}
    {{- '\n<tool_response>\n' }}{{- text }}{{- '\n</tool_response>' }}
    {%- if loop.last or messages[loop.index].role != 'tool' %}{{- '<|im_end|>\n' }}{%- endif %}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\n' }}{%- endif %}
"""
_PROSE = "\n".join(" ".join(line.split()) for line in "".join(topics.values()).split("\n\n"))
_PROSE = _PROSE.encode("ascii", "ignore").decode()


def prose(rng, length):
    start = rng.randrange(len(_PROSE) - length)
    return _PROSE[start : start + length]


def _function(rng, number):
    names = [f"option_{n}" for n in range(4)]
    properties = {name: {"type": "string", "description": prose(rng, 50)} for name in names}
    parameters = {"type": "object", "properties": properties, "required": names[:2]}
    return {"name": f"tool_{number}", "description": prose(rng, 150), "parameters": parameters}


_FUNCTIONS = [_function(random.Random(number), number) for number in range(TOOLS)]


class Dialect:
    """OpenAI's chat completions. Each method returns the items of one step of a chat."""

    route = "/v1/chat/completions"
    key = "messages"

    def options(self):
        return {"max_tokens": 1, "tools": [{"type": "function", "function": f} for f in _FUNCTIONS]}

    def says(self, role, text):
        return [{"role": role, "content": text}]

    def calls(self, id_, name, arguments, result):
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": id_, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": id_, "content": result},
        ]


class Tokenize(Dialect):
    route = "/tokenize"

    def options(self):
        return {"tools": super().options()["tools"]}


class Responses(Dialect):
    route = "/v1/responses"
    key = "input"

    def options(self):
        return {"max_output_tokens": 1, "tools": [{"type": "function"} | f for f in _FUNCTIONS]}

    def calls(self, id_, name, arguments, result):
        called = {"call_id": id_, "name": name, "arguments": json.dumps(arguments)}
        return [
            {"type": "function_call"} | called,
            {"type": "function_call_output", "call_id": id_, "output": result},
        ]


class Messages(Dialect):
    route = "/v1/messages"

    def options(self):
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in _FUNCTIONS
        ]
        return {"max_tokens": 1, "tools": tools}

    def calls(self, id_, name, arguments, result):
        call = {"type": "tool_use", "id": id_, "name": name, "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": id_, "content": result}
        return self.says("assistant", [call]) + self.says("user", [answer])


class CountTokens(Messages):
    route = "/v1/messages/count_tokens"

    def options(self):
        return {"tools": super().options()["tools"]}


class LongChat:
    """Each round is a call, its result, an answer and a question: about 1,250 tokens in all."""

    def __init__(self, dialect, seed, rounds, flourish=""):
        self.route = dialect.route
        self._dialect = dialect
        self._rng = random.Random(seed)
        self._flourish = flourish
        opening = {"model": "chat", **dialect.options(), dialect.key: self._says("user", 300)}
        self._body = json.dumps(opening, ensure_ascii=False).encode()[:-2]
        for _ in range(rounds):
            rng = self._rng
            arguments = {"option_0": prose(rng, 40), "option_1": prose(rng, 80)}
            name = f"tool_{rng.randrange(TOOLS)}"
            self._add(
                dialect.calls(f"call_{rng.getrandbits(64)}", name, arguments, self._text(3400))
            )
            self._add(self._says("assistant", 1000) + self._says("user", 300))

    def next_body(self):
        self._add(self._says("assistant", 300) + self._says("user", 100))
        return self._body + b"]}"

    def _add(self, items):
        self._body += b"," + json.dumps(items, ensure_ascii=False).encode()[1:-1]

    def _says(self, role, length):
        return self._dialect.says(role, self._text(length))

    def _text(self, length):
        return prose(self._rng, length - len(self._flourish)) + self._flourish


class LongCompletion:
    route = "/v1/completions"

    def __init__(self, seed, characters):
        self._rng = random.Random(seed)
        self._prompt = "".join(prose(self._rng, 4000) for _ in range(characters // 4000))

    def next_body(self):
        self._prompt += prose(self._rng, 400)
        return json.dumps({"model": "chat", "max_tokens": 1, "prompt": self._prompt}).encode()
