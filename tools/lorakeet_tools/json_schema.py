"""Converts a model's JSON schema to the plain form that both Kubernetes and Helm read."""

from collections.abc import Callable

from pydantic import BaseModel

from lorakeet_core.types import Json


def plain_schema(model: type[BaseModel], adapt: Callable[[Json], Json]) -> Json:
    """Return the schema without references, titles or nulls. `adapt` rewrites nodes bottom-up."""
    root = model.model_json_schema()
    definitions = root.pop("$defs", {})

    def visit(node: Json) -> Json:
        node = dict(node)
        if choices := node.pop("anyOf", None):
            (choice,) = (choice for choice in choices if choice != {"type": "null"})
            node = choice | node
        if reference := node.pop("$ref", None):
            node = definitions[reference.rpartition("/")[2]] | node
        node = {key: value for key, value in node.items() if key != "title" and value is not None}
        if "properties" in node:
            node["properties"] = {key: visit(child) for key, child in node["properties"].items()}
        for key in ("items", "additionalProperties"):
            if isinstance(node.get(key), dict):
                node[key] = visit(node[key])
        return adapt(node)

    return visit(root)
