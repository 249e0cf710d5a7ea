"""What transformers 5 makes of tokenizer.json, which is how adapters saw text in training.

Three of its tokenizer classes keep the file's vocabulary and replace the rest.
"""

import json

from lorakeet_node_agent.text.files import Json

GPT2, LLAMA, QWEN = "GPT2Tokenizer", "LlamaTokenizer", "Qwen2Tokenizer"
_END = "<|endoftext|>"
_DEFAULT_TOKENS = {
    GPT2: {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    QWEN: {"eos_token": _END, "unk_token": _END, "pad_token": _END},
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
_UNMARK = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
_UNSPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def class_of(options: Json, spec: Json, model_type: object = None) -> str | None:
    """None if the file is taken as it is. Only a base model's folder has a `model_type`."""
    named = str(options.get("tokenizer_class") or "").removesuffix("Fast")
    if model_type == "qwen2" or (model_type == "qwen3" and not named):
        return QWEN
    is_misnamed = named == LLAMA and '"ByteLevel"' in json.dumps(spec.get("decoder"))
    is_kept = model_type == "mistral" or is_misnamed or "merges" not in spec["model"]
    return named if named in _DEFAULT_TOKENS and not is_kept else None


def with_default_tokens(kind: str | None, options: Json) -> Json:
    return _DEFAULT_TOKENS.get(kind or "", {}) | options


def as_class(kind: str | None, spec: Json, options: Json) -> Json:
    """With no added tokens, and with nothing that only training uses."""
    spec = spec | {"added_tokens": [], "padding": None, "truncation": None}
    if kind is None:
        return spec | {"model": {key: v for key, v in spec["model"].items() if key != "dropout"}}
    model = {"type": "BPE", "vocab": spec["model"]["vocab"], "merges": spec["model"]["merges"]}
    prefix_space = options.get("add_prefix_space")
    normalizer: Json | None = None
    splitter: Json = _BYTES | {"add_prefix_space": bool(prefix_space)}
    decoder: Json = _BYTES
    if kind == QWEN:
        words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated"}
        steps: list[Json] = [words | {"invert": False}, splitter | {"use_regex": False}]
        normalizer, splitter = {"type": "NFC"}, {"type": "Sequence", "pretokenizers": steps}
    elif kind == LLAMA:
        model |= {"fuse_unk": True, "byte_fallback": True}
        scheme = (
            "never" if prefix_space is False else "always" if options.get("legacy") else "first"
        )
        splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}
        splitter |= {"split": False}
        steps = [_UNMARK, {"type": "ByteFallback"}, {"type": "Fuse"}, _UNSPACE]
        decoder = {"type": "Sequence", "decoders": steps[: 3 if prefix_space is False else 4]}
    return spec | {
        "model": model,
        "normalizer": normalizer,
        "pre_tokenizer": splitter,
        "decoder": decoder,
    }


def is_usual_decoder(decoder: Json | None) -> bool:
    """These cannot loop, grow or panic, so a router may run a tenant's in its own process."""
    steps = decoder.get("decoders", [decoder]) if decoder else []
    simple = ("ByteLevel", "ByteFallback", "Fuse", "Metaspace")
    return 0 < len(steps) <= 4 and all(
        s["type"] in simple or s in (_UNMARK, _UNSPACE) for s in steps
    )
