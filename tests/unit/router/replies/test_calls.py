"""Tool calls are told from text in every form, and a broken one is never finished."""

import ast
import json

import pytest
from pydantic_core import from_json

from lorakeet_router.replies.parts import joined
from support.replies import END, FORMS, KINDS, Model, calls_of, text_of

TYPES = {"text": "string", "count": "integer", "flag": "boolean", "list": "array", "map": "object"}
PROPERTIES = {key: {"type": kind} for key, kind in TYPES.items()} | {
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["string", "integer"]},
    "code": {"$ref": "#/$defs/Code"},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"Code": {"enum": ["007", "12"]}}}
FUNCTIONS = [{"name": "f", "parameters": SCHEMA}, {"name": "f_größe"}]
ARGUMENTS = {
    "text": ' 12 "}\\\n<b>🦜\n',
    "count": -3,
    "flag": True,
    "list": [1.5, None, "]"],
    "map": {"a": {"b": False}},
    "maybe": None,
    "code": "12",
}
CALLS = [("f", ARGUMENTS), ("f_größe", {})]
every_form = pytest.mark.parametrize("form", FORMS)


async def chat_in(form, kind="special", **options):
    return await Model(FORMS[form][0], kind).chat(functions=FUNCTIONS, **options)


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@every_form
@pytest.mark.parametrize("kind", KINDS)
async def test_calls_come_back_as_they_were_made(form, kind):
    choice = (await chat_in(form, kind)).read(FORMS[form][1](CALLS) + "\n")
    assert (calls_of(choice), text_of(choice), choice.finish) == (CALLS, "", "tool_calls")


@every_form
async def test_arguments_stream_as_they_come(form):
    chat = await chat_in(form)
    reply = FORMS[form][1]([("f", {"text": "abc" * 20, "list": ["def" * 20]})])
    for cut in (reply.index("abc") + 30, reply.index("def") + 30):
        so_far = joined(chat.deltas(chat.model.spell(reply[:cut]), finish=None))
        assert text_of(so_far, "arguments").endswith(reply[cut - 30 : cut])


@every_form
async def test_a_call_that_is_cut_anywhere_is_text_or_unfinished_or_whole(form):
    chat = await chat_in(form, "plain")
    reply = FORMS[form][1](CALLS[:1])
    whole = text_of(chat.read(reply), "arguments")
    for cut in range(1, len(reply)):
        choice = joined(chat.deltas([*chat.model.spell(reply[:cut]), END]))
        arguments = text_of(choice, "arguments")
        assert (choice.finish == "tool_calls") == (arguments == whole)
        if not calls_of(choice):
            assert text_of(choice) == reply[:cut] or form == "harmony"
        elif arguments != whole:
            assert isinstance(from_json(arguments, allow_partial=True), dict)
            assert calls_of(choice) == [("f", arguments)]


@every_form
async def test_only_the_first_call_is_taken_if_one_is_allowed(form):
    choice = (await chat_in(form, several=False)).read(FORMS[form][1](CALLS))
    assert (calls_of(choice), text_of(choice), choice.finish) == (CALLS[:1], "", "tool_calls")


@every_form
@pytest.mark.parametrize("name", ["g", "fun"])
async def test_a_call_of_an_unknown_tool_is_text(form, name):
    reply = FORMS[form][1]([(name, {"text": "x"})])
    choice = (await chat_in(form, "added")).read(reply)
    text = '{"text": "x"}' if form == "harmony" else reply
    assert (choice.parts, choice.finish) == ([("text", text)], "stop")


@every_form
async def test_a_reply_that_is_cut_by_its_length_says_so(form):
    assert (await chat_in(form)).read(FORMS[form][1](CALLS), "length").finish == "length"


