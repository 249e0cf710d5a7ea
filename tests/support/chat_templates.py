"""Small chat templates. Each has the habits of some real model's, which its comment names."""

_REPLY = "{% if add_generation_prompt %}<assistant>{% endif %}"
_TOOLS = "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
_CALLS = (
    "{% for c in m.tool_calls %}"
    "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"
)


def each_turn(body, before=""):
    return before + "{% for m in messages %}<{{ m.role }}>" + body + "</>{% endfor %}" + _REPLY


# SmolLM2's prints any role, and knows no tools.
PLAIN = each_turn("{{ m.content }}")

# Qwen3's shows everything, but reasoning only since the last user's message.
THINKER = each_turn(
    "{% if m.reasoning_content and not messages[loop.index:] | selectattr('role', '==', 'user') "
    "| list %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + _CALLS,
    before=_TOOLS,
)

# Idefics's loops over parts, so a text shows as nothing.
PARTS = each_turn("{% for part in m.content %}[{{ part.text }}]{% endfor %}")

# LLaVA's takes a user's parts, and only the first part of a system message.
MIXED = each_turn(
    "{% if m.role == 'user' %}{% for part in m.content %}[{{ part.text }}]{% endfor %}"
    "{% elif m.role == 'system' %}{{ m.content[0].text }}{% else %}{{ m.content + '' }}{% endif %}"
)

# Gemma 2's has no system turn, demands alternating roles, and trims.
STRICT = each_turn(
    "{% if m.role == 'system' %}{{ raise_exception('no system turn') }}{% endif %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('take turns') }}"
    "{% endif %}{{ m.content | trim }}"
)

# Some skip the roles that they do not know.
DEAF = each_turn("{% if m.role in ('user', 'assistant') %}{{ m.content }}{% endif %}")

# Mistral Nemo's shows the system's text only if a user speaks last, and no text beside calls.
SHORT_IDS = (
    _TOOLS
    + """\
{% set system = messages[0].content if messages[0].role == 'system' else '' %}
{% set next = namespace(role='user') %}
{% for m in messages[1 if system else 0:] %}
{% if m.tool_calls %}
{% for c in m.tool_calls %}
{% if c.id | length != 9 %}{{ raise_exception('nine characters') }}{% endif %}
<call {{ c.id }}>{{ c.function | tojson }}{% endfor %}
{% elif m.role == 'tool' %}<result {{ m.tool_call_id }}>{{ m.content }}
{%- elif m.role != next.role %}{{ raise_exception('take turns') }}
{% else %}
{% set next.role = 'assistant' if m.role == 'user' else 'user' %}
<{{ m.role }}>{{ system if loop.last and m.role == 'user' }}{{ m.content }}{% endif %}
{% endfor %}"""
)

# gpt-oss's knows the developer, but only at the start, and shows only a turn's first call.
CHANNELS = (
    _TOOLS
    + """\
{% for m in messages %}
{% if m.role in ('system', 'developer') %}{{ '<rules>' + m.content if loop.first }}
{%- elif m.tool_calls %}
{% if m.content and m.thinking %}{{ raise_exception('text or thinking') }}{% endif %}
<analysis>{{ m.content or m.thinking }}<call>{{ m.tool_calls[0].function | tojson }}
{%- elif m.role in ('user', 'assistant', 'tool') %}<{{ m.role }}>{{ m.content }}{% endif %}
{% endfor %}"""
    + _REPLY
)

# DeepSeek R1's shows no tools, and calls only if `content` is null. It prints their arguments.
NO_TOOLS = each_turn(
    "{% if m.content is none %}{% for c in m.tool_calls %}<call>{{ c.function.arguments }}"
    "{% endfor %}{% else %}{{ m.content }}{% endif %}"
)

# Granite 3's shows tools, documents and results, and no calls.
NO_CALLS = each_turn(
    "{{ m.content }}", before=_TOOLS + "{% for d in documents or [] %}({{ d.text }}){% endfor %}"
)

# Qwen3-Coder's writes each argument, so it shows nothing of ones that are no object.
XML = each_turn(
    "{{ m.content }}{% for c in m.tool_calls if c.function.arguments is mapping %}"
    "{% for name, value in c.function.arguments.items() %}<{{ name }}={{ value }}>{% endfor %}"
    "{% endfor %}",
    before=_TOOLS,
)

# Functionary's heads a result with its function's name.
NAMED = each_turn(
    "{% if m.role == 'tool' %}from {{ m.name }}: {% endif %}{{ m.content }}" + _CALLS, before=_TOOLS
)

# Magistral's takes reasoning as a part.
THINKING_PART = each_turn(
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<think>' + part.thinking + '</think>' if part.type == 'thinking' else part.text }}"
    "{% endfor %}{% endif %}"
)

# An adapter's own may keep only the latest messages.
FORGETFUL = "{% set messages = messages[-8:] %}" + PLAIN

ALL = {name: text for name, text in globals().items() if name.isupper() and name[0] != "_"}
