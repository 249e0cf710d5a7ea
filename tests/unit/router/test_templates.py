"""What a client sends reaches the prompt, or is refused. transformers is the reference."""

import asyncio
import copy
import gc
import json
import random
import re
import weakref
from dataclasses import replace
from itertools import pairwise

import jinja2
import pytest
from transformers import AutoTokenizer

from lorakeet_core.errors import BadRequest, ContextTooLong, Unavailable
from lorakeet_core.text.chat_template import RESERVED_VARIABLES, Templates
from lorakeet_core.text.template_sandbox import TemplateSandbox
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
from lorakeet_router.templates.conversation import Conversation
from lorakeet_router.templates.renderer import ChatRenderer
from lorakeet_router.templates.shapes import KINDS, abridged
from lorakeet_router.text.prompt_cache import PromptCache
from lorakeet_router.text.tokenizer import PromptScope, Tokenizer
from support import chat_templates as templates

TOOLS = [{"type": "function", "function": {"name": "weather", "description": "How warm."}}]
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


def says(role):
    return lambda content, **keys: {"role": role, "content": content, **keys}


system, developer, user, assistant = map(says, ("system", "developer", "user", "assistant"))


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(city, arguments=None):
    function = {"name": "weather", "arguments": arguments or json.dumps({"city": city})}
    return {"id": f"call_for_{city}", "type": "function", "function": function}


def calls(*cities, content="", **keys):
    return assistant(content, tool_calls=list(map(call, cities)), **keys)


def result(city, content):
    return {"role": "tool", "tool_call_id": f"call_for_{city}", "content": content}


@pytest.fixture(scope="module")
def base(tiny_model):
    return Tokenizer.of_base(read_base_tokenizer(tiny_model).bundle)


@pytest.fixture(scope="module")
def renderer(base):
    def renderer(template, sandbox=None, limit=100_000):
        tokenizer = replace(base, template=template, sandbox=sandbox)
        return ChatRenderer(tokenizer, PromptScope(PromptCache(), b"", "a", limit), sandbox, "a")

    return renderer


@pytest.fixture(scope="module")
def ours(renderer):
    return lambda template, *chat, **fields: renderer(template).render(
        Conversation(*chat, **fields)
    )


@pytest.fixture(scope="module")
def theirs(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)

    def theirs(template, messages, tools=None, **options):
        messages = copy.deepcopy(messages)
        for each in (each for m in messages for each in m.get("tool_calls", ())):
            each["function"]["arguments"] = json.loads(each["function"]["arguments"])
        options = {"add_generation_prompt": True, "tokenize": False} | options
        return tokenizer.apply_chat_template(messages, tools, chat_template=template, **options)

    return theirs


class CountingSandbox:
    def __init__(self):
        self.renders = 0
        self.failure = None
        self._templates = Templates()

    async def render(self, owner, *arguments):
        self.renders += 1
        if self.failure:
            raise self.failure
        return self._templates.render(*arguments)


# Each case has a template, what a client sends, and what transformers needs for the same prompt.
CASES = {
    "a text becomes a part": (templates.PARTS, [user("Hi")], [user(parts("Hi"))]),
    "parts stay parts": (templates.PARTS, [user(parts("a", "b"))], [user(parts("a", "b"))]),
    "parts become lines": (templates.PLAIN, [user(parts("a", "b"))], [user("a\nb")]),
    "each role has its form": (
        templates.MIXED,
        [system(parts("a", "b")), user("c"), assistant(parts("d", "e")), user(parts("f", "g"))],
        [system(parts("a\nb")), user(parts("c")), assistant("d\ne"), user(parts("f", "g"))],
    ),
    "an unknown developer is the system": (
        templates.PLAIN,
        [developer("a"), user("b")],
        [system("a"), user("b")],
    ),
    "a known developer stays": (
        templates.each_turn("{{ '!' if m.role == 'developer' }}{{ m.content }}"),
        [developer("a"), user("b")],
        [developer("a"), user("b")],
    ),
    "a system turn that raises": (templates.STRICT, [system("a"), user("b")], [user("a\n\nb")]),
    "a system turn that is skipped": (templates.DEAF, [system("a"), user("b")], [user("a\n\nb")]),
    "later system turns": (
        templates.CHANNELS,
        [system("a"), developer("b"), user("c"), system("d")],
        [system("a\n\nb\n\nd"), user("c")],
    ),
    "two users in a row": (templates.STRICT, [user("a"), user("b")], [user("a\n\nb")]),
    "reasoning as a part": (
        templates.THINKING_PART,
        [user("a"), assistant("b", reasoning="hm")],
        [user("a"), assistant([{"type": "thinking", "thinking": "hm"}, *parts("b")])],
    ),
    "reasoning with no place": (
        templates.PLAIN,
        [user("a"), assistant("b", reasoning="hm")],
        [user("a"), assistant("b")],
    ),
    "one call a turn": (
        templates.CHANNELS,
        [user("a"), calls("Oslo", "Rome"), result("Rome", "hot"), result("Oslo", "cold")],
        [user("a"), calls("Oslo"), result("Oslo", "cold"), calls("Rome"), result("Rome", "hot")],
    ),
    "text or reasoning beside a call": (
        templates.CHANNELS,
        [user("a"), calls("Oslo", content="b", reasoning="hm")],
        [user("a"), assistant("b"), calls("Oslo", thinking="hm")],
    ),
    "a result's name": (
        templates.NAMED,
        [user("a"), calls("Oslo"), result("Oslo", "cold")],
        [user("a"), calls("Oslo"), result("Oslo", "cold") | {"name": "weather"}],
    ),
    "null content": (
        templates.THINKER,
        [user("a"), calls("Oslo", content=None)],
        [user("a"), calls("Oslo")],
    ),
}


