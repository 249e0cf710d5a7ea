"""Reads a tool's schema, for the forms of call that write each argument by itself."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lorakeet_core.errors import BadSchema, quoted
from lorakeet_core.types import Json
from lorakeet_router.replies.lark import dumped, json_options

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_PLAIN_KEYWORDS = _NOTES | {"type", "enum", "const", "anyOf", "$ref"}
_OBJECT_KEYWORDS = _NOTES | {"type", "properties", "required", "additionalProperties"}
_OBJECT_KEYWORDS |= {"$defs", "definitions", "$id"}
_KINDS = {str: "string", bool: "boolean", int: "number", float: "number", list: "array"}
_KINDS |= {dict: "object", type(None): "null"}
_TYPES = {kind: kind for kind in _KINDS.values()} | {"integer": "number"}
# This bounds the work on one parameter, whose references may lead in a circle.
_MOST_STEPS = 256


@dataclass(frozen=True)
class ValueType:
    kinds: frozenset[str] = frozenset(_KINDS.values())
    is_plain: bool = False
    """Whether the schema asks for nothing beyond `kinds` and `choices`."""
    choices: tuple[Any, ...] | None = None
    """These are all the values but null that are allowed, if the schema lists them."""

    def is_only(self, kind: str) -> bool:
        """Return whether each value is of one kind, or null."""
        return self.kinds - {"null"} == {kind}


class Parameters:
    """A schema comes from a client, so any part of it may be missing or of the wrong type."""

    def __init__(self, name: str, function: Json) -> None:
        self._name = name
        self._is_strict = bool(function.get("strict"))
        self._root: Json = function.get("parameters") or {"additionalProperties": False}
        self._object = self._target(self._root.get("$ref")) or self._root
        properties = self._object.get("properties")
        self._properties: Json = properties if isinstance(properties, dict) else {}

    def type_of(self, key: str) -> ValueType:
        unread = [self._properties.get(key, self._object.get("additionalProperties"))]
        kinds: set[str] = set()
        choices: list[Any] = []
        is_plain = True
        is_listed = True
        steps = 0
        while unread:
            if not isinstance(schema := unread.pop(), dict):
                return ValueType()
            own = self._kinds_of(schema)
            values = [schema["const"]] if "const" in schema else schema.get("enum")
            inner = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
            if "$ref" in schema:
                inner = [self._target(schema["$ref"])]
            steps += len(schema) + sum(len(each) for each in (values, inner) if type(each) is list)
            if steps > _MOST_STEPS:
                return ValueType(own) if own else ValueType()
            keywords = schema.keys() - _NOTES
            is_plain &= keywords <= _PLAIN_KEYWORDS and not {"const", "enum"} <= keywords
            if isinstance(values, list):
                allowed = [value for value in values if not own or kind_of(value) in own]
                is_plain &= not inner and ("type" not in schema or bool(own))
                kinds.update(map(kind_of, allowed))
                choices += [value for value in allowed if value is not None]
            elif own:
                is_plain &= keywords == {"type"}
                is_listed &= own == {"null"}
                kinds |= own
            elif isinstance(inner, list):
                is_plain &= len(keywords) == 1
                unread += inner
            else:
                return ValueType()
        return ValueType(frozenset(kinds), is_plain, tuple(choices) if is_listed else None)

    def keys(self) -> dict[str, bool]:
        """Return each key that a call may have, and whether it must, or raise BadSchema."""
        required = self._object.get("required", [])
        is_valid = isinstance(self._object.get("properties", {}), dict) and (
            isinstance(required, list) and all(isinstance(key, str) for key in required)
        )
        if not is_valid:
            raise self.refusal("are not a valid schema")
        if self._object.get("type", "object") != "object":
            raise self.refusal("should be of type object")
        beside = self._root.keys() - _NOTES - {"$ref", "$defs", "definitions", "type"}
        others = self._object.keys() - _OBJECT_KEYWORDS
        if self._object is not self._root:
            others |= beside
        if others and self._is_strict:
            raise self.refusal(
                f"have {quoted(min(others))}, which this model's calls cannot keep to"
            )
        return dict.fromkeys(self._properties, False) | dict.fromkeys(required, True)

    @property
    def takes_any_key(self) -> bool:
        """A call has only the keys that its schema names, unless it names none."""
        return not self.keys() and self._object.get("additionalProperties") is not False

    def value_rule(self, key: str) -> str:
        """Return the rule for the JSON of one argument."""
        schema = self._properties.get(key, self._object.get("additionalProperties", {}))
        if schema is False:
            raise self.refusal(f"allow no value for {quoted(key)}")
        return self._rule(dumped({"allOf": [schema]}, "tools"))

    def object_rule(self, before: Json | None = None, key: str = "") -> str:
        """Return the rule for the arguments as an object, or for `before` with them at `key`."""
        if self._root.get("type", "object") != "object":
            raise self.refusal("should be of type object")
        if before is None:
            return "%json " + dumped(self._root | {"type": "object"} | self._options, "tools")
        properties = {name: {"const": value} for name, value in before.items()}
        properties[key] = {"allOf": [{"type": "object"}, {"$ref": "#"}]}
        call = {"type": "object", "properties": properties, "required": list(properties)}
        return self._rule(dumped(call | {"additionalProperties": False}, "tools"))

    def refusal(self, fault: str) -> BadSchema:
        return BadSchema(f"the parameters of {quoted(self._name)} {fault}", param="tools")

    @property
    def _options(self) -> Json:
        return json_options(lenient=not self._is_strict)

    @cached_property
    def _as_definition(self) -> str:
        return _moved(dumped({k: v for k, v in self._root.items() if k != "$id"}, "tools"))

    def _rule(self, schema: str) -> str:
        """Return the rule for a schema in JSON, whose references point into the tool's schema."""
        moved = _moved(schema)
        root = "" if moved == schema else f', "$defs": {{"tool": {self._as_definition}}}'
        return f"%json {moved[:-1]}{root}, {dumped(self._options, 'tools')[1:]}"

    def _target(self, reference: object) -> Json | None:
        if not isinstance(reference, str) or not reference.startswith("#/"):
            return None
        found: Any = self._root
        for step in reference[2:1000].split("/"):
            found = found.get(step) if isinstance(found, dict) else None
        return found if isinstance(found, dict) else None

    @staticmethod
    def _kinds_of(schema: Json) -> frozenset[str]:
        """Return the kinds that `type` allows, or none if it is missing or invalid."""
        types = schema.get("type")
        names = types[: len(_TYPES) + 1] if isinstance(types, list) else [types]
        if all(isinstance(name, str) and name in _TYPES for name in names):
            return frozenset(_TYPES[str(name)] for name in names)
        return frozenset()


def kind_of(value: object) -> str:
    return _KINDS[type(value)]


def _moved(schema: str) -> str:
    # Within a JSON string the quotes would be escaped, so this finds only keys.
    return schema.replace('"$ref": "#', '"$ref": "#/$defs/tool')
