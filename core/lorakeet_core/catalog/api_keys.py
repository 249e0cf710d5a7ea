"""Reads API keys from the Secrets that hold them. Only their hashes leave this module."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from lorakeet_core.config.secrets import LABEL, entries_of
from lorakeet_core.errors import quoted
from lorakeet_core.protocol.catalog import ApiKey, Problem

API_KEY = "api-key"
SELECTOR = f"{LABEL}={API_KEY}"
MAX_KEY_BYTES = 8192
MAX_KEYS_EACH = 1000
_ENTRY_NAME = re.compile(r"[-.\w]{1,253}", re.ASCII)

KeySecret = dict[str, str | None]
"""The hash of each entry of a Secret, or None for a value that no HTTP header could carry."""


def hash_key(key: bytes) -> str:
    return sha256(b"lorakeet-api-key\0" + key).hexdigest()


def read_keys(body: Mapping[str, Any]) -> KeySecret:
    return {str(entry): _hash_if_usable(value) for entry, value in entries_of(body).items()}


def gather_keys(secrets: Mapping[str, KeySecret]) -> tuple[dict[str, ApiKey], list[Problem]]:
    """Return the keys by their hash, and what is wrong, given Secrets by `namespace/name`."""
    claims: dict[str, list[ApiKey]] = defaultdict(list)
    counts: Counter[str] = Counter()
    problems: dict[str, str] = {}
    for name, entries in sorted(secrets.items()):
        tenant, _, secret = name.partition("/")
        for entry, digest in sorted(entries.items()):
            counts[tenant] += 1
            if not _ENTRY_NAME.fullmatch(entry):
                problems[name] = "an entry's name should be letters, digits, '-', '_' and '.'"
            elif digest is None:
                problems[name] = (
                    f"{quoted(entry)} should be one line of text, of up to {MAX_KEY_BYTES} bytes: "
                    "in base64 under `data`, or in quotes under `stringData`"
                )
            elif counts[tenant] > MAX_KEYS_EACH:
                problems[name] = f"namespace {tenant} has over {MAX_KEYS_EACH} API keys"
            else:
                claims[digest].append(ApiKey(tenant, f"{secret}/{entry}"))
    keys = {}
    for digest, claimants in claims.items():
        if len({key.tenant for key in claimants}) == 1:
            keys[digest] = claimants[0]
            continue
        # Whichever were chosen, one tenant's requests might be served as the other's.
        for key in claimants:
            secret, _, entry = key.id.partition("/")
            problems[f"{key.tenant}/{secret}"] = (
                f"{quoted(entry)} is also a key of another namespace, so it works in neither"
            )
    return keys, [Problem(f"the Secret {name}", message) for name, message in problems.items()]


def _hash_if_usable(value: str | None) -> str | None:
    if not value or not value.isprintable() or len(value.encode()) > MAX_KEY_BYTES:
        return None
    return hash_key(value.encode())
