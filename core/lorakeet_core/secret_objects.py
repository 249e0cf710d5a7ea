"""Secrets, as Kubernetes or a YAML file gives them."""

import base64
from collections.abc import Mapping
from typing import Any

from lorakeet_core.user_files import decode_text

LABEL = "lorakeet.dev/secret"


def use_of(body: Any) -> object:
    """What its label says that it is for. None if it is no Secret, or not for Lorakeet."""
    use = _mapping(_mapping(body, "metadata"), "labels").get(LABEL)
    return use if use and body.get("kind") == "Secret" else None


def entries_of(body: Mapping[str, Any]) -> dict[str, str | None]:
    """None stands for a value that is not text."""
    values = {key: _decode(text) for key, text in _mapping(body, "data").items()}
    # A Secret made from a file or by `echo` ends in a newline.
    return {
        key: value.strip() if isinstance(value, str) else None
        for key, value in {**values, **_mapping(body, "stringData")}.items()
    }


def _mapping(body: Any, key: str) -> Mapping[str, Any]:
    value = body.get(key) if isinstance(body, Mapping) else None
    return value if isinstance(value, Mapping) else {}


def _decode(text: Any) -> str | None:
    try:
        return decode_text(base64.b64decode("".join(text.split()), validate=True))
    except (AttributeError, ValueError):
        return None
