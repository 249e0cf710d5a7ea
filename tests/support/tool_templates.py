"""Small chat templates that treat tools and thoughts as real models' do."""

HERMES = """\
{% if tools %}<|start|>system
{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|end|>{% endif %}
{% for m in messages %}<|start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|end|>{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% if enable_thinking is false %}(at once){% endif %}{% endif %}"""

LLAMA = """\
{% if tools is not none %}<|start|>system
{% for tool in tools %}{{ tool | tojson(indent=2) }}{% endfor %}<|end|>{% endif %}
{% for m in messages %}<|start|>{{ "ipython" if m.role == "tool" else m.role }}
{% if "tool_calls" in m %}
{% if m.tool_calls | length > 1 %}{{ raise_exception("one call a turn") }}{% endif %}
{% set called = m.tool_calls[0].function %}
{"name": "{{ called.name }}", "parameters": {{ called.arguments | tojson }}}
{%- else %}{{ m.content }}{% endif %}<|end|>{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""


def template(calls="", thought="", prompt="", tool_role="tool"):
    """Return a template that writes `calls` after a message's text, and `thought` before it."""
    return (
        "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}<|start|>"
        f"{{{{ '{tool_role}' if m.role == 'tool' else m.role }}}}\n"
        f"{{% if m.reasoning or m.reasoning_content %}}{thought}{{% endif %}}"
        f"{{{{ m.content }}}}{{% if m.tool_calls %}}{calls}{{% endif %}}<|end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|start|>assistant\n{prompt}{{% endif %}}"
    )


def _each_call(body, between=""):
    joint = f"{{% if not loop.last %}}{{{{ {between!r} }}}}{{% endif %}}"
    return f"{{% for c in m.tool_calls | map(attribute='function') %}}{body}{joint}{{% endfor %}}"


def _each_argument(body):
    return f"{{% for key, value in c.arguments.items() %}}{body}{{% endfor %}}"


_JSON = '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}'
_BARE = "{{ value if value is string else value | tojson }}"
TAGGED = _each_call(f"<tool_call>\n{_JSON}\n</tool_call>", "\n")
_KEYWORDS = _each_argument("{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}")
_PYTHON = "[" + _each_call(f"{{{{ c.name }}}}({_KEYWORDS})", ", ") + "]"


def thinker(opener="<think>\n", closer="\n</think>\n\n", prompt=""):
    """Return a template that shows past reasoning, and may end its generation prompt otherwise."""
    return template(TAGGED, opener + "{{ m.reasoning or m.reasoning_content }}" + closer, prompt)


# Qwen3's lets the model open its thought, and closes one for it when thinking is off.
THINKER = thinker(prompt="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}")
# QwQ's opens the thought itself, and shows no past one.
OPENS_THOUGHT = template(TAGGED, prompt="<think>\n")

MISTRAL_LIST = template(
    "[TOOL_CALLS][" + _each_call(_JSON[:-1] + ', "id": "abcdefghi"}', ", ") + "]"
)
MISTRAL_ARGS = template(_each_call("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"))
QWEN_CALLS = _each_call(
    "<tool_call>\n<function={{ c.name }}>\n"
    + _each_argument(f"<parameter={{{{ key }}}}>\n{_BARE}\n</parameter>\n")
    + "</function>\n</tool_call>",
    "\n",
)
QWEN_XML = template(QWEN_CALLS)
GLM_XML = template(
    _each_call(
        "<tool_call>{{ c.name }}\n"
        + _each_argument(f"<arg_key>{{{{ key }}}}</arg_key>\n<arg_value>{_BARE}</arg_value>\n")
        + "</tool_call>",
        "\n",
    )
)
# Llama 4's has the role that Llama 3's has too, but another form of call.
PYTHON = template(_PYTHON, tool_role="ipython")
# LFM's puts the same between tags.
TAGGED_PYTHON = template(f"<|calls|>{_PYTHON}<|done|>")
GEMMA = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}'
    "{{ '{' }}{% for k, each in v | dictsort %}{{ k }}:{{ value(each) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}}{% elif v is sequence %}[{% for each in v %}"
    "{{ value(each) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
) + template(_each_call("<|tool_call>call:{{ c.name }}{{ value(c.arguments) }}<tool_call|>"))

HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}{% if m.role != 'assistant' %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}{% if m.reasoning %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.reasoning }}<|end|>{% endif %}"
    "{% if m.content or not m.tool_calls %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}"
    "{% for c in m.tool_calls %}<|start|>assistant to=functions.{{ c.function.name }}"
    "<|channel|>commentary json<|message|>{{ c.function.arguments | tojson }}<|call|>{% endfor %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
