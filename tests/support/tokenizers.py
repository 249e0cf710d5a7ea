"""Tokenizer files in the forms that base models ship."""

import json
import shutil

import tokenizers
from tokenizers import decoders, normalizers

from support.models import CHAT_TEMPLATE

TEXTS = [
    "Steps:\n\n1. mix  250 g",
    " the thing",
    "日本語 🦜 naïve",
    "<s>a</s> b",
    "x " * 3000,
    "e\u0301 I'M 12345",
]


def make_sentencepiece(folder, model_type="llama"):
    """Write a tokenizer like Llama 2's, with word marks from a normalizer and byte fallback."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "b")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abehtx"]
    vocabulary = {piece: id_ for id_, piece in enumerate([*pieces, *map("".join, merges)])}
    model = tokenizers.models.BPE(vocabulary, merges, byte_fallback=True, fuse_unk=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    config["chat_template"] = "{{ bos_token }}" + CHAT_TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer.model").write_text("stands for the pieces")
    return folder


def make_qwen(folder, tiny_model):
    """Write a tokenizer whose file splits text differently from its class in transformers."""
    shutil.copy(tiny_model / "tokenizer.json", folder)
    config = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|end|>", "pad_token": "<|end|>"}
    config |= {"unk_token": None, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen2"}))
    return folder
