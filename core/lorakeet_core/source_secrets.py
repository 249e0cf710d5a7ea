"""The Secrets that `secretRef` names. No message here holds one's value."""

from collections.abc import Mapping
from typing import Any

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.secret_objects import LABEL, entries_of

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
"""By `namespace/name`."""


def read_secret(body: Mapping[str, Any]) -> Secret:
    """Only the keys that a source may use, so that no other value leaves the operator."""
    return {
        key: _UNREADABLE if value is None or len(value) > MAX_VALUE_LENGTH else value
        for key, value in entries_of(body).items()
        if key in (*S3_KEYS, *HUB_KEYS, *HTTPS_KEYS)
    }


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
