"""However tokens split a reply, its pieces add up to the same text and the same calls."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet_core.protocol.generate import LogitsParams, Logprobs, Output, SamplingParams
from lorakeet_core.protocol.tokenizer import AddedTokenSpec
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
from lorakeet_router.replies.decoder import ChoiceDecoder, joined
from lorakeet_router.replies.parser import HERMES, LLAMA, ToolCall, ToolSet
from lorakeet_router.text.tokenizer import Tokenizer

MARKUP = ["<tool_call>", "</tool_call>", "<|python_tag|>"]
SCORED = SamplingParams(10_000, logits_params=LogitsParams(logprobs=0))


class Speller:
    """Any of the ways in which SmolLM2's tokens, and special ones for markup, spell a text."""

    def __init__(self, folder):
        base = Tokenizer.of_base(read_base_tokenizer(folder).bundle)
        size = base.vocabulary._backend.get_vocab_size()
        old = base.vocabulary._backend.get_added_tokens_decoder().values()
        added = [*(token.content for token in old), *MARKUP]
        vocabulary = base.vocabulary.with_tokens(
            AddedTokenSpec(text, special=True) for text in added
        )
        self.tokenizer = Tokenizer(vocabulary, base.frame, (), None, {})
        self._ids = {vocabulary.bytes_of(token): token for token in range(len(old), size + 3)}

    def spell(self, text, choose):
        left = text.encode()
        tokens = []
        while left:
            size = choose([n for n in range(1, min(len(left), 14) + 1) if left[:n] in self._ids])
            tokens.append(self._ids[left[:size]])
            left = left[size:]
        return tokens

    def pieces(self, tokens, stops=(), offer=None):
        choice = ChoiceDecoder(self.tokenizer, (), SCORED, stops, offer)
        pieces = []
        for number, token in enumerate(tokens, 1):
            finish = "stop" if number == len(tokens) else None
            pieces.append(choice.decode(Output((token,), 0, finish, logprobs=(Logprobs(0),))))
            if pieces[-1].finish:
                break
        return pieces

    def whole(self, tokens, stops=(), offer=None):
        output = Output(tuple(tokens), 0, "stop", logprobs=(Logprobs(0),) * len(tokens))
        return ChoiceDecoder(self.tokenizer, (), SCORED, stops, offer).decode(output)


@pytest.fixture(scope="module")
def speller(smollm):
    return Speller(smollm)


def offer(syntax, several=True):
    return ToolSet(syntax, {"f": {}, "größe": {}}, False, several)


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


A = '{"name": "f", "arguments": {"x": "}🦜"}}'
B = '{"parameters": {}, "name": "größe"}'
CALL_A = ToolCall("f", '{"x": "}🦜"}')
CALL_B = ToolCall("größe", "{}")
HALVES = ["<tool", "_call", "<|", A[:17], "EN"]
FRAGMENTS = st.sampled_from(
    [*MARKUP, *HALVES, A, B, hermes(A), hermes(B), "END OF", *'{}"\\;\n xé語🦜']
)


@settings(max_examples=1500)
@given(
    st.lists(FRAGMENTS, min_size=1, max_size=10).map("".join),
    st.sampled_from([[], ["END OF"], ["語🦜"], ["l>\n"]]),
    st.sampled_from([offer(HERMES), offer(LLAMA), offer(HERMES, several=False)]),
    st.randoms(use_true_random=False),
)
def test_the_joined_stream_equals_the_whole_reply(speller, text, stops, offer, random):
    streamed = joined(speller.pieces(speller.spell(text, random.choice), stops, offer))
    for choose in (min, max):
        whole = speller.whole(speller.spell(text, choose), stops, offer)
        assert (streamed.text, list(streamed.calls)) == (whole.text, list(whole.calls))
        assert streamed.finish == whole.finish
    assert all(isinstance(json.loads(call.arguments), dict) for call in streamed.calls)
    if not streamed.calls:
        assert streamed.text == (text.partition(stops[0])[0] if stops else text)


@given(st.text("END OF語🦜x", min_size=1, max_size=20), st.randoms(use_true_random=False))
def test_log_probabilities_cover_the_text_and_nothing_after_a_stop(speller, text, random):
    text = text.replace("x", "END OF")
    reply = joined(speller.pieces(speller.spell(text, random.choice), ["END OF"]))
    spelled = [speller.tokenizer.vocabulary.bytes_of(each.token) for each in reply.logprobs]
    assert reply.text == text.partition("END OF")[0]
    assert b"".join(spelled).startswith(expected := reply.text.encode())
    assert not spelled or len(b"".join(spelled[:-1])) < len(expected)


@pytest.mark.parametrize(
    ("syntax", "reply", "text", "calls"),
    [
        (HERMES, f"Let me see.\n{hermes(A)}\n{hermes(B)}\n", "Let me see.", [CALL_A, CALL_B]),
        (HERMES, f"<tool_call>{A}", "", [CALL_A]),
        (HERMES, f"{hermes(A[:-3] + 'oops')}{hermes(B)}", hermes(A[:-3] + "oops"), [CALL_B]),
        (HERMES, hermes('{"name": "f", "arguments": "{}"}'), "", [ToolCall("f", "{}")]),
        (
            HERMES,
            hermes('{"name": "f", "arguments": {"n": 1.10}}'),
            "",
            [ToolCall("f", '{"n": 1.10}')],
        ),
        (LLAMA, A, "", [CALL_A]),
        (LLAMA, f"<|python_tag|>{A}; {B}", "", [CALL_A, CALL_B]),
        (LLAMA, f"Well. <|python_tag|>{B}", "Well.", [CALL_B]),
    ],
)
def test_calls_are_told_from_text(speller, syntax, reply, text, calls):
    found = joined(speller.pieces(speller.spell(reply, max), offer=offer(syntax)))
    assert (found.text, list(found.calls), found.finish) == (text, calls, "tool_calls")


@pytest.mark.parametrize(
    ("syntax", "reply"),
    [
        (HERMES, hermes(A[:-1])),
        (HERMES, hermes('{"name": "unknown", "arguments": {}}')),
        (HERMES, hermes('{"name": "f", "arguments": [1]}')),
        (HERMES, hermes('{"name": "f", "x": 1}')),
        (HERMES, hermes('{"name": ["f"]}')),
        (HERMES, hermes('{"name": "f", "arguments": {"x": ' + "[" * 999 + "]" * 999 + "}}")),
        (HERMES, A),
        (LLAMA, '{"answer": 42}'),
        (LLAMA, f"For example {A}"),
        (LLAMA, "<|python_tag|>search.call(query='x')"),
    ],
    ids=range(10),
)
def test_a_garbled_call_comes_back_as_text(speller, syntax, reply):
    found = joined(speller.pieces(speller.spell(reply, max), offer=offer(syntax)))
    assert (found.text, list(found.calls), found.finish) == (reply, [], "stop")
