"""Works out which tokens a grammar allows next, in a worker process."""

import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark
from tokenizers import Tokenizer

from lorakeet_core.errors import BadSchema, Unavailable
from lorakeet_core.protocol.generate import Grammar
from lorakeet_core.protocol.tokenizer import AddedTokenSpec
from lorakeet_core.runtime.fair_cache import FairLru
from lorakeet_core.runtime.worker_main import limit_cpu
from lorakeet_core.text.client_grammar import split_client_grammar
from lorakeet_core.text.vocabulary import decoder_of, make_token_to_bytes, with_other_tokens

COMPILE_SECONDS = 2.0
_VOCABULARIES_KEPT = 8
_GRAMMARS_KEPT = 32


@dataclass(frozen=True)
class GrammarVocabulary:
    """The vocabulary of an `AdapterTokenizer`, or with neither field, that of the base model."""

    added_tokens: tuple[AddedTokenSpec, ...] | None = None
    file: Path | None = None
    owner: str = field(default="", compare=False)
    """This namespace's share of the worker's cache pays for it."""


_TokenizerKey = tuple[GrammarVocabulary, tuple[int, ...]]


@dataclass(frozen=True)
class GrammarRules:
    tenant: str
    """Tenants share no compiled grammar, so that timing tells nothing of another's schemas."""
    vocabulary: GrammarVocabulary
    grammar: Grammar

    @property
    def tokenizer_key(self) -> _TokenizerKey:
        return self.vocabulary, self.grammar.end_tokens


