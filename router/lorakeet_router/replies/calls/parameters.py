"""Reads a tool's schema, for the forms of call that write each argument by itself."""

import copy
import re
from dataclasses import dataclass
from typing import Any

from lorakeet_core.errors import BadSchema, quoted
from lorakeet_core.types import Json
from lorakeet_router.replies.calls.references import References
from lorakeet_router.replies.lark import Lark, dumped, json_options

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_PLAIN_KEYWORDS = {"type", "enum", "const", "anyOf", "$ref"}
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ROOT_KEYWORDS = {"$defs", "definitions", "$id"}
MARKUP = re.compile("[<>\n]")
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

    @property
    def is_bare_text(self) -> bool:
        """Whether a grammar can let a value be text up to a tag. Any other must be JSON to fit."""
        has_markup = any(MARKUP.search(str(choice)) for choice in self.choices or ())
        return self.is_plain and self.is_only("string") and not has_markup


class Parameters:
    """A schema comes from a client, so any part of it may be missing or of the wrong type."""

    def __init__(self, name: str, function: Json) -> None:
        self._name = name
        self._is_strict = bool(function.get("strict"))
        self._root: Json = function.get("parameters") or {"additionalProperties": False}
        self._object = self._target(self._root.get("$ref")) or self._root
        self._references = References(self._root)
        self._is_nested = False

    def within(self, schema: Json) -> "Parameters":
        """Return the parameters of an object that is the value of one."""
        inner = copy.copy(self)
        inner._object = schema
        inner._is_nested = True
        return inner

    def schema_of(self, key: str) -> object:
        properties = self._object.get("properties")
        if isinstance(properties, dict) and key in properties:
            return properties[key]
        return self._object.get("additionalProperties", True)

    def resolved(self, schema: object) -> object:
        """Return the schema that one refers to, if that is all that it does."""
        if isinstance(schema, dict) and keywords_of(schema) == {"$ref"}:
            return self._target(schema["$ref"]) or schema
        return schema

    def type_of(self, schema: object) -> ValueType:
        unread = [schema]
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
            keywords = keywords_of(schema)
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
        properties = self._object.get("properties", {})
        is_valid = isinstance(properties, dict) and (
            isinstance(required, list) and all(isinstance(key, str) for key in required)
        )
        if not is_valid:
            raise self.refusal("are not a valid schema")
        if self._object.get("type", "object") != "object":
            raise self.refusal("should be of type object")
        others = keywords_of(self._object) - OBJECT_KEYWORDS - _ROOT_KEYWORDS
        if self._object is not self._root and not self._is_nested:
            others |= keywords_of(self._root) - {"$ref", "$defs", "definitions", "type"}
        if others and self._is_strict:
            raise self.refusal(
                f"have {quoted(min(others))}, which this model's calls cannot keep to"
            )
        return dict.fromkeys(properties, False) | dict.fromkeys(required, True)

    @property
    def takes_any_key(self) -> bool:
        """A call has only the keys that its schema names, unless it names none."""
        return not self.keys() and self._object.get("additionalProperties") is not False

    def json_rule(self, schema: object) -> str:
        """Return the rule for the JSON of one value."""
        if schema is False:
            raise self.refusal("have a key that can have no value")
        return self._rule(dumped({"allOf": [schema]}, "tools"))

    def value_rule(self, lark: Lark, key: str) -> str:
        """Allow an argument as JSON, or where its type is plain, in Python's three other words."""
        schema = self.schema_of(key)
        kind = self.type_of(schema)
        options = [self.json_rule(schema)]
        if kind.is_plain and "null" in kind.kinds:
            options.append('"None"')
        if kind.is_plain and kind.is_only("boolean") and kind.choices is None:
            options += '"True"', '"False"'
        return lark.rule(" | ".join(options))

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

    def _rule(self, schema: str) -> str:
        """Return the rule for a schema in JSON, whose references point into the tool's schema."""
        whole = self._references.standing_alone(schema)
        return f"%json {whole[:-1]}, {dumped(self._options, 'tools')[1:]}"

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


def keywords_of(schema: Json) -> set[str]:
    """Return the keywords that bear on which values fit."""
    return schema.keys() - _NOTES


def kind_of(value: object) -> str:
    return _KINDS[type(value)]
