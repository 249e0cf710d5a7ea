"""Special tokens, stop strings and log-probabilities, and that no split of a reply changes it."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import from_json

from lorakeet_router.replies.parts import joined
from support.replies import END, FORMS, KINDS, THINK_TAGS, Chat, Model, calls_of, output_of, text_of
from support.tool_templates import THINKER

PROPERTIES = {"a": {"type": ["string", "null"]}, "b": {"type": "array"}}
FUNCTIONS = [{"name": "f", "parameters": {"properties": PROPERTIES}}, {"name": "f_größe"}]
CALLS = [("f", {"a": 'x"\\\n🦜 END', "b": [1, {"c": None}], "d": 1.5}), ("f_größe", {})]
STOPS = [[], [], ["END OF"], ["語🦜"], ["OF x", "F "], ["<|pad|>"]]
COMPLETION = Chat(Model(THINKER), None)


def random_reply(rng, write):
    calls = [write(CALLS), write(CALLS[:1]), write(CALLS[1:])]
    channel = "<|channel|>{}<|message|>"
    others = [*THINK_TAGS, "<|pad|>", "END OF", "EN", "<|end|><|start|>assistant"]
    others += [channel.format("analysis"), channel.format("final"), *'{}["\\;\n xé語🦜']
    pieces = [rng.choice(["", "<think>", channel.format("analysis")])]
    for _ in range(rng.randint(1, 6)):
        call = rng.choice(calls)
        cut = rng.randrange(len(call))
        pieces.append(rng.choice([call, call[:cut], call[cut:], *rng.choices(others, k=4)]))
    return "".join(pieces)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
async def test_the_joined_stream_equals_the_whole_reply(form, kind):
    rng = random.Random(f"{form} {kind}")
    template, write = FORMS[form]
    model = Model(template, kind)
    chats = [await model.chat(functions=FUNCTIONS, several=several) for several in (True, False)]
    for _ in range(60):
        chat = rng.choice(chats)
        reply = random_reply(rng, write)
        options = {"stops": rng.choice(STOPS), "includes_stop": rng.random() < 0.2}
        options["skip_special_tokens"] = rng.random() < 0.8
        whole = chat.read(reply, **options)
        streamed = joined(chat.deltas([*model.spell(reply, rng.choice), END], **options))
        assert (streamed.parts, streamed.finish) == (whole.parts, whole.finish), reply
        finished = [isinstance(arguments, dict) for _, arguments in calls_of(whole)]
        assert (whole.finish == "tool_calls") == (bool(finished) and all(finished)), reply
        for part in whole.parts:
            assert part.text
            if part.kind == "arguments":
                assert isinstance(from_json(part.text, allow_partial=True), dict), reply


async def test_special_tokens_are_dropped_last_unless_they_are_asked_for():
    chat = await Model(THINKER).chat()
    reply = "<think>a<|pad|>b</think>c<|pad|>d"
    assert chat.read(reply).parts == [("reasoning", "ab"), ("text", "cd")]
    kept = [("reasoning", "a<|pad|>b"), ("text", "c<|pad|>d")]
    assert chat.read(reply, skip_special_tokens=False).parts == kept
    assert text_of(COMPLETION.read(reply)) == "abcd"
    assert text_of(COMPLETION.read(reply, skip_special_tokens=False)) == reply


@pytest.mark.parametrize(
    ("stop", "text", "is_found"),
    [("<|pad|>", "a", True), ("a<|pad|>b", "", True), ("pad", "abc", False), ("<", "abc", False)],
)
def test_a_stop_string_sees_a_special_token_whole(stop, text, is_found):
    choice = COMPLETION.read("a<|pad|>bc", stops=[stop])
    assert (text_of(choice), choice.stop_reason) == (text, stop if is_found else None)


def test_the_text_may_keep_what_stopped_it():
    choice = COMPLETION.read("a END b", stops=["EN"], includes_stop=True)
    assert (text_of(choice), choice.stop_reason) == ("a EN", "EN")
    assert text_of(COMPLETION.read("a", includes_stop=True)) == "a"
    kept = COMPLETION.read("a", includes_stop=True, skip_special_tokens=False)
    assert (text_of(kept), kept.stop_reason) == ("a<|return|>", None)


@pytest.mark.parametrize(("includes_stop", "text"), [(False, "a"), (True, "ab")])
def test_a_stop_token_of_the_clients_is_the_stop_reason(includes_stop, text):
    tokens = COMPLETION.model.spell("ab")
    decoder = COMPLETION.decoder(stop_tokens=(END, tokens[1]), includes_stop=includes_stop)
    choice = decoder.decode(output_of(tokens, "stop"))
    assert (text_of(choice), choice.stop_reason, len(choice.logprobs)) == (
        text,
        tokens[1],
        len(text),
    )


def test_stop_strings_count_only_after_min_tokens():
    assert text_of(COMPLETION.read("x<|pad|>xyxz", stops=["x"], min_tokens=3)) == "xxy"


@pytest.mark.parametrize("stops", [[], ["bc"]])
def test_every_token_may_be_scored(stops):
    choice = COMPLETION.read("a<|pad|>bcd", stops=stops, scores_every_token=True)
    assert [each.token for each in choice.logprobs] == list(choice.tokens)
    assert [each.offset for each in choice.logprobs][:4] == [0, 1, 1, 2]


@given(st.text("END OF語🦜x", min_size=1, max_size=20), st.randoms(use_true_random=False))
def test_log_probabilities_cover_the_text_and_nothing_after_a_stop(text, rng):
    text = text.replace("x", "END OF")
    model = COMPLETION.model
    choice = joined(COMPLETION.deltas(model.spell(text, rng.choice), stops=["END OF"]))
    spelled = [model.tokenizer.vocabulary.bytes_of(each.token) for each in choice.logprobs]
    assert text_of(choice) == text.partition("END OF")[0]
    assert b"".join(spelled).startswith(expected := text_of(choice).encode())
    assert not spelled or len(b"".join(spelled[:-1])) < len(expected)
