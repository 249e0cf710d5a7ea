"""Signs that a file which gives no API keys was meant to. Any of them makes keys required."""

import difflib
import re
from pathlib import Path
from typing import Any

from lorakeet_core.config.secrets import SOURCE
from lorakeet_core.config.user_files import MAX_CONFIG_BYTES

_API_KEY = re.compile(r"(?i)api\W?_?key")
_SECRET = re.compile(r"(?i)kind\W+secret|stringData")
# This also takes the label's key with another domain, or in the plural.
_LABEL_VALUE = re.compile(r"(?i)lorakeet(?:\.\w+)?/secrets?[^\w/]+([-\w]*)")
# Notepad adds .txt to a name, and kubectl also writes JSON.
_MISNAMED = re.compile(r"(?i).*(\.ya?ml\.txt|(key|secret).*\.json)")
_NAMED_FOR_KEYS = re.compile(r"(?i)(?<![a-z])(api)?keys(?![a-z])")


def text_looks_like_keys(text: str) -> bool:
    if uses := _LABEL_VALUE.findall(text):
        return not all(difflib.get_close_matches(use.lower(), [SOURCE]) for use in uses)
    return bool(_API_KEY.search(text) and (_SECRET.search(text) or "lorakeet" in text.lower()))


def resource_looks_like_keys(item: dict[Any, Any]) -> bool:
    # Only its kind and its metadata count, since any value may happen to name an API key.
    kind = item["kind"].lower() if isinstance(item.get("kind"), str) else ""
    is_secret = kind == "secret" or "stringData" in item
    if not (is_secret or kind == "configmap"):
        return False
    metadata = _mapping(item.get("metadata"))
    # A label that is indented too little ends up in the metadata, or beside it.
    places = metadata.get("labels"), metadata.get("annotations"), metadata, item.get("labels"), item
    lines = [
        f"{key}: {value}"
        for place in places
        for key, value in _mapping(place).items()
        if isinstance(value, str | bool)
    ]
    return text_looks_like_keys("\n".join(["kind: Secret" if is_secret else "", *lines]))


def file_looks_like_keys(path: Path) -> bool:
    """Look for the signs in a file that is not read as YAML. They are ASCII in any encoding."""
    with path.open("rb") as file:
        text = file.read(MAX_CONFIG_BYTES).replace(b"\0", b"").decode("latin-1")
    return bool(_SECRET.search(text)) and text_looks_like_keys(text)


def is_named_for_keys(name: str) -> bool:
    return _NAMED_FOR_KEYS.search(name) is not None


def may_be_misnamed_keys(name: str) -> bool:
    return _MISNAMED.fullmatch(name) is not None


def _mapping(value: object) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}