@pytest.mark.parametrize(("template", "sent", "needed"), CASES.values(), ids=CASES)
async def test_messages_are_put_as_the_template_needs_them(ours, theirs, template, sent, needed):
    before = copy.deepcopy(sent)
    assert await ours(template, sent) == theirs(template, needed)
    assert sent == before


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking", "tool_plan"])
async def test_reasoning_goes_under_the_key_that_the_template_reads(ours, theirs, key):
    template = templates.each_turn(f"({{{{ m.{key} }}}}){{{{ m.content }}}}")
    prompt = await ours(template, [user("a"), assistant("b", reasoning="hm")])
    assert prompt == theirs(template, [user("a"), assistant("b", **{key: "hm"})])
    assert "(hm)b" in prompt


@pytest.mark.parametrize("shown", ["{{ m.id }}{{ m.opts }}{{ m.name }}", "{{ m.agent + ':' }}"])
async def test_a_clients_own_keys_go_to_the_template(ours, theirs, shown):
    template = templates.each_turn(shown + "{{ m.content }}")
    chat = [user("Hi", id=7, opts={"a": [1]}, agent="scout", name="Ann")]
    assert await ours(template, chat) == theirs(template, chat)


@pytest.mark.parametrize("template", [templates.STRICT, templates.DEAF], ids=["raises", "skips"])
async def test_tools_work_with_no_system_turn(ours, template):
    chat = [user("Warm?"), calls("Oslo"), result("Oslo", "cold"), user("Sure?")]
    prompt = await ours(template, chat, TOOLS)
    assert prompt.startswith("<user>You can call") and json.dumps(TOOLS[0]) in prompt
    written = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert f"Warm?</><assistant>{written}</><user><tool_response>\ncold\n</tool_response>" in prompt
    assert prompt.endswith("Sure?</><assistant>")


async def test_only_what_a_template_lacks_is_put_in_words(ours):
    chat = [user("a"), calls("Oslo"), result("Oslo", "cold")]
    prompt = await ours(templates.NO_CALLS, chat, TOOLS)
    assert "You can call" not in prompt and "<tool_call>" in prompt and "<tool>cold" in prompt
    assert '<call>{"city": "Oslo"}' in await ours(templates.NO_TOOLS, chat)
    # The model is told Hermes's form, so its past calls must have that form too.
    prompt = await ours(templates.NO_TOOLS, chat, TOOLS)
    assert "You can call" in prompt and "<call>" not in prompt and '{"city": "Oslo"}' in prompt


async def test_short_ids_pair_up_and_stay_the_same(ours):
    chat = [user("a"), calls("Oslo", "Rome"), result("Rome", "hot"), result("Oslo", "cold")]
    prompt = await ours(templates.SHORT_IDS, chat, TOOLS)
    oslo, rome, *answered = re.findall(r"<(?:call|result) (\w{9})>", prompt)
    assert answered == [rome, oslo] and oslo != rome
    longer = await ours(templates.SHORT_IDS, [*chat, assistant("b"), user("c")], TOOLS)
    assert longer.startswith(prompt)
    own = assistant("", tool_calls=[call("Oslo") | {"id": "abcDEF123"}])
    assert "<call abcDEF123>" in await ours(templates.SHORT_IDS, [user("a"), own])


async def test_a_tool_gets_the_keys_that_the_template_needs(ours):
    shown = "{{ t.function.name + t.function.description }}{{ t.function.parameters.properties }}"
    template = "{% for t in tools or [] %}" + shown + "{% endfor %}" + templates.PLAIN
    bare = {"type": "function", "function": {"name": "now"}}
    assert await ours(template, [user("a")], [bare]) == "now{}<user>a</><assistant>"


