"""Default ports, and the names of adapters, namespaces and pools, by Kubernetes' rules."""

import re

from lorakeet_core.errors import quoted

DEFAULT_NAMESPACE = "default"
DEFAULT_POOL = "default"
EVERY_TENANT = "*"
BASE_MODEL_PREFIX = "base:"
LOOPBACK = "127.0.0.1"
CLIENT_PORT = 8000
ADMIN_PORT = 8001
OPERATOR_PORT = 8080
AGENT_PORT = 8100

LABEL_PATTERN = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
SUBDOMAIN_PATTERN = rf"{LABEL_PATTERN}(?:\.{LABEL_PATTERN})*"


def check_label(text: str) -> str:
    """Return the name of a namespace or a pool, or raise ValueError if it is no DNS label."""
    return _check(text, LABEL_PATTERN, 63, "lower-case letters, digits and '-'")


def check_tenants(text: str) -> str:
    return text if text == EVERY_TENANT else check_label(text)


def check_object_name(text: str) -> str:
    return _check(text, SUBDOMAIN_PATTERN, 253, "lower-case letters, digits, '-' and '.'")


def adapter_name(namespace: str, name: str) -> str:
    """Return `namespace/name`, the one name that an adapter has in keys, catalogs and reports."""
    return f"{check_label(namespace)}/{check_object_name(name)}"


def namespace_of(adapter: str) -> str:
    return adapter.partition("/")[0]


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _check(text: str, pattern: str, limit: int, alphabet: str) -> str:
    if len(text) > limit or not re.fullmatch(pattern, text):
        raise ValueError(
            f"{quoted(text)} is not a valid name: use 1 to {limit} {alphabet}, "
            "with a letter or digit at each end"
        )
    return text
