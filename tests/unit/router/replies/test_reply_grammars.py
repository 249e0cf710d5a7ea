"""Grammars on real llguidance, set up as our engine does and as vLLM does."""

import json
import random
import re

import jsonschema
import pytest

from lorakeet_core.errors import BadSchema
from lorakeet_core.protocol.generate import Grammar
from lorakeet_node_agent.requests import grammar_worker
from lorakeet_node_agent.requests.grammar_worker import GrammarRules, GrammarVocabulary, Matchers
from lorakeet_router.replies.grammars import grammar_for
from lorakeet_router.replies.options import Constraint
from lorakeet_router.replies.parts import joined
from support import tool_templates
from support.replies import END, FORMS, KINDS, Chat, Model, calls_of, text_of
from support.tool_templates import HARMONY, HERMES, OPENS_THOUGHT, THINKER

PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer", "minimum": 3, "maximum": 9},
        "gate": {"$ref": "#/$defs/Gate"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "either": {"type": ["boolean", "string"]},
        "flag": {"type": "boolean"},
        "gates": {"type": "array", "items": {"$ref": "#/$defs/Gate"}, "maxItems": 2},
    },
    "required": ["count", "gate"],
    "additionalProperties": False,
    "$defs": {"Gate": {"enum": ["north", "n", "7"]}},
}
FUNCTIONS = [{"name": "f", "parameters": PARAMETERS, "strict": True}, {"name": "f_now"}]
GOOD = ("f", {"text": "<b>\n", "count": 3, "gate": "7", "flag": True, "gates": ["n"]})
OBJECT = Constraint("json", {"type": "object", "required": ["a"]}, "response_format")
COMPLETION = Chat(Model(HERMES), None)
every_form = pytest.mark.parametrize("form", FORMS)
every_kind = pytest.mark.parametrize("kind", KINDS)


class Engine:
    """Follows one chat's grammar."""

    def __init__(self, name, chat, constraint=None):
        model = chat.model
        tags = model.tokenizer.vocabulary.tags if name == "vllm" else None
        self.chat = chat
        self.lark = grammar_for(constraint, chat.form, tags)
        self._ours = Matchers(model.backend.to_str())
        self._rules = GrammarRules("tenant", GrammarVocabulary(), Grammar(self.lark, (END,)))
        self._ours.begin(0, self._rules, [])  # The agent checks vLLM's grammars too.
        self._vllm = (
            model.matcher_in_vllm(self._ours.expand(self.lark)) if tags is not None else None
        )

    def mask_after(self, tokens):
        """Return the next mask, given a reply that has grown by one token or is new."""
        if self._vllm is None:
            if tokens:
                return self._ours.advance([(0, tokens[-1:])], [])[0]
            return self._ours.begin(0, self._rules, [])
        if not tokens:
            self._vllm.reset()
        self._vllm.consume_tokens(tokens[-1:])
        return self._vllm.compute_bitmask()

    def allows(self, text):
        tokens = [*self.chat.model.spell(text), END]
        return all(has(self.mask_after(tokens[:at]), token) for at, token in enumerate(tokens))

    def wander(self, rng, markup):
        """Return the choice of a model that picks at random, but likes to write `markup`."""
        model = self.chat.model
        tokens = []
        wish = []
        while END not in tokens[-1:] and len(tokens) < 400:
            mask = self.mask_after(tokens)
            allowed = [t for t in range(model.backend.get_vocab_size()) if has(mask, t)]
            if not wish or wish[0] not in allowed:
                wishes = [each for each in markup if each[0] in allowed and rng.random() < 0.15]
                wish = list(rng.choice(wishes or [[rng.choice(allowed)]]))
            tokens.append(wish.pop(0))
        finish = "stop" if tokens[-1] == END else "length"
        return joined(self.chat.deltas(tokens, finish, lark=self.lark))