A = '{"name": "f", "arguments": {"x": "}"}}'
CALL = ("f", {"x": "}"})
NONE = ("f", {})


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        ("hermes", f"Let me see.\n{hermes(A)}\nand {hermes(A)}\n", "Let me see.\nand", [CALL] * 2),
        ("hermes", f"<tool_call>{A}", "", [CALL]),
        ("hermes", hermes('{"parameters": {"x": "}"}, "name": "f"}'), "", [CALL]),
        ("hermes", hermes('{"name": "f", "arguments": "{\\"x\\": \\"}\\"}"}'), "", [CALL]),
        ("hermes", hermes('{"type": "function", "name": "f"}'), "", [NONE]),
        ("hermes", f"<tool_call>no {hermes(A)}", "<tool_call>no", [CALL]),
        ("llama", f"<|python_tag|>{A}\n{A};", "", [CALL] * 2),
        ("llama", f"Well. <|python_tag|>{A}", "Well.", [CALL]),
        ("mistral-list", f'So[TOOL_CALLS] [{A[:-1]}, "id": "abcdefghi"}}]', "So", [CALL]),
        ("mistral-args", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"x": "}"}', "", [CALL]),
        ("mistral-args", '[TOOL_CALLS]f{"x": "}"}', "", [CALL]),
        ("glm-xml", "<tool_call>f</tool_call>", "", [NONE]),
        ("python", "<|python_start|>[f(), f( x = '}', ),]<|python_end|>", "", [NONE, CALL]),
        ("tagged-python", "So <|calls|>[f()]<|done|>it is", "Soit is", [NONE]),
        ("harmony", " to=functions.f<|channel|>commentary json<|message|>{}", "", [NONE]),
        (
            "harmony",
            "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
            "<|channel|>analysis to=functions.f code<|message|>{}",
            "On it.",
            [NONE],
        ),
    ],
)
async def test_calls_are_read_as_models_vary_them(form, reply, text, calls):
    choice = (await chat_in(form, "added")).read(reply)
    assert (text_of(choice), calls_of(choice), choice.finish) == (text, calls, "tool_calls")


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        ("hermes", hermes('{"name": ["f"]}')),
        ("hermes", hermes('{"arguments": {oops}, "name": "f"}')),
        ("hermes", hermes("{}")),
        ("hermes", A),
        ("llama", '{"answer": 42}'),
        ("llama", '{"name": "f", "age": 42}'),
        ("llama", f"For example {A}"),
        ("llama", "<|python_tag|>search.call(query='x')"),
        ("python", "[f] is a list, and so is [f()]"),
        ("python", " [1, 2]\n"),
    ],
)
async def test_what_is_garbled_before_its_name_comes_back_as_text(form, reply):
    choice = (await chat_in(form, "added")).read(reply)
    assert (choice.parts, choice.finish) == ([("text", reply)], "stop")


@pytest.mark.parametrize(
    ("form", "reply", "arguments"),
    [
        ("hermes", hermes(A[:-1]), '{"x": "}"'),
        ("hermes", hermes('{"name": "f", "x": 1}'), "{"),
        ("hermes", hermes('{"name": "f", "arguments": [1]}'), "{"),
        ("hermes", hermes('{"name": "f", "arguments": {"x": 01}}'), '{"x": '),
        ("hermes", hermes('{"name": "f", "arguments": {"x": NaN}}'), '{"x": '),
        ("hermes", hermes('{"name": "f", "arguments": {"x": 1,}}'), '{"x": 1,'),
        ("hermes", hermes('{"name": "f", "arguments": {"x": "\\q"}}'), '{"x": "'),
        ("hermes", hermes('{"name": "f", "arguments": {}, "name": "f"}'), "{"),
        ("hermes", hermes(A[:-5] + "[" * 999 + "]" * 999 + "}}"), '{"x": ' + "[" * 100),
        ("hermes", hermes('{"name": "f", "arguments": {"x": "\\ud83e!"}}'), '{"x": "'),
        ("python", '[f("north")]', "{"),
        ("python", "[f(x=open('/'))]", '{"x": '),
        ("qwen-xml", "<tool_call><function=f>oops</function></tool_call>", "{"),
        ("glm-xml", "<tool_call>f<arg_key>x</arg_key>1</tool_call>", "{"),
    ],
    ids=range(14),
)
async def test_what_is_garbled_after_its_name_stays_unfinished(form, reply, arguments):
    choice = (await chat_in(form)).read(reply + FORMS[form][1]([NONE]))
    assert (calls_of(choice)[0], choice.finish) == (("f", arguments), "stop")


async def test_numbers_and_escapes_stay_as_they_were_written():
    arguments = r'{"n": 1.10, "s": "\ud83e\udd9c\u00e9\/", "big": 123456789012345678901234567890}'
    choice = (await chat_in("hermes")).read(hermes(f'{{"name": "f", "arguments": {arguments}}}'))
    assert text_of(choice, "arguments") == arguments


@pytest.mark.parametrize(
    "value",
    [
        r"""'it\'s "so"\n\x41\101\u00e9\U0001F99C\a'""",
        '"""two\nlines, "quoted" """',
        "''",
        "{'a': (1, 2,), 'b': [True, None, -.5, 1_000, 1e3],}",
    ],
)
async def test_a_python_literal_means_what_it_does_to_python(value):
    choice = (await chat_in("python")).read(f"[f(x={value})]")
    assert calls_of(choice) == [("f", {"x": json.loads(json.dumps(ast.literal_eval(value)))})]


@pytest.mark.parametrize("form", ["qwen-xml", "glm-xml"])
@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "null", "null"),
        ("text", '{"a": 1}', '{"a": 1}'),
        ("text", "", ""),
        ("count", "7", 7),
        ("count", "many", "many"),
        ("flag", "False", False),
        ("list", "['a', None]", ["a", None]),
        ("maybe", "None", None),
        ("maybe", "None left", "None left"),
        ("either", "7", 7),
        ("either", "true", "true"),
        ("code", "007", "007"),
        ("unknown", "[7]", [7]),
        ("unknown", "007", "007"),
    ],
)
async def test_a_value_in_xml_gets_its_type_from_the_schema(form, key, written, value):
    choice = (await chat_in(form)).read(FORMS[form][1]([("f", {key: written})]))
    assert calls_of(choice) == [("f", {key: value})]
