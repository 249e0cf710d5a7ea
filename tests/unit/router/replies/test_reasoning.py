"""A thought is parted from the answer, wherever it was opened and whatever its tags are made of."""

import pytest

from support import tool_templates
from support.replies import (
    END,
    FORMS,
    HARMONY_TAGS,
    KINDS,
    THINK_TAGS,
    Chat,
    Model,
    calls_of,
    output_of,
    text_of,
)
from support.tool_templates import HARMONY, HERMES, OPENS_THOUGHT, THINKER

FUNCTIONS = [{"name": "unlock"}]
CALL = FORMS["hermes"][1]([("unlock", {})])
APART = [("reasoning", "User greets."), ("text", "Hello!")]
CHANNELS = (
    "<|channel|>analysis<|message|>User greets.<|end|>"
    "<|start|>assistant<|channel|>final<|message|>Hello!"
)
every_kind = pytest.mark.parametrize("kind", KINDS)


def user(text):
    return {"role": "user", "content": text}


@every_kind
@pytest.mark.parametrize(
    ("opener", "closer", "tags"),
    [
        ("<think>", "</think>", THINK_TAGS),
        ("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]")),
        ("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>")),
        ("<seed:think>", "</seed:think>", ("<seed:think>", "</seed:think>")),
    ],
)
async def test_known_tags_need_no_sign_in_the_template(kind, opener, closer, tags):
    chat = await Model(HERMES, kind, tags).chat()
    assert chat.read(f"\n{opener}\nUser greets.\n{closer}\n\nHello!").parts == APART


@every_kind
@pytest.mark.parametrize(
    "tags", [("<|muse|>", "<|speak|>"), ("◁hm▷", "◁/hm▷"), ("Plan:", "Reply:")]
)
async def test_other_tags_are_learnt_from_past_reasoning(kind, tags):
    chat = await Model(tool_templates.thinker(*tags), kind, tags).chat()
    assert chat.read("{}User greets.{}Hello!".format(*tags)).parts == APART


@every_kind
async def test_channels_are_apart(kind):
    chat = await Model(HARMONY, kind).chat()
    assert chat.read(CHANNELS).parts == APART
    for reply in ("<|channel|>final<|message|>Hi there", "Hi there", "<|channel|>final Hi there"):
        assert chat.read(reply).parts == [("text", "Hi there")]
    assert chat.read("<|channel|>anal", "length").parts == []


async def test_channels_are_known_by_their_tokens_too():
    assert (await Model(HERMES, tags=HARMONY_TAGS).chat()).read(CHANNELS).parts == APART


@every_kind
@pytest.mark.parametrize(
    ("template", "reply"),
    [
        (OPENS_THOUGHT, f"{CALL}</think>No."),
        (THINKER, f"<think>{CALL}</think>No."),
        (tool_templates.thinker(prompt="<think>\nWell, "), f"{CALL}</think>No."),
        (HARMONY, CHANNELS.replace("User greets.", CALL).replace("Hello!", "No.")),
    ],
    ids=range(4),
)
async def test_a_call_that_is_only_pondered_is_no_call(kind, template, reply):
    choice = (await Model(template, kind).chat(functions=FUNCTIONS)).read(reply)
    assert '"unlock"' in text_of(choice, "reasoning")
    assert (calls_of(choice), text_of(choice), choice.finish) == ([], "No.", "stop")


@pytest.mark.parametrize("form", [form for form in FORMS if form != "harmony"])
async def test_a_call_after_the_thought_is_a_call(form):
    template, write = FORMS[form]
    call = write([("unlock", {})])
    choice = (await Model(template).chat(functions=FUNCTIONS)).read(
        f"<think>{call}</think>\n{call}"
    )
    assert (calls_of(choice), text_of(choice)) == ([("unlock", {})], "")


@pytest.mark.parametrize(
    "template", [THINKER, "{% for m in messages %}{{ m.content }}{% endfor %}"]
)
@pytest.mark.parametrize("said", ["What is <think>", "<think> opens it", "a </think>"])
async def test_a_tag_in_a_message_opens_and_closes_nothing(template, said):
    chat = await Model(template).chat([user(said)])
    assert chat.read("Hello!").parts == [("text", "Hello!")]
    assert chat.read("<think>User greets.</think>Hello!").parts == APART


@pytest.mark.parametrize("said", ["What is <think>", "a </think>", "think"])
async def test_a_tag_in_a_message_does_not_hide_the_templates(said):
    chat = await Model(OPENS_THOUGHT).chat([user(said)])
    assert chat.read("User greets.</think>Hello!").parts == APART


@pytest.mark.parametrize(
    ("template", "begun", "is_inside"),
    [
        (HERMES, "<think>User", True),
        (HERMES, "<think>" + "x" * 1000, True),
        (HERMES, "<think>Hm.</think>So", False),
        (HERMES, "The tag <think>", False),
        (THINKER, "So", False),
    ],
    ids=range(5),
)
async def test_a_continued_message_may_be_inside_its_thought(template, begun, is_inside):
    messages = [user("<think>"), {"role": "assistant", "content": begun}]
    # The template ends where the message does, as a continued one's prompt must.
    model = Model(template.replace("<|end|>", ""), "plain")
    chat = await model.chat(messages, continue_final_message=True, add_generation_prompt=False)
    reply = " greets.</think>Hello!"
    inside = [("reasoning", " greets."), ("text", "Hello!")]
    assert chat.read(reply).parts == (inside if is_inside else [("text", reply)])


async def test_a_tag_later_in_the_answer_is_text():
    chat = await Model(THINKER, "added").chat()
    for reply in ("Write <think>a</think>.", " <thin", "\n\n  indented\n"):
        assert chat.read(reply).parts == [("text", reply)]
    assert chat.read("<think>\n\n</think>\n\n  <think>").parts == [("text", "  <think>")]


async def test_a_thought_that_is_cut_is_reasoning():
    chat = await Model(THINKER, "plain").chat()
    assert chat.read("<think>\nSo </thi", "length").parts == [("reasoning", "So </thi")]


async def test_reasoning_tokens_are_counted():
    chat = await Model(THINKER).chat()
    thought = chat.model.spell("<think>User greets.</think>")
    decoder = chat.decoder()
    decoder.decode(output_of([*thought, *chat.model.spell("Hello!"), END], "stop"))
    assert (decoder.reasoning_tokens, decoder.tokens) == (len(thought), len(thought) + 7)


def test_a_completion_is_only_text():
    reply = "<think>Hm.</think>" + CALL
    assert Chat(Model(THINKER, "added"), None).read(reply).parts == [("text", reply)]
