"""vLLM gives llguidance the whole tokenizer.json, which makes every added <tag> a special token."""

import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer

from lorakeet_core.protocol.generate import Grammar
from lorakeet_node_agent.requests import grammar_worker
from lorakeet_node_agent.requests.grammar_worker import GrammarRules, GrammarVocabulary, Matchers
from lorakeet_router.replies.grammars import grammar_for
from lorakeet_router.replies.parser import HERMES, LLAMA, ToolSet
from lorakeet_router.text.vocabulary import SharedVocabulary

END = 1
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
LLAMA_CALL = '{"name": "f", "parameters": {}}'


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    tags = "<tool_call>", "</tool_call>", "<think>", "</think>"
    tokenizer.add_tokens([AddedToken(tag, special=False) for tag in tags])
    tokenizer.add_special_tokens(["<|python_tag|>"])
    return tokenizer


@pytest.mark.parametrize(
    ("syntax", "is_required", "reply", "fits"),
    [
        (HERMES, True, f"{CALL}\n{CALL}", True),
        (HERMES, True, "Hello", False),
        (HERMES, False, CALL, True),
        (HERMES, False, "Hello", True),
        (HERMES, False, f"<think>Hm.</think>Well: {CALL}", True),
        (HERMES, False, "Well: <tool_call>no", False),
        (HERMES, False, CALL.replace('"f"', '"g"'), False),
        (LLAMA, True, f"<|python_tag|>{LLAMA_CALL}; {LLAMA_CALL}", True),
        (LLAMA, False, f"<|python_tag|>{LLAMA_CALL}", True),
        (LLAMA, False, LLAMA_CALL, True),
        (LLAMA, False, "<|python_tag|>print()", False),
    ],
)
def test_a_model_can_call_tools_with_its_own_tokens(
    tokenizer, syntax, is_required, reply, fits, monkeypatch
):
    tools = ToolSet(syntax, {"f": {"strict": True}}, is_required, allows_several=True)
    lark = grammar_for(None, tools, SharedVocabulary(tokenizer, 16).tags)
    tokens = [*tokenizer.encode(reply).ids, END]
    as_vllm = LLMatcher(LLTokenizer(tokenizer.to_str(), eos_token=END), lark, log_level=0)

    def vllm_mask(before):
        as_vllm.consume_tokens(before)
        return as_vllm.compute_bitmask()

    assert allows(vllm_mask, tokens) == fits
    # While a pool changes its engine, ours may be sent the same grammar.
    monkeypatch.setattr(grammar_worker, "limit_cpu", lambda seconds: None)
    ours = Matchers(tokenizer.to_str())
    first = ours.begin(0, GrammarRules("tenant", GrammarVocabulary(), Grammar(lark, (END,))), [])
    assert (
        allows(lambda before: ours.advance([(0, before)], [])[0] if before else first, tokens)
        == fits
    )


def allows(mask_after, tokens):
    befores = [[], *([token] for token in tokens)]
    return all(mask_after(befores[at])[t // 8] >> t % 8 & 1 for at, t in enumerate(tokens))
