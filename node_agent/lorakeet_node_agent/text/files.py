"""Reads a folder's tokenizer files, by transformers' rules of precedence."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from lorakeet_core.user_files import read_json_object, read_user_text
from lorakeet_core.wire import NewToken

Json = dict[str, Any]

TOKENIZER, OPTIONS, SENTENCEPIECE = "tokenizer.json", "tokenizer_config.json", "tokenizer.model"
TOOLS_TEMPLATE = "additional_chat_templates/tool_use.jinja"
MAX_TOKENIZER_BYTES = 128 * 1024**2
_USUAL_NAMES = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def read_options(folder: Path) -> Json:
    options = _optional(folder / OPTIONS)
    if "added_tokens_decoder" in options:
        return options
    return options | _optional(folder / "special_tokens_map.json")


def read_chat_template(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        if (for_tools := folder / TOOLS_TEMPLATE).is_file():
            return _either(read_user_text(for_tools), read_user_text(file))
        return read_user_text(file)
    template = _optional(folder / OPTIONS).get("chat_template")
    template = template or _optional(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
    if isinstance(template, dict):
        if "default" not in template:
            raise ValueError(f"none of the chat templates in {OPTIONS} is named default")
        template, for_tools = template["default"], template.get("tool_use")
        if isinstance(template, str) and isinstance(for_tools, str):
            return _either(for_tools, template)
    if template is not None and not isinstance(template, str):
        raise ValueError(f"chat_template in {OPTIONS} is not text")
    return template


def _either(for_tools: str, default: str) -> str:
    """One template that renders as transformers would with the one or the other."""
    # Jinja drops a template's last line break, and `+` keeps it from trimming any more.
    return "{% if tools +%}" + for_tools.removesuffix("\n") + as_default_branch(default)


def as_default_branch(template: str) -> str:
    """How a template ends that has this one for chats with no tools."""
    return "{%+ else +%}" + template.removesuffix("\n") + "{%+ endif %}"


def read_stop_tokens(folder: Path) -> set[int] | None:
    for file in ("generation_config.json", "config.json"):
        if (named := _optional(folder / file).get("eos_token_id")) is not None:
            ids = named if isinstance(named, list) else [named]
            if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
                raise ValueError(f"eos_token_id in {file} is not a token id or a list of them")
            return set(ids)
    return None


def read_vocab_and_merges(folder: Path) -> Json:
    """What a slow tokenizer saves in place of tokenizer.json's model."""
    lines = read_user_text(folder / "merges.txt", MAX_TOKENIZER_BYTES).split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    return {"vocab": read_json_object(folder / "vocab.json", MAX_TOKENIZER_BYTES), "merges": merges}


def special_tokens(options: Json) -> dict[str, NewToken]:
    """By the names that a template has for them."""
    # transformers adds them in this order, which gives a new one its id.
    named = dict.fromkeys(_USUAL_NAMES) | {k: v for k, v in options.items() if k.endswith("_token")}
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        named |= options[key] if isinstance(options.get(key), dict) else {}
    return {
        name: new_token(token, special=True)
        for name, token in named.items()
        if token and isinstance(token, str | dict)
    }


def added_tokens(folder: Path, options: Json, in_file: list[Json], *, kept: bool) -> list[NewToken]:
    """In the order that gives them their ids.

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


def new_token(saved: str | Json, *, special: bool = False) -> NewToken:
    saved = {"content": saved} if isinstance(saved, str) else saved
    if not isinstance(saved["content"], str):
        raise ValueError("the content of an added token is not text")
    flags = {field.name: bool(saved.get(field.name)) for field in fields(NewToken)[1:]}
    flags["special"] |= special
    flags["normalized"] = bool(saved.get("normalized", not flags["special"]))
    return NewToken(saved["content"], **flags)


def _optional(path: Path) -> Json:
    return read_json_object(path) if path.is_file() else {}
