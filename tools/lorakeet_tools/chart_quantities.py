"""Writes the template that tells the chart how sizes and durations are spelled, and where."""

import json
from collections.abc import Iterator

from lorakeet_core import quantities
from lorakeet_core.types import Json
from lorakeet_tools.json_schema import plain_schema
from lorakeet_tools.values_schema import Values


def quantities_template() -> str:
    """Return named templates that hold JSON. Unlike a file, they can be read without the root."""
    tables: dict[str, Json] = {
        "sizeSpellings": {
            "pattern": f"^{quantities.SIZE_PATTERN}$",
            "units": quantities.SIZE_UNITS,
            "kubernetesUnits": list(quantities.KUBERNETES_UNITS),
            "fault": quantities.NOT_A_SIZE,
        },
        "durationSpellings": {
            "pattern": f"^{quantities.DURATION_PATTERN}$",
            "part": quantities.DURATION_PART,
            "units": quantities.DURATION_UNITS,
            "fault": quantities.NOT_A_DURATION,
        },
        "quantityKeys": dict(_keys(plain_schema(Values, lambda node: node))),
    }
    return "".join(
        f'{{{{- define "lorakeet.{name}" -}}}}\n{_as_json(table)}{{{{- end }}}}\n'
        for name, table in tables.items()
    )


def _keys(node: Json, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Json]]:
    """Yield the key of each size and duration, with `*` for the name of a pool or the like."""
    if "quantity" in node:
        yield ".".join(path), dict(node["quantity"])
    for key, child in node.get("properties", {}).items():
        yield from _keys(child, (*path, key))
    if isinstance(child := node.get("additionalProperties"), dict):
        yield from _keys(child, (*path, "*"))


def _as_json(table: Json) -> str:
    """Return JSON with a line for each key."""
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"