@pytest.mark.parametrize("name", ["PLAIN", "STRICT", "PARTS", "THINKER"])
@pytest.mark.parametrize("start", ["It is", "It is ", ""])
async def test_the_final_message_is_continued(ours, theirs, name, start):
    template = templates.ALL[name]
    form = parts if name == "PARTS" else str
    expected = theirs(template, [user(form("It is")), assistant(form(start))], **CONTINUE)
    assert await ours(template, [user("It is"), assistant(start)], **CONTINUE) == expected
    assert expected.rstrip().endswith(start.strip()) and expected.count("</>") == 1


async def test_a_continued_chat_that_is_too_long_says_so(renderer):
    small = renderer(templates.PLAIN, limit=5)
    text = await small.render(Conversation([user("a" * 1000), assistant("b")], **CONTINUE))
    with pytest.raises(ContextTooLong):
        await small.tokenizer.encode_text(text, small.scope)


@pytest.mark.parametrize(
    ("effort", "variables", "shown"),
    [
        (None, None, " "),
        ("low", None, "low True"),
        ("none", None, "none False"),
        ("high", {"enable_thinking": False}, "high False"),
    ],
)
async def test_reasoning_effort_is_passed_as_by_vllm(ours, effort, variables, shown):
    template = templates.PLAIN + "{{ reasoning_effort }} {{ enable_thinking }}"
    prompt = await ours(template, [user("a")], variables=variables, reasoning_effort=effort)
    assert prompt == "<user>a</><assistant>" + shown


async def test_documents_are_shown(ours, theirs):
    variables = {"documents": [{"title": "a", "text": "b"}, {"title": "c", "text": "d"}]}
    prompt = await ours(templates.NO_CALLS, [user("e")], variables=variables)
    assert prompt == theirs(templates.NO_CALLS, [user("e")], **variables) and "(b)(d)" in prompt


async def test_a_variable_may_change_what_a_template_shows(renderer):
    render = renderer(
        templates.each_turn("{{ m.content if m.role == 'user' or not terse }}")
    ).render
    chat = [system("a"), user("b")]
    assert await render(Conversation(chat)) == "<system>a</><user>b</><assistant>"
    assert await render(Conversation(chat, None, {"terse": True})) == "<user>a\n\nb</><assistant>"


def test_transformers_own_options_are_no_variables():
    assert {"chat_template", "tokenize", "max_length"} < RESERVED_VARIABLES


REFUSALS = {
    "an old message": (
        templates.FORGETFUL,
        Conversation([user("a"), assistant("b")] * 4 + [user("c")]),
        r"messages\[0\].* content of this user message",
    ),
    "a long chat": (
        templates.FORGETFUL,
        Conversation([user("a"), assistant("b")] * 500),
        "a chat this long",
    ),
    "a message after repeats": (
        templates.each_turn("{{ m.content if not m.reasoning }}{{ m.reasoning if loop.first }}")
        + "{{ raise_exception('think') if messages[-1].role != 'user' and not "
        "messages[-1].reasoning }}",
        Conversation([user("a"), assistant("b")] * 9 + [user("a"), assistant("b", reasoning="c")]),
        r"messages\[19\]",
    ),
    "arguments that are no object": (
        templates.XML,
        Conversation([user("a"), assistant("", tool_calls=[call("Oslo", '{"city": "Os')])]),
        r"messages\[1\].* tool_calls",
    ),
    "tools": ("Hello {{ messages | length }}", Conversation([user("a")], TOOLS), "^tools: "),
    "documents": (
        templates.PLAIN,
        Conversation([user("a")], variables={"documents": [{"text": "b"}]}),
        "leaves out the documents",
    ),
    "bad documents": (
        templates.NO_CALLS,
        Conversation([user("a")], variables={"documents": "b"}),
        "list of objects",
    ),
    "calls after the text to continue": (
        templates.THINKER,
        Conversation([user("a"), calls("Oslo", content="b")], **CONTINUE),
        r"messages\[1\].* tool_calls",
    ),
    "a text to continue that is cut": (
        templates.each_turn("{{ m.content.split('</think>')[-1] }}"),
        Conversation([user("a"), assistant("hm</think>b")], **CONTINUE),
        "^continue_final_message: ",
    ),
    "the template's own rule": (templates.STRICT, Conversation([assistant("a")]), "take turns"),
    "no template": (None, Conversation([user("a")]), "no chat template"),
    "no messages": (templates.PLAIN, Conversation([]), "at least one"),
}


@pytest.mark.parametrize(("template", "chat", "cause"), REFUSALS.values(), ids=REFUSALS)
async def test_what_cannot_reach_the_prompt_is_refused(renderer, template, chat, cause):
    with pytest.raises(BadRequest, match=cause):
        await renderer(template).render(chat)


