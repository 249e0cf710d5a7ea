"""Calls in the XML of Qwen3-Coder and GLM. A value is bare text, so the schema gives its type."""

import re
from dataclasses import dataclass

from lorakeet_core.errors import quoted
from lorakeet_core.text.vocabulary import TOOL_CALL_END
from lorakeet_core.types import Json
from lorakeet_router.replies.calls.body import (
    SAMPLE_KEY,
    SAMPLE_TOOL,
    SAMPLE_VALUE,
    CallBody,
    CallWriter,
)
from lorakeet_router.replies.calls.parameters import MARKUP, Parameters, ValueType
from lorakeet_router.replies.calls.values import ValueReader, escaped, whole_value
from lorakeet_router.replies.lark import Lark, literal
from lorakeet_router.replies.scanner import SPACE, Garbled, Steps, words_of

_NULLS = ("null", "None")
_KIND_BY_START = {'"': "string", "{": "object", "[": "array", "n": "null"}
_KIND_BY_START |= dict.fromkeys("tf", "boolean")


@dataclass(frozen=True)
class XmlBody(CallBody):
    before_name: str
    after_name: str
    before_key: str
    after_key: str
    after_value: str
    end: str
    padding: str = ""
    """This stands on both sides of a value, and is no part of it."""

    @property
    def sample(self) -> re.Pattern[str]:
        call = self.before_name + SAMPLE_TOOL + self.after_name + self.before_key + SAMPLE_KEY
        head = re.escape(call + self.after_key)
        return re.compile(rf"{head}\n?{SAMPLE_VALUE}\n?{re.escape(self.after_value + self.end)}")

    def read(self, call: CallWriter) -> Steps[None]:
        scanner = call.scanner
        before_key = self.before_key.strip()
        after_key = words_of(self.after_key)
        end = self.end.strip()
        yield from scanner.expect_each(words_of(self.before_name))
        name = yield from scanner.expect(*call.functions)
        yield from scanner.expect_each(self.after_name)
        yield from scanner.run(SPACE)
        if not self.after_name and not (yield from scanner.sees(before_key, end)):
            raise Garbled  # The tool's name was only the start of a longer word.
        call.begin(name)
        parameters = Parameters(name, call.functions[name])
        while (yield from scanner.expect(before_key, end)) != end:
            key = yield from scanner.until(after_key[0], "\n")
            yield from scanner.expect_each(after_key)
            call.write_key(key)
            yield from scanner.accept(self.padding)
            yield from self._read_value(call, parameters.type_of(parameters.schema_of(key)))
            yield from scanner.expect_each([self.after_value])
            yield from scanner.run(SPACE)
        call.end()

    def _read_value(self, call: CallWriter, kind: ValueType) -> Steps[None]:
        scanner = call.scanner
        ends = self.padding + self.after_value, self.after_value
        if call.is_bound and not kind.is_bare_text:
            yield from ValueReader(scanner, call.write, is_python=True).value()
        elif kind.is_only("string"):
            nulls = [null + end for null in _NULLS for end in ends if "null" in kind.kinds]
            if (yield from scanner.sees(*nulls)):
                yield from scanner.expect(*_NULLS)
                call.write("null")
                return
            call.write('"')
            if (yield from scanner.copy_until(ends, lambda text: call.write(escaped(text)))):
                call.write('"')
        elif "string" not in kind.kinds and (yield from scanner.sees("{", "[")):
            yield from ValueReader(scanner, call.write, is_python=True).value()
        else:
            text = yield from scanner.until(*ends)
            call.write(_guessed(text, kind))

    def rule(self, lark: Lark, name: str, function: Json) -> str:
        parameters = Parameters(name, function)
        before_key = lark.spell(self.before_key)
        after_key = lark.spell(self.after_key + self.padding)
        after_value = lark.spell(self.padding + self.after_value)
        any_text = lark.text_until(self.after_value)

        def value_of(key: str) -> str:
            kind = parameters.type_of(parameters.schema_of(key))
            if not kind.is_bare_text:
                return f"{parameters.value_rule(lark, key)} {after_value}"
            if kind.choices is None:
                return any_text
            choices = [*kind.choices, *(_NULLS if "null" in kind.kinds else ())]
            return f"{lark.choice(choices)} {after_value}"

        items = []
        for key, is_required in parameters.keys().items():
            if MARKUP.search(key):
                raise parameters.refusal(f"have {quoted(key)}, which cannot be a key in XML")
            item = lark.rule(f"{before_key} {literal(key)} {after_key} {value_of(key)}")
            items.append(item if is_required else f"{item}?")
        if parameters.takes_any_key:
            items.append(f"({before_key} /[A-Za-z0-9_.-]+/ {after_key} {value_of('')})*")
        head = f"{lark.spell(self.before_name)} {literal(name)} {lark.spell(self.after_name)}"
        return " ".join([head, *items, lark.spell(self.end)])


def _guessed(text: str, kind: ValueType) -> str:
    """Return the JSON for a value that is a string unless it spells something that is allowed."""
    value = whole_value(text, is_python="string" not in kind.kinds or text.isalpha())
    if value and (
        "string" not in kind.kinds or _KIND_BY_START.get(value[0], "number") in kind.kinds
    ):
        return value
    return f'"{escaped(text)}"'


XML_BODIES = (
    XmlBody("<function=", ">", "\n<parameter=", ">", "</parameter>", "\n</function>", "\n"),
    *(
        XmlBody(
            "",
            "",
            f"{gap}<arg_key>",
            f"</arg_key>{gap}<arg_value>",
            "</arg_value>",
            gap + TOOL_CALL_END,
        )
        for gap in ("\n", "")
    ),
)
