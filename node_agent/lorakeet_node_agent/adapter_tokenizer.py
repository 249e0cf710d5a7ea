"""Tells whether the tokenizer files in an adapter's folder differ from the base model's.

Trainers write a copy anew beside most adapters, so it compares meaning, not bytes.
"""

import json
from functools import lru_cache
from pathlib import Path

from tokenizers import Tokenizer

from lorakeet_core import tokenizer_files
from lorakeet_core.json_files import read_json_object
from lorakeet_core.wire import TokenizerBundle


def tokenizer_difference(folder: Path, base: TokenizerBundle) -> str | None:
    """What differs, in words; None if serving with the base's tokenizer changes nothing."""
    try:
        return _difference(folder, base)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        return f"tokenizer files that cannot be read ({str(error)[:200]})"


def _difference(folder: Path, base: TokenizerBundle) -> str | None:
    if tokenizer_files.read_chat_template(folder) not in (None, base.chat_template):
        return "its own chat template"
    special_tokens = tokenizer_files.read_special_tokens(folder)
    for name in ("bos_token", "eos_token"):
        if special_tokens.get(name) not in (None, base.special_tokens.get(name)):
            return f"its own {name}"
    if not tokenizer_files.read_stop_tokens(folder) <= set(base.stop_tokens):
        return "its own stop tokens"
    if (folder / "tokenizer.json").is_file():
        own = json.dumps(tokenizer_files.read_tokenizer(folder))
        return None if _meaning(own) == _base_meaning(base.tokenizer_json) else "its own tokenizer"
    vocabulary = _base_meaning(base.tokenizer_json)["vocabulary"]
    for name in ("added_tokens.json", "vocab.json"):
        tokens = read_json_object(folder / name) if (folder / name).is_file() else {}
        if not isinstance(vocabulary, dict) or not tokens.items() <= vocabulary.items():
            return "its own vocabulary"
    if (folder / "tokenizer.model").is_file():
        return "a tokenizer.model with no tokenizer.json to compare"
    return None


def _meaning(tokenizer_json: str) -> dict[str, object]:
    tokenizer = Tokenizer.from_str(tokenizer_json)
    canonical = json.loads(tokenizer.to_str())
    return {
        "vocabulary": tokenizer.get_vocab(),
        "merges": canonical["model"].get("merges"),
        "normalizer": canonical["normalizer"],
        "pre_tokenizer": canonical["pre_tokenizer"],
        "frame": tokenizer.encode("").ids,
    }


_base_meaning = lru_cache(maxsize=1)(_meaning)
