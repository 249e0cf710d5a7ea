"""A template's form is learnt from what it renders, once for each tokenizer."""

import asyncio
import gc
import weakref
from dataclasses import replace

import pytest

from lorakeet_core.errors import BadRequest, Unavailable
from lorakeet_router.replies.trials import call_form_of, once_per_tokenizer
from support import tool_templates
from support.replies import Model, calls_of, renderer_of, text_of

FUNCTIONS = [{"name": "unlock"}]
HERMES_CALL = '<tool_call>{"name": "unlock", "arguments": {"gate": "north"}}</tool_call>'
TURNS = "{{% for m in messages %}}<{{{{ m.role }}}}>{{{{ m.content }}}}{}<eot>{{% endfor %}}"


def writing(call, before="{{ tools | tojson }}"):
    """Return a template that writes each call, whose function is `c`, in the given way."""
    calls = f"{{% for c in m.tool_calls | map(attribute='function') %}}{call}{{% endfor %}}"
    return before + TURNS.format(calls)


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        (tool_templates.PYTHON, '[unlock(gate="north")]'),
        ("{# <tool_call> <|python_tag|> #}" + tool_templates.PYTHON, '[unlock(gate="north")]'),
        (
            writing("[{{ c.name }}({{ c.arguments.items() | map('join', '=') | join }})]"),
            "[unlock(gate='north')]",
        ),
        (
            writing("<|call|>{{ c.name }}<|sep|>{{ c.arguments | tojson }}<|done|>"),
            '<|call|>unlock<|sep|>{"gate": "north"}<|done|>',
        ),
        (
            tool_templates.QWEN_XML.replace("tool_call>", "seed:call>"),
            "<seed:call><function=unlock><parameter=gate>north</parameter></function></seed:call>",
        ),
        (
            tool_templates.GLM_XML.replace("\n", "").replace("'\\n'", "''"),
            "<tool_call>unlock<arg_key>gate</arg_key><arg_value>north</arg_value></tool_call>",
        ),
        (TURNS.format(""), HERMES_CALL),
        ("Call {{ tools }} within <tool_call> tags." + TURNS.format(""), HERMES_CALL),
    ],
    ids=range(8),
)
async def test_a_form_is_learnt_from_a_rendered_call(template, reply):
    choice = (await Model(template, "plain").chat(functions=FUNCTIONS)).read(reply)
    assert (calls_of(choice), text_of(choice)) == ([("unlock", {"gate": "north"})], "")


@pytest.mark.parametrize(
    "template",
    [
        writing("<call>{{ c.name }}{ {{- c.arguments.items() | map('join', ':') | join }}}</call>"),
        writing("{{ c.name }} {{ c.arguments | tojson }}"),
        writing("<" + "x" * 500 + ">{{ c | tojson }}"),
        writing(""),
    ],
    ids=["no JSON", "no opener", "long markup", "no calls"],
)
async def test_a_form_that_cannot_be_read_is_refused_only_with_tools(template):
    model = Model(template, "plain")
    with pytest.raises(BadRequest, match="form that cannot be read"):
        await model.chat(functions=FUNCTIONS)
    assert text_of((await model.chat()).read("Hello!")) == "Hello!"


async def test_a_small_context_does_not_cut_the_sample():
    renderer = renderer_of(replace(Model(tool_templates.MISTRAL_ARGS).tokenizer))
    renderer.scope.limit = 2
    assert (await call_form_of(renderer)).before == "[TOOL_CALLS]"


async def test_a_trial_is_shared_and_kept_but_its_failure_is_not():
    outcomes = [Unavailable("a worker ended"), "learnt"]

    @once_per_tokenizer
    async def trial(renderer):
        await asyncio.sleep(0)
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    renderer = renderer_of(replace(Model(tool_templates.HERMES).tokenizer))
    with pytest.raises(Unavailable):
        await trial(renderer)
    assert await asyncio.gather(trial(renderer), trial(renderer)) == ["learnt"] * 2
    assert await trial(renderer) == "learnt"
    tokenizer = weakref.ref(renderer.tokenizer)
    del renderer
    gc.collect()
    assert tokenizer() is None
