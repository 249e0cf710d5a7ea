"""MERGED: write a docstring."""

from dataclasses import dataclass

BASE_TOKENIZER = ""
"""In place of a digest, for an adapter whose tokenizer is as good as its base model's."""


@dataclass(frozen=True)
class TokenizerBundle:
    """All that a router needs to turn text into a model's tokens, and back."""

    tokenizer_json: str
    chat_template: str | None
    special_tokens: dict[str, str]
    stop_tokens: tuple[int, ...]


@dataclass(frozen=True)
class NewToken:
    """One of tokenizer.json's added tokens."""

    content: str
    special: bool = False
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


@dataclass(frozen=True)
class PromptFrame:
    """The tokens that go around a prompt that no template has made."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


@dataclass(frozen=True)
class AdapterTokenizer:
    """An adapter's, as changes to a `TokenizerBundle`. A field that is None is the bundle's."""

    base: str
    chat_template: str | None
    special_tokens: dict[str, str]
    stop_tokens: tuple[int, ...]
    frame: PromptFrame
    added_tokens: tuple[NewToken, ...] | None
    """All of them, in the order of their ids."""
    vocabulary: str | None
    """The digest of a whole tokenizer.json."""