async def test_a_template_that_refuses_every_sample_is_judged_by_its_prompt(ours):
    picky = "{{ raise_exception('ask') if '?' not in messages[-1].content }}" + templates.DEAF
    assert await ours(picky, [user("Why?")]) == "<user>Why?</><assistant>"
    with pytest.raises(BadRequest, match=r"messages\[0\]"):
        await ours(picky, [system("Be brief."), user("Why?")])


async def test_trials_run_once_and_whatever_the_context(renderer):
    alone, shared = CountingSandbox(), CountingSandbox()
    chat = Conversation([system("a"), user("b")])
    expected = await renderer(templates.STRICT, alone).render(chat)
    render = renderer(templates.STRICT, shared, limit=5).render
    assert await asyncio.gather(*(render(chat) for _ in range(5))) == [expected] * 5
    assert shared.renders == alone.renders + 4


@pytest.mark.parametrize(
    "step", [[assistant("a"), user("b")], [calls("Oslo"), result("Oslo", "c")]]
)
async def test_a_growing_chat_soon_needs_no_trials(renderer, step):
    sandbox = CountingSandbox()
    render = renderer(templates.THINKER, sandbox).render
    for steps in range(4):
        await render(Conversation([user("a"), *step * steps]))
    sandbox.renders = 0
    for steps in (4, 5, 300):
        await render(Conversation([user("a"), *step * steps]))
    assert sandbox.renders == 3


def test_a_sample_is_bounded_and_has_every_pair_of_neighbours():
    shape = "".join(random.Random(0).choices(list(KINDS), k=10_000))
    short, places = abridged(shape)
    assert short == "".join(shape[place] for place in places) and len(short) < 1000
    assert set(pairwise(short)) == set(pairwise(shape))


async def test_a_failure_that_passes_is_not_kept(renderer):
    sandbox = CountingSandbox()
    render = renderer(templates.PARTS, sandbox).render
    for failure in (Unavailable("no worker"), BadRequest("is still running")):
        sandbox.failure = failure
        with pytest.raises(type(failure)):
            await render(Conversation([user("a")]))
    sandbox.failure = None
    assert await render(Conversation([user("a")])) == "<user>[a]</><assistant>"


async def test_a_tenants_template_is_tried_only_in_the_sandbox(renderer, monkeypatch):
    monkeypatch.delattr(Templates, "render")
    own = renderer(templates.STRICT, TemplateSandbox())
    prompt = await own.render(Conversation([system("a"), user("b")], TOOLS))
    assert prompt.startswith("<user>a\nYou can call") and prompt.endswith("\n\nb</><assistant>")
    held = weakref.ref(own.tokenizer)
    del own
    await asyncio.sleep(0)
    gc.collect()
    assert held() is None


def random_chat(rng):
    """Return a chat, and the texts that it has. Most are in the order that a client would send."""
    texts = []

    def text():
        texts.append(f"text{len(texts)}.")
        return texts[-1]

    def thought():
        return {"reasoning": "hm"} if rng.random() < 0.3 else {}

    chat = [rng.choice([system, developer])(text()) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
    for _ in range(rng.randint(1, 6)):
        chat += [role(text()) for role in (system, user) if rng.random() < 0.1]
        chat.append(user(parts(text(), text()) if rng.random() < 0.1 else text()))
        for _ in range(rng.choice([0, 0, 1, 3])):
            cities = [text() for _ in range(rng.choice([1, 1, 3]))]
            chat.append(calls(*cities, content=text() if rng.random() < 0.3 else "", **thought()))
            chat += [result(city, text()) for city in cities]
        if rng.random() < 0.8:
            chat.append(assistant(text(), **thought()))
    if is_shuffled := rng.random() < 0.15:
        rng.shuffle(chat)
    return chat, texts, is_shuffled


@pytest.mark.parametrize("name", templates.ALL)
async def test_every_text_is_in_the_prompt_or_the_chat_is_refused(renderer, theirs, name):
    template = templates.ALL[name]
    render = renderer(template).render
    rng = random.Random(name)
    for _ in range(60):
        chat, texts, is_shuffled = random_chat(rng)
        tools = rng.choice([None, TOOLS])
        texts += ["How warm."] if tools else []
        try:
            expected = theirs(template, chat, tools)
        except (jinja2.TemplateError, TypeError):
            expected = ""
        is_whole = all(text in expected for text in texts)
        try:
            prompt = await render(Conversation(chat, tools))
        except BadRequest:
            assert (is_shuffled or name == "FORGETFUL") and not is_whole
            continue
        assert all(text in prompt for text in texts)
        # Parts, the developer, reasoning as a part and results' names are put better than there.
        is_comparable = all(type(m["content"]) is str and m["role"] != "developer" for m in chat)
        if is_whole and is_comparable and name not in ("THINKING_PART", "NAMED"):
            assert prompt == expected
