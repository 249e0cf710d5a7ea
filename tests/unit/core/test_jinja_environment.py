"""The quick ways through Jinja's sandbox give what its own would, and allow nothing more."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lorakeet_core.text.chat_template import Templates
from lorakeet_core.text.jinja_environment import Environment


class Stock(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj, attribute):
        if attribute.startswith("_"):
            return Environment().unsafe_undefined(obj, attribute)
        return super().unsafe_undefined(obj, attribute)


VALUES = {
    "m": {"role": "a {0}", "items": "key", "first": 1, "_own": 2, "pop": 3, "call": {"index": 4}},
    "texts": ["a b", {"role": None}],
    "text": "{0.role} {0.__class__}",
}
OBJECTS = [*VALUES, "m.role", "m.call", "texts[1]", "absent", "ns", "loop", "none", "(text | e)"]
OBJECTS += ["twice", "twice(m)", "'a'"]
NAMES = ["role", "absent", "items", "first", "last", "index", "index0", "length", "_own", "pop"]
NAMES += ["__class__", "get", "update", "clear", "format", "format_map", "split", "count", "call"]
NAMES += ["upper", "keys", "previtem", "_iterable", "_Namespace__attrs", "copy", "method"]
ARGUMENTS = ["", "'role'", "m", "m.role, texts[0].upper()", "sep='a'", "*texts", "**m.call", "if=1"]
STEPS = st.one_of(
    st.sampled_from(NAMES).map(".{}".format),
    st.sampled_from(NAMES).map("['{}']".format),
    st.builds(".{}({})".format, st.sampled_from(NAMES), st.sampled_from(ARGUMENTS)),
)
PLACES = [
    "{{ X if X is not callable }}",
    "{{ X is defined }}",
    "{{ X + 1 }}",
    "{% for each in X %}{{ each }}{% endfor %}",
    "{% for each in texts if X %}{{ loop.index }}{% endfor %}",
    "{% macro inner(given=X) %}{{ given is string }}{% endmacro %}{{ inner() }}",
    "{% autoescape true %}{{ twice(X is mapping, b='<') }}{% endautoescape %}",
]
OPENING = (
    "{% macro twice(a, b='') %}{{ a }}{{ b }}{{ a }}{% endmacro %}"
    "{% set ns = namespace(role='r', first=m, _own=1, method=text.format) %}"
)


def outcome(environment, source):
    values = copy.deepcopy(VALUES)
    try:
        result = environment.from_string(source).render(values)
    except Exception as error:
        result = type(error), str(error)
    assert values == VALUES
    return result


def source_of(expression, place):
    return f"{OPENING}{{% for _ in texts %}}{place.replace('X', expression)}{{% endfor %}}"


@settings(max_examples=500)
@given(st.sampled_from(OBJECTS), st.lists(STEPS, min_size=1, max_size=2), st.sampled_from(PLACES))
def test_expressions_mean_what_they_do_in_jinjas_sandbox(start, steps, place):
    source = source_of(start + "".join(steps), place)
    assert outcome(Environment(), source) == outcome(Stock(), source)


@pytest.mark.parametrize(
    "expression",
    ["m.clear()", "m.pop('role')", "texts.pop()", "text.format(m)", "ns._own", "loop._iterable"],
)
def test_the_sandbox_still_refuses(expression):
    error, _ = outcome(Environment(), source_of(expression, "{{ X }}"))
    assert error.__name__ == "SecurityError"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)
OPTIONS = [{}, {"indent": 0}, {"indent": 2}, {"indent": 4}, {"ensure_ascii": True}]
OPTIONS += [{"indent": 2, "ensure_ascii": True}, {"indent": 2, "sort_keys": True}]


@given(JSON, st.sampled_from(OPTIONS))
def test_json_is_written_as_python_writes_it(value, options):
    variables = {"value": value, "options": options}
    written = Templates().render("{{ value | tojson(**options) }}", variables, [], 10**6)
    assert written == json.dumps(value, **{"ensure_ascii": False} | options)


@pytest.mark.parametrize("max_chars", [0, 1000, 10_000])
def test_a_render_that_is_paused_gives_the_same_text(max_chars):
    arguments = "{% for m in messages %}{{ m }},{% endfor %}", {}, range(500), max_chars
    rendering = Templates().start(*arguments)
    pauses = 0
    while rendering.advance():
        pauses += 1
    whole = "".join(f"{number}," for number in range(500))
    text = rendering.finish()
    assert whole.startswith(text) and min(len(whole), max_chars + 1) <= len(text) < max_chars + 5
    assert bool(pauses) == bool(max_chars)
