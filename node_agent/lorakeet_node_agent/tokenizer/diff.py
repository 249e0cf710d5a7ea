"""Finds what an adapter's tokenizer files change. It runs in a worker, since they are a tenant's.

Trainers write a copy of the base's tokenizer beside most adapters, so it compares meaning.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from lorakeet_core.config.user_files import read_json_object, refuse_lfs_pointer
from lorakeet_core.protocol.digests import TOOLS_TEMPLATE, content_digest, hash_file
from lorakeet_core.protocol.tokenizer import AdapterTokenizer, AddedTokenSpec, PromptFrame
from lorakeet_core.runtime.worker_main import limit_cpu
from lorakeet_core.text.vocabulary import (
    STEPS,
    add_tokens,
    bundle_digest,
    frame_of,
    ids_of,
    with_other_tokens,
    without_vocabulary,
)
from lorakeet_core.types import Json
from lorakeet_node_agent.tokenizer import files
from lorakeet_node_agent.tokenizer.files import BaseTokenizer
from lorakeet_node_agent.tokenizer.templates import read_chat_templates

MAX_TEMPLATE_CHARACTERS = 256 * 1024
MAX_TOKEN_CHARACTERS = 1024
MAX_NAMED_TOKENS = 256
_FEW_TOKENS = 1024
_SHORT_TOKEN = 64
_TRIAL_SECONDS = 3.0
_TOKENS_PER_SECOND = 50_000
_TRIALS = ["Hello, 世界! 12345\n\n", *(character * 4096 + "!" for character in "a 1\n")]


@dataclass(frozen=True)
class Comparison:
    """How an adapter's tokenizer differs from the base model's."""

    own: AdapterTokenizer
    vocabulary: bytes | None
    """The tokenizer.json that `own` names, if it names one."""
    differences: tuple[str, ...]
    last_token: tuple[int, str | None]
    """The highest id that is not the base's, and its text."""
    tools_template: str | None
    """The adapter's file for chats with tools, which is part of `own.chat_template` too."""


class Comparer:
    def __init__(self, base: BaseTokenizer) -> None:
        self._base = base
        self._digest = bundle_digest(base.bundle)
        self._spec = json.loads(base.bundle.tokenizer_json)
        self._meaning = _meaning(self._spec)
        self._tokenizer = Tokenizer.from_str(base.bundle.tokenizer_json)
        self._added = _added(self._tokenizer)
        self._frame = frame_of(self._tokenizer)

    def compare(self, folder: Path) -> Comparison:
        """Compare a folder's tokenizer. Raise ValueError, naming the file at fault if possible."""
        base = self._base.bundle
        spec, listed, options, is_slow = self._read(folder)
        is_shared = _meaning(spec) == self._meaning
        tokenizer = self._build(spec, listed, is_shared=is_shared)
        added = _added(tokenizer)
        named = {name: token.content for name, token in files.special_tokens(options).items()}
        frame = _frame_from(options, named, tokenizer) if is_slow else frame_of(tokenizer)
        templates = read_chat_templates(folder).changes_to(self._base.templates)
        template = templates.joined()
        used = _used_by(template or base.chat_template, named)
        used_by_base = _used_by(template or base.chat_template, base.special_tokens)
        stop_tokens = self._stop_tokens(folder, named, tokenizer)
        is_light = is_shared and self._are_harmless(added)
        tokens = _added_ids(tokenizer) if is_light else tokenizer.get_vocab()
        _check_sizes(template, named, tokens, (*frame.before, *frame.after, *stop_tokens))
        vocabulary = None if is_light else self._try_vocabulary(tokenizer)
        new = [id_ for text, id_ in tokens.items() if self._tokenizer.token_to_id(text) != id_]
        last = max([0, *new, *frame.before, *frame.after, *{*stop_tokens} - {*base.stop_tokens}])
        differences = {
            "vocabulary": not is_shared,
            "added tokens": added != self._added,
            "special tokens": frame != self._frame or used != used_by_base,
            "chat template": template is not None,
            "stop tokens": stop_tokens != base.stop_tokens,
        }
        own = AdapterTokenizer(
            self._digest,
            template,
            used,
            stop_tokens,
            frame,
            added if is_light and added != self._added else None,
            content_digest(vocabulary) if vocabulary else None,
        )
        found = tuple(name for name, differs in differences.items() if differs)
        for_tools = templates.for_tools if (folder / TOOLS_TEMPLATE).is_file() else None
        return Comparison(own, vocabulary, found, (last, tokenizer.id_to_token(last)), for_tools)

    def _build(self, spec: Json, added: list[AddedTokenSpec], *, is_shared: bool) -> Tokenizer:
        if is_shared:
            tokenizer = with_other_tokens(self._tokenizer, ())
            tokenizer.post_processor = without_vocabulary(spec).post_processor
        else:
            tokenizer = Tokenizer.from_str(json.dumps(spec))
        # The tokenizer's patterns run from here on, and padding a file must not buy them time.
        size = tokenizer.get_vocab_size(with_added_tokens=False)
        limit_cpu(_TRIAL_SECONDS + size / _TOKENS_PER_SECOND)
        add_tokens(tokenizer, added)
        return tokenizer

    def _are_harmless(self, added: tuple[AddedTokenSpec, ...]) -> bool:
        """Return whether a router can add the tokens quickly, and still split in linear time."""
        new = set(added).difference(self._added)
        return len(new) <= _FEW_TOKENS and not any(
            len(token.content) > _SHORT_TOKEN
            or (token.content.isspace() and (token.lstrip or token.rstrip))
            for token in new
        )

    def _read(self, folder: Path) -> tuple[Json, list[AddedTokenSpec], Json, bool]:
        """Return tokenizer.json, the added tokens, the options, and whether it is a slow one."""
        options = files.read_options(folder)
        spec = self._read_vocabulary(folder)
        if options.get("split_special_tokens"):
            raise ValueError(f"{files.OPTIONS} sets split_special_tokens, which is not applied")
        if spec is None or not (folder / files.OPTIONS).is_file():
            options = self._base.options | options
        if spec is None:
            added = files.added_tokens(folder, options, self._spec["added_tokens"], kept=True)
            return self._spec, added, options, False
        is_slow = not (folder / files.TOKENIZER).is_file()
        kind = files.class_of(options, spec)
        if is_slow and (
            kind is None or (kind in (files.LLAMA, files.GEMMA)) == _has_merges(folder)
        ):
            raise ValueError(f"it has no {files.TOKENIZER}: save a fast tokenizer")
        options = files.with_default_tokens(kind, options)
        added = files.added_tokens(folder, options, spec.get("added_tokens", []), kept=kind is None)
        return files.as_class(kind, spec, options), added, options, is_slow

    def _read_vocabulary(self, folder: Path) -> Json | None:
        if (folder / files.TOKENIZER).is_file():
            spec = read_json_object(folder / files.TOKENIZER, files.MAX_TOKENIZER_BYTES)
            if not isinstance(spec.get("model"), dict):
                raise ValueError(f"{files.TOKENIZER} has no model")
            return spec
        if _has_merges(folder):
            return {"model": files.read_vocab_and_merges(folder)}
        if (sentencepiece := folder / files.SENTENCEPIECE).is_file():
            refuse_lfs_pointer(sentencepiece)
            if hash_file(sentencepiece) != self._base.sentencepiece:
                raise ValueError(
                    f"its {files.SENTENCEPIECE} is not the base model's, and it has no "
                    f"{files.TOKENIZER}: save a fast tokenizer"
                )
            return {"model": self._spec["model"]}
        return None

    def _stop_tokens(self, folder: Path, named: dict[str, str], own: Tokenizer) -> tuple[int, ...]:
        if (ids := files.read_stop_tokens(folder)) is None:
            base = self._base.bundle.stop_tokens
            ids = {id_ for id_ in base if own.id_to_token(id_) == self._tokenizer.id_to_token(id_)}
        return tuple(sorted(ids.union(ids_of(own, named.get("eos_token")))))

    def _try_vocabulary(self, tokenizer: Tokenizer) -> bytes:
        """Try another vocabulary on plain text, and return its tokenizer.json if it behaves."""
        saved = tokenizer.to_str()
        decoder = _steps(json.loads(saved))["decoder"]
        if decoder != self._meaning["decoder"] and not files.is_usual_decoder(decoder):
            raise ValueError("its decoder is neither byte-level nor SentencePiece's")
        try:
            longest = max(len(tokenizer.encode(text)) / len(text) for text in _TRIALS)
        except MemoryError:
            raise
        except BaseException as error:  # The regex library's limit comes as a panic.
            raise ValueError(f"it cannot split plain text: {error}") from None
        if longest > 16:
            raise ValueError("it makes plain text grow")
        return str(saved).encode()


