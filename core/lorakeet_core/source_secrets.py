"""The Secrets that `secretRef` names. No message here holds one's value."""

import base64
from collections.abc import Mapping
from typing import Any

from lorakeet_core.errors import AdapterRefused

LABEL, LABEL_VALUE = "lorakeet.dev/secret", "source"
SELECTOR = f"{LABEL}={LABEL_VALUE}"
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
"""By `namespace/name`."""


def is_source_secret(body: Any) -> bool:
    labels = _mapping(_mapping(body, "metadata"), "labels")
    return labels.get(LABEL) == LABEL_VALUE and body.get("kind") == "Secret"


def read_secret(body: Mapping[str, Any]) -> Secret:
    """Only the keys that a source may use, so that no other value leaves the operator."""
    encoded, plain, secret = _mapping(body, "data"), _mapping(body, "stringData"), {}
    for key in {*S3_KEYS, *HUB_KEYS, *HTTPS_KEYS} & {*encoded, *plain}:
        value = plain[key] if key in plain else _decode(encoded[key])
        if not isinstance(value, str) or len(value) > MAX_VALUE_LENGTH:
            value = _UNREADABLE
        # A Secret made from a file or by `echo` ends in a newline.
        secret[key] = value.strip()
    return secret


def find_secret(secrets: Secrets, name: str, keys: tuple[str, ...]) -> Secret:
    """Those of `keys` that it has: one at least. Raises AdapterRefused."""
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


def _mapping(body: Any, key: str) -> Mapping[str, Any]:
    value = body.get(key) if isinstance(body, Mapping) else None
    return value if isinstance(value, Mapping) else {}


def _decode(text: Any) -> str | None:
    try:
        return base64.b64decode("".join(text.split()), validate=True).decode()
    except (AttributeError, ValueError):
        return None
