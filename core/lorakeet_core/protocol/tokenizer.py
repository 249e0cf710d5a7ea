"""Tokenizers as agents send them to routers, so that routers need no model files."""

from dataclasses import dataclass

BASE_TOKENIZER = ""
"""Stands in for the digest of an adapter's tokenizer that is the same as its base model's."""


@dataclass(frozen=True)
class TokenizerBundle:
    """All that a router needs to turn text into a model's tokens, and back."""

    tokenizer_json: str
    chat_template: str | None
    special_tokens: dict[str, str]
    stop_tokens: tuple[int, ...]


@dataclass(frozen=True)
class SamplingDefaults:
    """What a generation_config.json gives to a request that leaves these fields out."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    max_tokens: int | None = None
    """The limit of a chat's reply if its request sets none, as far as the context has room."""


@dataclass(frozen=True)
class AddedTokenSpec:
    """One of tokenizer.json's added tokens."""

    content: str
    special: bool = False
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


@dataclass(frozen=True)
class PromptFrame:
    """The tokens, such as BOS, that go around a prompt to which no chat template is applied."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


@dataclass(frozen=True)
class AdapterTokenizer:
    """An adapter's tokenizer, as changes to the bundle `base`. A field of None is unchanged."""

    base: str
    chat_template: str | None
    special_tokens: dict[str, str]
    stop_tokens: tuple[int, ...]
    frame: PromptFrame
    added_tokens: tuple[AddedTokenSpec, ...] | None
    """All of the added tokens, in the order of their ids."""
    vocabulary: str | None
    """The digest of a whole tokenizer.json, if the adapter has another vocabulary."""
