"""Small chat templates that treat tools as Qwen's and Llama 3's do."""

HERMES = """\
{% if tools %}<|start|>system
{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|end|>{% endif %}
{% for m in messages %}<|start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|end|>{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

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
