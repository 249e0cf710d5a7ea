"""A chat with tools gets the template named `tool_use`, however it was saved."""

import json

import pytest
from transformers import AutoTokenizer

from lorakeet_core.text.chat_template import Templates
from support.models import CHAT_TEMPLATE, add_tools_template

CHAT = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "unlock"}}]
# Each starts and ends with space that Jinja treats specially at the ends of a template.
DEFAULT = "  {% for m in messages %}\n[{{ m.role }}] {{ m.content }}{% endfor %}.\n"
FOR_TOOLS = (
    "\t{% macro show(tool) %}{{ tool.function.name }}{{ eos_token }}{% endmacro %}\n"
    "{% for tool in tools %}{{ show(tool) }}{% endfor %}{{ messages[0].content }}\n\n"
)
NAMED = {"default": DEFAULT, "tool_use": FOR_TOOLS, "rag": "never chosen"}
FORMS = pytest.mark.parametrize("as_files", [True, False], ids=["files", "config"])


@pytest.fixture
def save(tiny_model, tmp_path):
    def save(name, templates, as_files=True):
        tokenizer = AutoTokenizer.from_pretrained(tiny_model)
        tokenizer.chat_template = templates
        tokenizer.save_pretrained(tmp_path / name, save_jinja_files=as_files)
        return tmp_path / name

    return save


def assert_renders_as(ours, folder):
    theirs = AutoTokenizer.from_pretrained(folder)
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(
            CHAT, tools, add_generation_prompt=True, tokenize=False
        )
        variables = ours.template_tokens | {"tools": tools}
        assert Templates().render(ours.template, variables, CHAT, 999) == expected


@FORMS
async def test_a_base_models(pipeline_for, save, as_files):
    base = save("base", NAMED, as_files)
    assert_renders_as(pipeline_for(base).base, base)


@FORMS
@pytest.mark.parametrize(
    "templates",
    [
        NAMED | {"tool_use": "{{ tools | length }}"},
        NAMED | {"default": CHAT_TEMPLATE},
        CHAT_TEMPLATE,
    ],
    ids=["another for tools", "another default", "one for every chat"],
)
async def test_an_adapters_replace_the_bases(pipeline_for, save, templates, as_files):
    pipeline = pipeline_for(save("base", NAMED))
    adapter = save("adapter", templates, as_files)
    assert_renders_as(await pipeline.tokenizer(adapter), adapter)


@FORMS
async def test_a_copy_of_the_bases_is_no_difference(pipeline_for, save, as_files):
    pipeline = pipeline_for(save("base", NAMED, as_files))
    copies = [NAMED, DEFAULT, {"tool_use": FOR_TOOLS}, DEFAULT.replace("\n", "\r\n")]
    for number, templates in enumerate(copies):
        for form in (True, False):
            copy = save(f"copy {number} {form}", templates, form)
            assert await pipeline.tokenizer(copy) is pipeline.base


@FORMS
async def test_one_for_tools_alone_keeps_the_bases_default(pipeline, save, as_files):
    ours = await pipeline.tokenizer(save("adapter", {"tool_use": FOR_TOOLS}, as_files))
    assert_renders_as(ours, save("both", {"default": CHAT_TEMPLATE, "tool_use": FOR_TOOLS}))


async def test_a_file_for_tools_beside_a_default_in_the_config(pipeline, pipeline_for, save):
    folder = add_tools_template(save("mixed", DEFAULT, as_files=False), FOR_TOOLS)
    assert_renders_as(await pipeline.tokenizer(folder), save("both", NAMED))
    assert_renders_as(pipeline_for(folder).base, save("both", NAMED))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ tools }}\n{% endif %}", "is not valid Jinja (line 2"),
        ("{{ tools[0].function.nme + '!' }}", "fails on every plain chat"),
        ("{{ tools[0] | attr('__class__') }}", "reaches for Python objects"),
    ],
)
async def test_a_fault_in_the_file_for_tools_names_it(pipeline, tmp_path, template, cause):
    refusal = await pipeline.refusal(add_tools_template(tmp_path, template))
    assert refusal.startswith("InvalidTemplate: its additional_chat_templates/tool_use.jinja")
    assert cause in refusal


async def test_a_config_whose_template_for_tools_fails_still_serves_plain_chats(pipeline, tmp_path):
    named = {"default": DEFAULT, "tool_use": "{{ raise_exception('no') }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert await pipeline.refusal(tmp_path) is None
