"""Reads a folder's tokenizer files as transformers 5 does, which is how adapters saw text.

Five of its tokenizer classes keep the vocabulary of tokenizer.json and replace the rest.
"""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path

from tokenizers import Tokenizer

from lorakeet_core.config.user_files import read_json_object, read_user_text
from lorakeet_core.errors import SetupError
from lorakeet_core.protocol.digests import GENERATION_CONFIG, hash_file
from lorakeet_core.protocol.tokenizer import AddedTokenSpec, TokenizerBundle
from lorakeet_core.text.vocabulary import add_tokens, frame_of, ids_of
from lorakeet_core.types import Json
from lorakeet_node_agent.model.generation_config import GenerationConfig, read_generation_config
from lorakeet_node_agent.tokenizer.templates import ChatTemplates, read_chat_templates

TOKENIZER = "tokenizer.json"
OPTIONS = "tokenizer_config.json"
SENTENCEPIECE = "tokenizer.model"
MAX_TOKENIZER_BYTES = 128 * 1024**2
_USUAL_NAMES = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]

GPT2 = "GPT2Tokenizer"
LLAMA = "LlamaTokenizer"
QWEN = "Qwen2Tokenizer"
QWEN3_5 = "Qwen3_5Tokenizer"
GEMMA = "GemmaTokenizer"
_END = "<|endoftext|>"
_DEFAULT_TOKENS = {
    GPT2: {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    QWEN: {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    QWEN3_5: {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    GEMMA: {f"{kind}_token": f"<{kind}>" for kind in ("bos", "eos", "unk", "pad", "mask")},
}
# For these types of model, transformers takes its own class whichever the files name.
_FORCED_CLASSES = {"qwen2": QWEN} | dict.fromkeys(
    ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), QWEN3_5
)
# For these, it does so if the files name none.
_DEFAULT_CLASSES = {
    **dict.fromkeys(("qwen3", "qwen2_moe", "qwen3_moe"), QWEN),
    **dict.fromkeys(("gemma3", "gemma3_text"), GEMMA),
    "qwen3_5_text": QWEN3_5,
}
# For these, it takes tokenizer.json as it is.
_KEPT_TYPES = ("mistral", "mistral3", "ministral", "ministral3", "mixtral")
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5 keeps combining marks in their words.
_QWEN3_5_WORDS = _QWEN_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(
    r"[^\s\p{L}", r"[^\s\p{L}\p{M}"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
_UNMARK = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
_UNSPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


@dataclass(frozen=True)
class BaseTokenizer:
    bundle: TokenizerBundle
    options: Json
    """The options that fill in for an adapter that has only some of a tokenizer's files."""
    sentencepiece: bytes | None
    """The hash of the base model's tokenizer.model."""
    templates: ChatTemplates
    generation_config: GenerationConfig


def read_base_tokenizer(folder: Path, chat_template: str | None = None) -> BaseTokenizer:
    """Read a base model's tokenizer. The pool's `chat_template` replaces the model's."""
    try:
        return _read(folder, chat_template)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A panic in the tokenizers library is not an Exception.
        raise SetupError(f"the model's tokenizer cannot be loaded: {error}") from None


def _read(folder: Path, chat_template: str | None) -> BaseTokenizer:
    spec = read_json_object(folder / TOKENIZER, MAX_TOKENIZER_BYTES)
    options = read_options(folder)
    model_type = _optional(folder / "config.json").get("model_type")
    kind = class_of(options, spec, model_type)
    options = with_default_tokens(kind, options)
    tokenizer = Tokenizer.from_str(json.dumps(as_class(kind, spec, options)))
    in_file = spec.get("added_tokens", [])
    add_tokens(tokenizer, added_tokens(folder, options, in_file, kept=kind is None))
    frame_of(tokenizer)  # This refuses a post-processor that does more than frame a text.
    named = {name: token.content for name, token in special_tokens(options).items()}
    stop_tokens = read_stop_tokens(folder) or set()
    stop_tokens.update(ids_of(tokenizer, named.get("eos_token")))
    templates = ChatTemplates(chat_template) if chat_template else read_chat_templates(folder)
    sentencepiece = folder / SENTENCEPIECE
    return BaseTokenizer(
        TokenizerBundle(tokenizer.to_str(), templates.joined(), named, tuple(sorted(stop_tokens))),
        {key: options[key] for key in ("add_prefix_space", "legacy") if key in options}
        | named
        | {"tokenizer_class": kind},
        hash_file(sentencepiece) if sentencepiece.is_file() else None,
        templates,
        read_generation_config(folder),
    )


def read_options(folder: Path) -> Json:
    options = _optional(folder / OPTIONS)
    if "added_tokens_decoder" in options:
        return options
    return options | _optional(folder / "special_tokens_map.json")


def read_stop_tokens(folder: Path) -> set[int] | None:
    for file in (GENERATION_CONFIG, "config.json"):
        config = _optional(folder / file)
        named = config.get("eos_token_id")
        if named is None and isinstance(text := config.get("text_config"), dict):
            named = text.get("eos_token_id")
        if named is not None:
            ids = named if isinstance(named, list) else [named]
            if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
                raise ValueError(f"eos_token_id in {file} is not a token id or a list of them")
            return set(ids)
    return None


def read_vocab_and_merges(folder: Path) -> Json:
    """Read what a slow tokenizer saves in place of tokenizer.json's model."""
    lines = read_user_text(folder / "merges.txt", MAX_TOKENIZER_BYTES).split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    return {"vocab": read_json_object(folder / "vocab.json", MAX_TOKENIZER_BYTES), "merges": merges}


def special_tokens(options: Json) -> dict[str, AddedTokenSpec]:
    """Return the special tokens, by the names that a chat template has for them."""
    # transformers adds them in this order, which gives a new one its id.
    named = dict.fromkeys(_USUAL_NAMES) | {k: v for k, v in options.items() if k.endswith("_token")}
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        named |= options[key] if isinstance(options.get(key), dict) else {}
    return {
        name: new_token(token, special=True)
        for name, token in named.items()
        if token and isinstance(token, str | dict)
    }


def added_tokens(
    folder: Path, options: Json, in_file: list[Json], *, kept: bool
) -> list[AddedTokenSpec]:
    """Return the added tokens, in the order that gives them their ids.

    Unless `kept`, a list in the options replaces the one in tokenizer.json.
    """
    extra = options.get("extra_special_tokens") or options.get("additional_special_tokens") or []
    unnamed = [] if isinstance(extra, dict) else [new_token(token, special=True) for token in extra]
    from_file = {token["id"]: new_token(token) for token in in_file}
    if "added_tokens_decoder" in options:
        listed = {int(id_): new_token(t) for id_, t in options["added_tokens_decoder"].items()}
    else:
        special = {token.content for token in (*unnamed, *special_tokens(options).values())}
        old_form = _optional(folder / "added_tokens.json").items()
        listed = {id_: new_token(text, special=text in special) for text, id_ in old_form}
        listed |= from_file
    groups = (from_file if kept else {}), listed
    tokens = {group[id_].content: group[id_] for group in groups for id_ in sorted(group)}
    for token in special_tokens(options).values():
        tokens[token.content] = replace(tokens.get(token.content, token), special=True)
    for token in unnamed:
        tokens.setdefault(token.content, token)
    return list(tokens.values())


def new_token(saved: str | Json, *, special: bool = False) -> AddedTokenSpec:
    saved = {"content": saved} if isinstance(saved, str) else saved
    if not isinstance(saved["content"], str):
        raise ValueError("the content of an added token is not text")
    flags = {field.name: bool(saved.get(field.name)) for field in fields(AddedTokenSpec)[1:]}
    flags["special"] |= special
    flags["normalized"] = bool(saved.get("normalized", not flags["special"]))
    return AddedTokenSpec(saved["content"], **flags)


def _optional(path: Path) -> Json:
    return read_json_object(path) if path.is_file() else {}


def class_of(options: Json, spec: Json, model_type: object = None) -> str | None:
    """Return the class that rewrites the file, if any. Only a base model has a `model_type`."""
    named = str(options.get("tokenizer_class") or "").removesuffix("Fast")
    if forced := _FORCED_CLASSES.get(str(model_type)):
        return forced
    named = named or _DEFAULT_CLASSES.get(str(model_type), "")
    is_misnamed = named == LLAMA and '"ByteLevel"' in json.dumps(spec.get("decoder"))
    is_kept = model_type in _KEPT_TYPES or is_misnamed or "merges" not in spec["model"]
    return named if named in _DEFAULT_TOKENS and not is_kept else None


def with_default_tokens(kind: str | None, options: Json) -> Json:
    return _DEFAULT_TOKENS.get(kind or "", {}) | options


def as_class(kind: str | None, spec: Json, options: Json) -> Json:
    """Return the spec as the class builds it, without added tokens or what only training uses."""
    spec = spec | {"added_tokens": [], "padding": None, "truncation": None}
    if kind is None:
        return spec | {"model": {key: v for key, v in spec["model"].items() if key != "dropout"}}
    model = {"type": "BPE", "vocab": spec["model"]["vocab"], "merges": spec["model"]["merges"]}
    prefix_space = options.get("add_prefix_space")
    normalizer: Json | None = None
    splitter: Json = _BYTES | {"add_prefix_space": bool(prefix_space)}
    decoder: Json = _BYTES
    if kind in (QWEN, QWEN3_5):
        pattern = _QWEN_WORDS if kind == QWEN else _QWEN3_5_WORDS
        words = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
        steps: list[Json] = [words | {"invert": False}, splitter | {"use_regex": False}]
        normalizer = {"type": "NFC"}
        splitter = {"type": "Sequence", "pretokenizers": steps}
    elif kind == GEMMA:
        unknown = special_tokens(options).get("unk_token")
        model |= {"fuse_unk": True, "byte_fallback": True, "unk_token": unknown and unknown.content}
        normalizer = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        splitter = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
        splitter |= {"invert": False}
        steps = [_UNMARK, {"type": "ByteFallback"}, {"type": "Fuse"}]
        decoder = {"type": "Sequence", "decoders": steps}
    elif kind == LLAMA:
        model |= {"fuse_unk": True, "byte_fallback": True}
        scheme = "always" if options.get("legacy") else "first"
        steps = [_UNMARK, {"type": "ByteFallback"}, {"type": "Fuse"}, _UNSPACE]
        if prefix_space is False:
            scheme = "never"
            steps.remove(_UNSPACE)
        splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}
        splitter |= {"split": False}
        decoder = {"type": "Sequence", "decoders": steps}
    parts = {"normalizer": normalizer, "pre_tokenizer": splitter, "decoder": decoder}
    return spec | {"model": model} | parts


def is_usual_decoder(decoder: Json | None) -> bool:
    """Return whether the decoder cannot loop, grow or panic, so that a router may run it itself."""
    steps = decoder.get("decoders", [decoder]) if decoder else []
    simple = ("ByteLevel", "ByteFallback", "Fuse", "Metaspace")
    are_safe = (step["type"] in simple or step in (_UNMARK, _UNSPACE) for step in steps)
    return 0 < len(steps) <= 4 and all(are_safe)
