"""Reads a folder's tokenizer files into a bundle, by transformers' rules of precedence."""

import json
from pathlib import Path
from typing import Any

from lorakeet_core.digests import digest_fields
from lorakeet_core.user_files import read_json_object
from lorakeet_core.wire import TokenizerBundle

MAX_TOKENIZER_BYTES = 128 * 1024**2
_SPECIAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def bundle_digest(bundle: TokenizerBundle) -> str:
    fields = (
        (name, json.dumps(getattr(bundle, name), sort_keys=True).encode())
        for name in ("tokenizer_json", "chat_template", "special_tokens", "stop_tokens")
    )
    return digest_fields(fields)


def read_bundle(folder: Path) -> TokenizerBundle:
    """Raises ValueError, naming the file at fault."""
    tokenizer = read_tokenizer(folder)
    special_tokens = read_special_tokens(folder)
    stop_tokens = read_stop_tokens(folder) | {
        added["id"]
        for added in tokenizer.get("added_tokens", [])
        if added["content"] == special_tokens.get("eos_token")
    }
    return TokenizerBundle(
        json.dumps(tokenizer, separators=(",", ":")),
        read_chat_template(folder),
        special_tokens,
        tuple(sorted(stop_tokens)),
    )


def read_tokenizer(folder: Path) -> dict[str, Any]:
    """tokenizer.json as transformers 5 runs it, which is how adapters saw text in training.

    For two classes it keeps the file's vocabulary and replaces the way text is split.
    """
    tokenizer = read_json_object(folder / "tokenizer.json", MAX_TOKENIZER_BYTES)
    tokenizer |= {"padding": None, "truncation": None}
    config = _optional(folder / "tokenizer_config.json")
    kind = str(config.get("tokenizer_class")).removesuffix("Fast")
    prefix_space = config.get("add_prefix_space")
    if kind == "GPT2Tokenizer":
        splitter = {"type": "ByteLevel", "add_prefix_space": bool(prefix_space)}
        splitter |= {"trim_offsets": True, "use_regex": True}
    elif kind == "LlamaTokenizer" and '"ByteLevel"' not in json.dumps(tokenizer.get("decoder")):
        scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
        splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}
        splitter |= {"split": False}
    else:
        return tokenizer
    return tokenizer | {"normalizer": None, "pre_tokenizer": splitter}


def read_chat_template(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig")
    template = _optional(folder / "tokenizer_config.json").get("chat_template")
    template = template or _optional(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((t.get("template") for t in named if t.get("name") == "default"), None)
    if template is not None and not isinstance(template, str):
        raise ValueError("chat_template in tokenizer_config.json is not text")
    return template


def read_special_tokens(folder: Path) -> dict[str, str]:
    config = _optional(folder / "special_tokens_map.json")
    config |= _optional(folder / "tokenizer_config.json")
    tokens = {}
    for name in (f"{kind}_token" for kind in _SPECIAL_TOKENS):
        token = config.get(name)
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str):
            tokens[name] = token
    return tokens


def read_stop_tokens(folder: Path) -> set[int]:
    for file in ("generation_config.json", "config.json"):
        if (named := _optional(folder / file).get("eos_token_id")) is not None:
            ids = named if isinstance(named, list) else [named]
            if not all(isinstance(token, int) for token in ids):
                raise ValueError(f"eos_token_id in {file} is not a token id or a list of them")
            return set(ids)
    return set()


def _optional(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}