def _has_merges(folder: Path) -> bool:
    return (folder / "vocab.json").is_file() or (folder / "merges.txt").is_file()


def _steps(spec: Json) -> Json:
    """Return the pipeline's steps as the library writes them, with every default filled in."""
    written = json.loads(without_vocabulary(spec).to_str())
    return {step: written[step] for step in STEPS}


def _meaning(spec: Json) -> Json:
    model = {key: value for key, value in spec["model"].items() if value}
    if merges := model.get("merges"):
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
        model |= {"type": "BPE", "merges": pairs}
    return _steps(spec) | {"model": model}


def _added(tokenizer: Tokenizer) -> tuple[AddedTokenSpec, ...]:
    by_id = tokenizer.get_added_tokens_decoder()
    return tuple(files.new_token(by_id[id_].__getstate__()) for id_ in sorted(by_id))


def _added_ids(tokenizer: Tokenizer) -> dict[str, int]:
    return {token.content: id_ for id_, token in tokenizer.get_added_tokens_decoder().items()}


def _frame_from(options: Json, named: dict[str, str], tokenizer: Tokenizer) -> PromptFrame:
    before, after = (
        ids_of(tokenizer, named.get(name)) if options.get(f"add_{name}") else ()
        for name in ("bos_token", "eos_token")
    )
    return PromptFrame(before, after)


def _used_by(template: str | None, named: dict[str, str]) -> dict[str, str]:
    """Return the named tokens that the template uses. Trainers often set an unused pad_token."""
    return {name: named[name] for name in sorted(named) if name in (template or "")}


def _check_sizes(
    template: str | None, named: dict[str, str], tokens: dict[str, int], ids: tuple[int, ...]
) -> None:
    if len(template or "") > MAX_TEMPLATE_CHARACTERS:
        raise ValueError(f"its chat template has over {MAX_TEMPLATE_CHARACTERS} characters")
    if max(len(named), len(ids)) > MAX_NAMED_TOKENS:
        raise ValueError(f"it has over {MAX_NAMED_TOKENS} named, framing or stop tokens")
    if max(map(len, tokens), default=0) > MAX_TOKEN_CHARACTERS:
        raise ValueError(f"it has a token of over {MAX_TOKEN_CHARACTERS} characters")