def has(mask, token):
    return bool(mask[token // 8] >> token % 8 & 1)


@pytest.fixture(params=["ours", "vllm"])
def engine(request, monkeypatch):
    monkeypatch.setattr(grammar_worker, "limit_cpu", lambda seconds: None)
    return lambda *arguments: Engine(request.param, *arguments)


def final(form, text):
    return f"<|channel|>final<|message|>{text}" if form == "harmony" else text


@every_form
@every_kind
async def test_a_required_call_fits_its_schema(engine, form, kind):
    template, write = FORMS[form]
    bound = engine(await Model(template, kind).chat(functions=FUNCTIONS, required=True))
    assert bound.allows(write([GOOD])) and bound.allows(write([("f_now", {})]))
    assert bound.allows(write([("f", {"count": 9, "gate": "n"})]))
    assert bound.allows(write([GOOD, GOOD])) == (form != "harmony")
    bad = [("g", {}), ("f", {"count": 3}), ("f", GOOD[1] | {"count": 2}), ("f_now", {"a": 1})]
    assert not any(bound.allows(write([call])) for call in bad)
    assert not bound.allows(final(form, "Hello"))
    one = engine(await bound.chat.model.chat(functions=FUNCTIONS, required=True, several=False))
    assert one.allows(write([GOOD])) and not one.allows(write([GOOD, GOOD]))


@every_form
@every_kind
async def test_a_strict_tool_leaves_text_free_and_binds_calls(engine, form, kind):
    template, write = FORMS[form]
    bound = engine(await Model(template, kind).chat(functions=FUNCTIONS))
    lead = {"llama": "So <|python_tag|>", "python": "So <|python_tag|>"}.get(form, "So ")
    if form == "harmony":
        lead = "<|channel|>commentary<|message|>So<|end|><|start|>assistant"
    assert bound.allows(final(form, "Hello <b> {}"))
    for before in ("", lead):
        assert bound.allows(before + write([GOOD]))
        assert not bound.allows(before + write([("f", {})]))


@every_form
async def test_with_a_schema_too_the_reply_is_calls_or_the_json(engine, form):
    template, write = FORMS[form]
    bound = engine(await Model(template, "plain").chat(functions=FUNCTIONS), OBJECT)
    assert bound.allows(write([GOOD])) and not bound.allows(final(form, "Hello"))
    answer = json.dumps({"a": "<tool_call>f</tool_call>[TOOL_CALLS]f{}<|end|>"})
    assert bound.allows(final(form, answer))
    assert bound.chat.read(final(form, answer), lark=bound.lark).parts == [("text", answer)]


@every_form
@pytest.mark.parametrize("kind", ["added", "special"])
async def test_whatever_a_grammar_allows_is_read_as_calls_that_fit(engine, form, kind):
    rng = random.Random(form + kind)
    model = Model(FORMS[form][0], kind)
    bound = engine(await model.chat(functions=FUNCTIONS, required=True))
    words = ['"', '<|"|>', "\n</parameter>", "</arg_value>", "<|end|>", "null", "None", "\\", "\n"]
    markup = [[END], *map(model.spell, words)]
    choices = [bound.wander(rng, markup) for _ in range(6)]
    assert {choice.finish for choice in choices} - {"length"} == {"tool_calls"}
    for choice in choices:
        for name, arguments in calls_of(choice) if choice.finish != "length" else ():
            jsonschema.validate(arguments, PARAMETERS if name == "f" else {"const": {}})
            assert not text_of(choice)


@every_kind
@pytest.mark.parametrize(
    ("template", "opener", "closer", "may_skip"),
    [
        (THINKER, "<think>", "</think>\n\n", True),
        (OPENS_THOUGHT, "", "</think>\n\n", False),
    ],
    ids=["by-the-model", "by-the-template"],
)
async def test_a_grammar_binds_after_the_thought(engine, kind, template, opener, closer, may_skip):
    model = Model(template, kind)
    call = FORMS["hermes"][1]([GOOD])
    for bound, answer in [
        (engine(await model.chat(), OBJECT), '{"a": 1}'),
        (engine(await model.chat(functions=FUNCTIONS, required=True)), call),
        (engine(await model.chat(functions=FUNCTIONS)), "So " + call),
    ]:
        thought = opener + (
            "Maybe <tool_call>oops</tool_call>?" if bound.chat.form.tools else "Hm."
        )
        assert bound.allows(thought + closer + answer)
        assert bound.allows(answer) == may_skip
        assert not bound.allows(thought + answer)
        assert not bound.allows(thought + closer + "<tool_call>Hello")


@pytest.mark.parametrize("form", ["hermes", "llama"])
async def test_a_strict_tool_lets_any_model_think(engine, form):
    """An adapter may have been taught to think, with no sign of it in its template or tokens."""
    template, write = FORMS[form]
    bound = engine(await Model(template, "plain").chat(functions=FUNCTIONS))
    reply = f"\n<think><tool_call>oops {write([GOOD])}</think>\n\n{write([('f_now', {})])}"
    assert bound.allows(reply) and not bound.allows("<think>Hm.")
    assert calls_of(bound.chat.read(reply, lark=bound.lark)) == [("f_now", {})]


@every_form
@pytest.mark.parametrize("name", ["Translate", "think", "a.b-c"])
async def test_a_tools_name_may_look_like_markup(engine, form, name):
    template, write = FORMS[form]
    bound = engine(await Model(template, "plain").chat(functions=[{"name": name, "strict": True}]))
    reply = write([(name, {})])
    assert bound.allows(reply)
    assert calls_of(bound.chat.read(reply, lark=bound.lark)) == [(name, {})]


@every_kind
async def test_a_grammar_binds_the_final_channel(engine, kind):
    bound = engine(await Model(HARMONY, kind).chat(), OBJECT)
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    for header in ("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"):
        assert bound.allows(thought + header + '{"a": 1}')
        assert not bound.allows(thought + header + "Hello")
    assert not bound.allows(thought)


@pytest.mark.parametrize(
    ("template", "fields"),
    [
        (HERMES, {}),
        (THINKER, {"variables": {"enable_thinking": False}}),
        (tool_templates.thinker(), {"reasoning_effort": "none"}),
    ],
    ids=range(3),
)
async def test_a_model_that_does_not_think_is_bound_from_its_first_token(engine, template, fields):
    model = Model(template, "plain")
    mask = engine(await model.chat(**fields), OBJECT).mask_after([])
    firsts = [
        model.backend.id_to_token(t) for t in range(model.backend.get_vocab_size()) if has(mask, t)
    ]
    assert sorted(firsts) == ["{", '{"']


@every_kind
@pytest.mark.parametrize("template", [HERMES, THINKER, OPENS_THOUGHT, HARMONY], ids=range(4))
async def test_a_reply_that_stops_has_an_answer_that_fits(engine, kind, template):
    """The expression allows what looks like a thought's tags, and the space that follows them."""
    pattern = r"[ \n]{0,3}(<think>|</think>|<\|end\|>|[a-z]){1,3}\n?"
    rng = random.Random(kind)
    model = Model(template, kind)
    bound = engine(await model.chat(), Constraint("regex", pattern, "structured_outputs"))
    markup = [[END], *map(model.spell, ["<think>", "</think>", "<|end|>", "\n"] * 2)]
    choices = [bound.wander(rng, markup) for _ in range(12)]
    answers = [text_of(choice) for choice in choices if choice.finish == "stop"]
    assert answers and all(re.fullmatch(pattern, answer) for answer in answers)


@pytest.mark.parametrize(
    ("kind", "value", "fitting", "others"),
    [
        ("choice", ["a", "ab", '"\n\x7f🦜'], ["a", "ab", '"\n\x7f🦜'], ["", "abb"]),
        ("regex", r"^\d+/[a\/]\\$", ["12/a\\", "1//\\"], ["12/a"]),
        ("regex", 'a/ | "b"\nc: /d', ["a/ ", ' "b"\nc: /d'], ["a", "b"]),
        ("regex", "", [""], ["a"]),
        ("grammar", 'start: answer+\nanswer: "x" | client\nclient: "}" // }', ["x}x"], ["y"]),
        ("grammar", 'root ::= "a" digit+\ndigit ::= [0-9]', ["a12"], ["a", "1"]),
    ],
)
async def test_choices_expressions_and_grammars_bind(engine, kind, value, fitting, others):
    constraint = Constraint(kind, value, "structured_outputs")
    thinker = await Model(OPENS_THOUGHT, "added").chat()
    for chat, thought in ((COMPLETION, ""), (thinker, "Hm.</think>\n\n")):
        bound = engine(chat, constraint)
        assert all(bound.allows(thought + text) for text in fitting)
        assert not any(bound.allows(thought + text) for text in others)


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("regex", "a\\", "ends in a backslash"),
        ("regex", "(a", "invalid"),
        ("regex", "a(?=b)", "invalid"),
        ("grammar", "nonsense", "nor is it GBNF"),
        ("grammar", "start: missing", "missing"),
        ("grammar", 'start: "a"\n}\nother: %lark {\nstart: "b"', "invalid"),
    ],
)
def test_a_bad_constraint_is_refused_with_its_cause(engine, kind, value, cause):
    with pytest.raises(BadSchema, match=cause):
        engine(COMPLETION, Constraint(kind, value, "structured_outputs"))


