"""Gemma 4's calls, which are JSON but for bare keys, and strings that a tag quotes unescaped."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property

from lorakeet_core.types import Json
from lorakeet_router.replies.calls.body import (
    SAMPLE_KEY,
    SAMPLE_TOOL,
    SAMPLE_VALUE,
    CallBody,
    CallWriter,
)
from lorakeet_router.replies.calls.parameters import OBJECT_KEYWORDS, Parameters, keywords_of
from lorakeet_router.replies.calls.values import ValueReader, escaped
from lorakeet_router.replies.lark import Lark, literal
from lorakeet_router.replies.scanner import Garbled, Steps

QUOTE = '<|"|>'
_SAMPLE = re.compile(re.escape(f"{SAMPLE_TOOL}{{{SAMPLE_KEY}:{QUOTE}{SAMPLE_VALUE}{QUOTE}}}"))
_KEY = re.compile(r"""[^:,{}\[\]<"']*""")
_BARE_KEY = re.compile(r"[\w.$@-]+")
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
_MOST_ITEMS = 10_000
# Below this depth a grammar asks for JSON, which ends a schema that refers to itself.
_DEEPEST = 8


@dataclass(frozen=True)
class GemmaBody(CallBody):
    """`unlock{gate:<|"|>north<|"|>}`"""

    @property
    def sample(self) -> re.Pattern[str]:
        return _SAMPLE

    def read(self, call: CallWriter) -> Steps[None]:
        name = yield from call.scanner.expect(*call.functions)
        yield from call.scanner.expect("{")
        call.begin(name)
        # Some of its templates write null as Python does.
        yield from _GemmaReader(call.scanner, call.write, is_python=True).items("}")
        call.end()

    def rule(self, lark: Lark, name: str, function: Json) -> str:
        return f"{literal(name)} {_Rules(lark).object_rule(Parameters(name, function), 0)}"


class _GemmaReader(ValueReader):
    def value(self, depth: int = 0) -> Steps[None]:
        if (yield from self.scanner.sees(QUOTE)):
            yield from self.string()
        else:
            yield from super().value(depth)

    def key(self) -> Steps[None]:
        if (yield from self.scanner.sees(QUOTE, '"', "'")):
            yield from self.string()
        elif key := (yield from self.scanner.run(_KEY)).rstrip():
            self.write(f'"{escaped(key)}"')
        else:
            raise Garbled

    def string(self) -> Steps[None]:
        if not (yield from self.scanner.accept(QUOTE)):
            yield from super().string()
            return
        self.write('"')
        yield from self.scanner.copy_until([QUOTE], self.write_escaped)
        yield from self.scanner.expect(QUOTE)
        self.write('"')


@dataclass
class _Rules:
    """A value whose schema asks for more than a shape is JSON, which llguidance can keep to."""

    lark: Lark
    _known: dict[tuple[int, int], str] = field(default_factory=dict)

    def object_rule(self, parameters: Parameters, depth: int) -> str:
        keys = parameters.keys()
        items = []
        for key in sorted(keys, key=str.lower):  # The template sorts them, so the model does.
            spelled = key if _BARE_KEY.fullmatch(key) else json.dumps(key)
            value = self._value_rule(parameters, parameters.schema_of(key), depth)
            items.append((f"{literal(spelled + ':')} {value}", keys[key]))
        listed = self.lark.listed(items, ",")
        if parameters.takes_any_key:
            value = self._value_rule(parameters, parameters.schema_of(""), depth)
            listed = self.lark.repeated(f"/[A-Za-z0-9_.-]+:/ {value}", ",")
        return f'"{{" {listed} "}}"'

    def _value_rule(self, parameters: Parameters, schema: object, depth: int) -> str:
        schema = parameters.resolved(schema)
        key = id(schema), depth  # Many references may lead to one schema.
        if key not in self._known:
            self._known[key] = self.lark.rule(self._expression(parameters, schema, depth + 1))
        return self._known[key]

    def _expression(self, parameters: Parameters, schema: object, depth: int) -> str:
        lark = self.lark
        kind = parameters.type_of(schema)
        if kind.is_bare_text:
            quote = lark.spell(QUOTE)
            text = self._text if kind.choices is None else f"{lark.choice(kind.choices)} {quote}"
            return f"{quote} {text}" + (' | "null"' if "null" in kind.kinds else "")
        if isinstance(schema, dict) and depth < _DEEPEST:
            keywords = keywords_of(schema)
            if keywords == {"anyOf"} and isinstance(schema["anyOf"], list) and schema["anyOf"]:
                return " | ".join(self._value_rule(parameters, s, depth) for s in schema["anyOf"])
            if keywords <= _ARRAY_KEYWORDS and schema.get("type") == "array" and _is_sized(schema):
                item = self._value_rule(parameters, schema.get("items", True), depth)
                items = lark.repeated(item, ",", schema.get("minItems", 0), schema.get("maxItems"))
                return f'"[" {items} "]"'
            if keywords <= OBJECT_KEYWORDS and schema.get("type") == "object":
                return self.object_rule(parameters.within(schema), depth)
        return parameters.json_rule(schema)

    @cached_property
    def _text(self) -> str:
        return self.lark.text_until(QUOTE)


def _is_sized(array: Json) -> bool:
    """Return whether an array may have items, and any bounds on their number make sense."""
    least = array.get("minItems", 0)
    most = array.get("maxItems", _MOST_ITEMS)
    are_counts = type(least) is type(most) is int and 0 <= least <= most <= _MOST_ITEMS
    return are_counts and most > 0 and array.get("items") is not False
