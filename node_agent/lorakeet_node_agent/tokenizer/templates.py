"""Reads a folder's chat templates, in each form that transformers has saved them in."""

import re
from dataclasses import dataclass
from pathlib import Path

from lorakeet_core.config.user_files import read_json_object, read_user_text
from lorakeet_core.protocol.digests import TOOLS_TEMPLATE
from lorakeet_core.types import Json

_CONFIGS = ("tokenizer_config.json", "chat_template.json")
_ONLY_FOR_TOOLS = "{{ raise_exception('its only template is for chats with tools') }}"
# Jinja drops a template's last line break, and any indent before its first tag.
_DROPPED_AT_THE_ENDS = re.compile(r"\A[ \t]+(?=\{[%#](?!\+))|\r?\n\Z")


@dataclass(frozen=True)
class ChatTemplates:
    """The two named templates between which transformers chooses by itself."""

    default: str | None = None
    for_tools: str | None = None

    def joined(self) -> str | None:
        """Return one template that renders as transformers would with either of the two."""
        if not self.for_tools:
            return self.default
        for_tools = _DROPPED_AT_THE_ENDS.sub("", self.for_tools)
        default = _DROPPED_AT_THE_ENDS.sub("", self.default or _ONLY_FOR_TOOLS)
        # Each `+` keeps Jinja from trimming any more.
        return "{% if tools +%}" + for_tools + "{%+ else +%}" + default + "{%+ endif %}"

    def changes_to(self, base: "ChatTemplates") -> "ChatTemplates":
        """Return the templates that an adapter with these needs, or none if `base` will do."""
        if _is_copy(self.default, base.default) and _is_copy(self.for_tools, base.for_tools):
            return ChatTemplates()
        return ChatTemplates(self.default or base.default, self.for_tools)


def read_chat_templates(folder: Path) -> ChatTemplates:
    for_tools = _optional_text(folder / TOOLS_TEMPLATE)
    if (default := _optional_text(folder / "chat_template.jinja")) is not None:
        return ChatTemplates(default, for_tools)
    for config in (folder / name for name in _CONFIGS):
        if config.is_file() and (saved := read_json_object(config).get("chat_template")):
            listed = _from_config(saved, config.name)
            return ChatTemplates(listed.default, for_tools or listed.for_tools)
    return ChatTemplates(None, for_tools)


def _from_config(saved: object, file: str) -> ChatTemplates:
    if isinstance(saved, list):
        saved = {t.get("name"): t.get("template") for t in saved if isinstance(t, dict)}
    named: Json = saved if isinstance(saved, dict) else {"default": saved}
    default = named.get("default")
    for_tools = named["tool_use"] if isinstance(named.get("tool_use"), str) else None
    if "default" not in named and not for_tools:
        raise ValueError(f"none of the chat templates in {file} is named default")
    if default is not None and not isinstance(default, str):
        raise ValueError(f"chat_template in {file} is not text")
    return ChatTemplates(default, for_tools)


def _optional_text(path: Path) -> str | None:
    return read_user_text(path) if path.is_file() else None


def _is_copy(own: str | None, base: str | None) -> bool:
    """Say whether a template is missing, or is the base's. Jinja reads all line endings alike."""
    own, base = ((text or "").replace("\r\n", "\n").removesuffix("\n") for text in (own, base))
    return own in ("", base)