@pytest.mark.parametrize("form", ["qwen-xml", "glm-xml", "python", "gemma"])
async def test_a_tool_that_names_no_keys_takes_any(engine, form):
    template, write = FORMS[form]
    functions = [{"name": "f", "parameters": {"additionalProperties": {"type": "integer"}}}]
    bound = engine(await Model(template).chat(functions=functions, required=True))
    assert bound.allows(write([("f", {"a": 1, "b": 2})]))
    assert not bound.allows(write([("f", {"a": "x"})]))


@pytest.mark.parametrize("form", ["qwen-xml", "glm-xml", "python"])
async def test_a_model_may_write_a_boolean_as_its_template_does(engine, form):
    template, write = FORMS[form]
    bound = engine(await Model(template).chat(functions=FUNCTIONS, required=True))
    reply = write([GOOD]).replace("true", "True")
    assert bound.allows(reply) and calls_of(bound.chat.read(reply, lark=bound.lark)) == [GOOD]


async def test_gemmas_own_syntax_holds_within_objects_and_lists(engine):
    template, write = FORMS["gemma"]
    kids = {"type": "array", "items": {"$ref": "#/$defs/Node"}, "minItems": 1, "maxItems": 2}
    properties = {"name": {"type": "string"}, "kids": {"anyOf": [kids, {"type": "null"}]}}
    node = {"type": "object", "properties": properties, "required": ["name"]}
    properties = {"root": {"$ref": "#/$defs/Node"}, "a:b": {"type": "string", "maxLength": 1}}
    functions = [{"name": "f", "parameters": {"properties": properties, "$defs": {"Node": node}}}]
    bound = engine(await Model(template).chat(functions=functions, required=True))
    leaf = {"name": "", "kids": None}
    trees = [{"name": '"},', "kids": [leaf] * count} for count in range(4)]
    replies = [write([("f", {"root": tree})]) for tree in [*trees, {"name": 1}, {"kids": None}]]
    assert list(map(bound.allows, replies)) == [False, True, True, False, False, False]
    assert calls_of(bound.chat.read(replies[2], lark=bound.lark)) == [("f", {"root": trees[2]})]
    as_json = '<|tool_call>call:f{"a:b":"x"}<tool_call|>'
    assert bound.allows(as_json) and not bound.allows(as_json.replace("x", "xx"))
    assert calls_of(bound.chat.read(as_json, lark=bound.lark)) == [("f", {"a:b": "x"})]