class Matchers:
    def __init__(self, base_tokenizer_json: str) -> None:
        self._base = Tokenizer.from_str(base_tokenizer_json)
        self._tokenizers: dict[_TokenizerKey, LLTokenizer] = {}
        self._compiled: dict[GrammarRules, LLMatcher] = {}
        self._tokenizers_order: FairLru[_TokenizerKey] = FairLru()
        self._compiled_order: FairLru[GrammarRules] = FairLru()
        self._replies: dict[int, tuple[LLMatcher, Grammar]] = {}

    def begin(self, reply: int, rules: GrammarRules, tokens: Sequence[int]) -> bytes:
        """Start following a reply, and return the mask that comes after `tokens`."""
        if rules.tokenizer_key not in self._tokenizers:
            self._tokenizers[rules.tokenizer_key] = self._read_tokens(*rules.tokenizer_key)
        self._tokenizers_order.put(rules.tokenizer_key, rules.vocabulary.owner)
        limit_cpu(COMPILE_SECONDS)
        try:
            if rules not in self._compiled:
                self._compiled[rules] = self._compile(rules)
            self._compiled_order.put(rules, rules.tenant)
            self._replies[reply] = self._compiled[rules].deep_copy(), rules.grammar
        finally:
            self._trim()
        return self._mask_after(reply, tokens)

    def advance(
        self, new_tokens: Iterable[tuple[int, Sequence[int]]], ended: Iterable[int]
    ) -> list[bytes | None]:
        """Return each reply's next mask, or None for one that has to `begin` again."""
        for reply in ended:
            self._replies.pop(reply, None)
        masks: list[bytes | None] = []
        for reply, tokens in new_tokens:
            try:
                masks.append(self._mask_after(reply, tokens) if reply in self._replies else None)
            except BadSchema:
                masks.append(None)
        return masks

    def expand(self, lark: str) -> str:
        """Return a grammar that llguidance takes, with any grammar of the client's nested in it."""
        outer, written = split_client_grammar(lark)
        if written is None:
            return outer
        try:
            inner = any_to_lark(written)
        except MemoryError:
            raise
        except Exception as error:  # The converter has no class for all of its errors.
            cause = _cause(str(error))
            raise BadSchema(
                f"the grammar has no `start:` rule of Lark, nor is it GBNF: {cause}"
            ) from None
        # What is a whole grammar by itself cannot close the braces that it is put in.
        if error_text := LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(inner)):
            raise BadSchema(f"the grammar is invalid or not supported: {_cause(error_text)}")
        return f"{outer}%lark {{\n{inner}\n}}"

    def forget(self, tenants: Set[str]) -> None:
        for rules in self._compiled_order.keys_of(tenants):
            self._drop_compiled(rules)
        for tokenizer_key in self._tokenizers_order.keys_of(tenants):
            self._tokenizers_order.discard(tokenizer_key)
            del self._tokenizers[tokenizer_key]
        self._trim()

    def _trim(self) -> None:
        while tokenizer_key := self._tokenizers_order.victim(_VOCABULARIES_KEPT):
            self._tokenizers_order.discard(tokenizer_key)
            del self._tokenizers[tokenizer_key]
        # A compiled grammar would keep its vocabulary alive.
        for orphan in [r for r in self._compiled if r.tokenizer_key not in self._tokenizers]:
            self._drop_compiled(orphan)
        while victim := self._compiled_order.victim(_GRAMMARS_KEPT):
            self._drop_compiled(victim)

    def _drop_compiled(self, rules: GrammarRules) -> None:
        self._compiled_order.discard(rules)
        del self._compiled[rules]

    def _mask_after(self, reply: int, tokens: Sequence[int]) -> bytes:
        matcher, grammar = self._replies[reply]
        matcher.consume_tokens(list(tokens))
        mask = bytearray(matcher.compute_bitmask())
        if matcher.is_error():
            cause = _cause(matcher.get_error())
            raise BadSchema(f"the {subject_of(grammar)} cannot be followed: {cause}")
        if not matcher.is_accepting():
            for token in grammar.end_tokens:  # An end token may be ordinary text as well.
                mask[token // 8] &= ~(1 << token % 8)
        if mask.count(0) == len(mask):
            raise BadSchema("the model's tokenizer has no token with which to follow the schema")
        return bytes(mask)

    def _compile(self, rules: GrammarRules) -> LLMatcher:
        tokens = self._tokenizers[rules.tokenizer_key]
        limits = LLParserLimits(verbose_errors=False)
        lark = self.expand(rules.grammar.lark)
        matcher = LLMatcher(tokens, lark, log_level=0, limits=limits)
        if matcher.is_error():
            cause = _cause(matcher.get_error())
            raise BadSchema(f"the {subject_of(rules.grammar)} is invalid or not supported: {cause}")
        return matcher

    def _read_tokens(
        self, vocabulary: GrammarVocabulary, end_tokens: tuple[int, ...]
    ) -> LLTokenizer:
        """Spell tokens as the router decodes them. llguidance's own way hides some added tokens."""
        tokenizer = self._tokenizer(vocabulary)
        if (spell := make_token_to_bytes(decoder_of(tokenizer))) is None:
            raise BadSchema("the model's tokenizer has a decoder under which no schema can be kept")
        ids = range(max(*tokenizer.get_vocab().values(), *end_tokens) + 1)
        pieces = [tokenizer.id_to_token(token) for token in ids]
        added = tokenizer.get_added_tokens_decoder().items()
        described = SimpleNamespace(
            tokens=[spell(piece or "") for piece in pieces],
            special_token_ids=[token for token, each in added if each.special],
            eos_token_id=end_tokens[0],
            bos_token_id=None,
        )
        return LLTokenizer(TokenizerWrapper(described), eos_token=list(end_tokens))

    def _tokenizer(self, vocabulary: GrammarVocabulary) -> Tokenizer:
        if vocabulary.file:
            try:
                own: Tokenizer = Tokenizer.from_buffer(vocabulary.file.read_bytes())
            except OSError as error:
                raise Unavailable(f"the agent cannot read a tokenizer: {error.strerror}") from None
            return own
        added = vocabulary.added_tokens
        return self._base if added is None else with_other_tokens(self._base, added)


def subject_of(grammar: Grammar) -> str:
    """Return what an error calls the grammar, which the client may know only as a schema."""
    return "schema" if "%json {" in grammar.lark else "grammar"


def _cause(error: str) -> str:
    """Return the start of llguidance's error. The rest quotes a grammar the client never saw."""
    line = error.partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line)[:300]
