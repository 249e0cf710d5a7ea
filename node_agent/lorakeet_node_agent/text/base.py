"""A base model's tokenizer."""

import json
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from lorakeet_core.digests import hash_file
from lorakeet_core.errors import SetupError
from lorakeet_core.text.vocabularies import add_tokens, frame_of, ids_of
from lorakeet_core.user_files import read_json_object
from lorakeet_core.wire import TokenizerBundle
from lorakeet_node_agent.text import files
from lorakeet_node_agent.text.classes import as_class, class_of, with_default_tokens
from lorakeet_node_agent.text.files import Json


@dataclass(frozen=True)
class BaseTokenizer:
    bundle: TokenizerBundle
    options: Json
    """For an adapter that has only some of a tokenizer's files."""
    sentencepiece: bytes | None
    """The hash of its tokenizer.model."""


def read_base_tokenizer(folder: Path, chat_template: str | None = None) -> BaseTokenizer:
    """`chat_template` is the pool's, in place of the model's."""
    try:
        return _read(folder, chat_template)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A panic in the tokenizers library is not an Exception.
        raise SetupError(f"the model's tokenizer cannot be loaded: {error}") from None


def _read(folder: Path, chat_template: str | None) -> BaseTokenizer:
    spec = read_json_object(folder / files.TOKENIZER, files.MAX_TOKENIZER_BYTES)
    options, config = files.read_options(folder), folder / "config.json"
    model_type = read_json_object(config).get("model_type") if config.is_file() else None
    kind = class_of(options, spec, model_type)
    options = with_default_tokens(kind, options)
    tokenizer = Tokenizer.from_str(json.dumps(as_class(kind, spec, options)))
    in_file = spec.get("added_tokens", [])
    add_tokens(tokenizer, files.added_tokens(folder, options, in_file, kept=kind is None))
    frame_of(tokenizer)
    named = {name: token.content for name, token in files.special_tokens(options).items()}
    stop_tokens = files.read_stop_tokens(folder) or set()
    stop_tokens.update(ids_of(tokenizer, named.get("eos_token")))
    template = chat_template or files.read_chat_template(folder)
    sentencepiece = folder / files.SENTENCEPIECE
    return BaseTokenizer(
        TokenizerBundle(tokenizer.to_str(), template, named, tuple(sorted(stop_tokens))),
        {key: options[key] for key in ("add_prefix_space", "legacy") if key in options}
        | named
        | {"tokenizer_class": kind},
        hash_file(sentencepiece) if sentencepiece.is_file() else None,
    )
