"""Reads Secrets, from Kubernetes or a YAML file. No message here quotes a Secret's value."""

import base64
from collections.abc import Mapping
from typing import Any

from lorakeet_core.config.user_files import decode_text
from lorakeet_core.errors import AdapterRefused

LABEL = "lorakeet.dev/secret"

SOURCE = "source"
SELECTOR = f"{LABEL}={SOURCE}"
S3_KEYS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
)
HUB_KEYS = ("HF_TOKEN", "token")
HTTPS_KEYS = ("token", "username", "password")
MAX_VALUE_LENGTH = 16_384
_UNREADABLE = "\0"

Secret = dict[str, str]
Secrets = Mapping[str, Secret]
"""The Secrets that `secretRef` may name, by `namespace/name`."""


def secret_purpose(body: Any) -> object:
    """Return the value of a Secret's Lorakeet label, or None if it is no Secret or has none."""
    use = _mapping(_mapping(body, "metadata"), "labels").get(LABEL)
    return use if use and body.get("kind") == "Secret" else None


def entries_of(body: Mapping[str, Any]) -> dict[str, str | None]:
    """Return a Secret's decoded entries, with None for each value that is not text."""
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


def read_secret(body: Mapping[str, Any]) -> Secret:
    """Return only the keys that a source may use, so that no other value leaves the operator."""
    return {
        key: _UNREADABLE if value is None or len(value) > MAX_VALUE_LENGTH else value
        for key, value in entries_of(body).items()
        if key in (*S3_KEYS, *HUB_KEYS, *HTTPS_KEYS)
    }


def find_secret(secrets: Secrets, name: str, keys: tuple[str, ...]) -> Secret:
    """Return those of `keys` that a Secret has. Raises AdapterRefused if none, or any is bad."""
    if name not in secrets:
        raise AdapterRefused(
            "SecretNotFound", f"there is no Secret {name} with the label {SELECTOR}"
        )
    found = {key: value for key in keys if (value := secrets[name].get(key))}
    if not found:
        raise AdapterRefused("InvalidSecret", f"the Secret {name} has none of {', '.join(keys)}")
    for key, value in found.items():
        if not (value.isprintable() and (value.isascii() or key in ("username", "password"))):
            raise AdapterRefused(
                "InvalidSecret",
                f"{key} in the Secret {name} should be one line of ASCII text: "
                "in base64 under `data`, or in quotes under `stringData`",
            )
    return found