@pytest.mark.parametrize("form", ["qwen-xml", "python", "gemma"])
@pytest.mark.parametrize(
    "target",
    [
        "#/$defs/Chain",
        "#/definitions/Old",
        "#/$defs/Box/properties/inner",
        "#/$defs/a~1b",
        "#/$defs/a%20b",
        "#/$defs/Outward",
        "#/properties/plain",
    ],
)
async def test_a_parameter_keeps_to_what_its_reference_leads_to(engine, form, target):
    template, write = FORMS[form]
    small = {"type": "integer", "maximum": 5}
    definitions = {"Small": small, "a/b": small, "a b": small, "a~1b": {}, "a%20b": {}}
    definitions["Chain"] = {"$ref": "#/definitions/Old"}
    definitions["Box"] = {"properties": {"inner": {"$ref": "#/$defs/Small"}}}
    definitions["Outward"] = {"$ref": "#/properties/plain"}
    parameters = {"properties": {"n": {"$ref": target, "minimum": 2}, "plain": small}}
    parameters |= {"$defs": definitions, "definitions": {"Old": {"$ref": "#/$defs/Small"}}}
    functions = [{"name": "f", "parameters": parameters, "strict": True}]
    bound = engine(await Model(template).chat(functions=functions, required=True))
    assert [bound.allows(write([("f", {"n": n})])) for n in (1, 3, 6)] == [False, True, False]


@every_form
async def test_a_grammar_grows_no_faster_than_the_definitions(form):
    async def length(count):
        properties = {f"p{n}": {"$ref": f"#/$defs/D{n}"} for n in range(count)}
        definitions = {f"D{n}": {"type": "integer", "maximum": n} for n in range(count)}
        functions = [{"name": "f", "parameters": {"properties": properties, "$defs": definitions}}]
        chat = await Model(FORMS[form][0]).chat(functions=functions, required=True)
        return len(grammar_for(None, chat.form))

    assert await length(200) < 12 * await length(20)


@pytest.mark.parametrize("form", ["qwen-xml", "python"])
@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"type": "array"}, "of type object"),
        ({"properties": 5}, "not a valid schema"),
        ({"properties": {"a": {"type": "strng"}}}, "invalid"),
        ({"properties": {"a": {"$ref": "#/$defs/missing"}}}, "invalid"),
        ({"properties": {"a >": {}}}, "cannot be a key"),
        ({"minProperties": 1}, "minProperties"),
        ({"properties": {f"key{n}": {} for n in range(9000)}}, "too many parameters"),
    ],
    ids=range(7),
)
async def test_a_schema_that_a_form_cannot_keep_to_is_refused(engine, form, parameters, cause):
    chat = await Model(FORMS[form][0]).chat(functions=FUNCTIONS)
    chat.form.tools.functions["f"] = {"parameters": parameters, "strict": True}
    with pytest.raises(BadSchema, match=cause):
        engine(chat)
