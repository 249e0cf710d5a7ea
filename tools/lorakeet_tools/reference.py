"""Renders the reference pages of the settings and the Adapter's fields from their schemas."""

from collections.abc import Iterator

from pydantic import BaseModel

from lorakeet_core.config.settings import (
    AuthSettings,
    PoolSettings,
    RoutingSettings,
    SourceSettings,
    TenantSettings,
)
from lorakeet_core.protocol.adapter import AdapterSpec
from lorakeet_core.quantities import duration_text, size_text
from lorakeet_core.types import Json
from lorakeet_tools.json_schema import plain_schema

_SETTINGS_SECTIONS: dict[str, type[BaseModel]] = {
    "pools.NAME": PoolSettings,
    "sources": SourceSettings,
    "tenants.NAMESPACE": TenantSettings,
    "routing": RoutingSettings,
    "auth": AuthSettings,
}
_SETTINGS_HEADING = """\
# Settings

Give these to [`lorakeet up`](../guides/running.md#settings) or [the chart](../guides/install.md).
An unknown key is an error.

Some defaults differ: the chart sets `allowedPrefixes` and `requireKeys`, and `lorakeet up` has a
default `model`. `idleAfter` also applies to cached KV.

## Sizes and durations

Files, flags, Helm values and the dashboard all read these alike. A space may come before a unit.

|Kind|Examples|Units|
|---|---|---|
|Size, in powers of 1000|`300GB`, `1.5 tb`, `10G`|`B`, `kB` to `EB`, `k` to `E`|
|Size, in powers of 1024|`20 GiB`, `512mib`, `1.5Gi`|`KiB` to `EiB`, `Ki` to `Ei`|
|Duration|`7d`, `1h 30m`, `90 seconds`|`ns`, `us`, `ms`, `s`, `m`, `h`, `d`, `w`, `y` (365 days)|

A bare number is bytes or seconds, except on the Settings page, which asks for a unit. The sizes
`5m`, `4g`, `8K` and `1Gb`, and the duration `1M`, are refused as ambiguous. In Helm, these
spellings also work in `resources`, a claim's `size`, an emptyDir's `sizeLimit`, the scrape
`interval`, and the values whose names end in `Seconds`.
"""
_ADAPTER_HEADING = """\
# Adapter fields

These are the fields of an [Adapter's](../guides/adapters.md) `spec`.
[The CRD](../../crds/adapters.yaml) also has their length limits, and the fields of `status`.
"""
# Each of these has the keys of another, which are listed once.
_SAME_KEYS = {"kv.cold": "kv.fast", "canary.source": "source"}


def settings_page() -> str:
    parts = [_SETTINGS_HEADING]
    for path, model in _SETTINGS_SECTIONS.items():
        parts += [f"## `{path}`\n", _table(model)]
    return "\n".join(parts)


def adapter_page() -> str:
    return "\n".join([_ADAPTER_HEADING, _table(AdapterSpec)])


def _table(model: type[BaseModel]) -> str:
    rows = _rows(plain_schema(model, lambda node: node))
    return "\n".join(["|Key|Default|Meaning|", "|---|---|---|", *rows]) + "\n"


def _rows(parent: Json, prefix: str = "") -> Iterator[str]:
    for name, node in parent["properties"].items():
        key = prefix + name
        default = "required" if name in parent.get("required", ()) else _default(node)
        if key in _SAME_KEYS:
            yield f"|`{key}`|{default}|It has the same keys as `{_SAME_KEYS[key]}`.|"
        elif "properties" in node:
            if "description" in node:
                yield f"|`{key}`|{default}|{node['description']}|"
            yield from _rows(node, f"{key}.")
        else:
            yield f"|`{key}`|{default}|{node['description']}{_allowed_values(node)}|"


def _default(node: Json) -> str:
    """Return the default as a user would write it, or "" if it is empty or computed."""
    value = node.get("default", "")
    if value == "" or isinstance(value, dict):
        return ""
    if quantity := node.get("quantity"):
        return f"`{size_text(value) if quantity['kind'] == 'size' else duration_text(value)}`"
    return f"`{str(value).lower()}`"


def _allowed_values(node: Json) -> str:
    if "enum" in node:
        return " Values: " + ", ".join(f"`{value}`" for value in node["enum"]) + "."
    # A larger maximum only guards against overflow.
    if "maximum" in node and node["maximum"] <= 10_000:
        return f" From {node['minimum']} to {node['maximum']}."
    return ""
