"""Calls whose arguments are a JSON object: as Hermes, Llama and Mistral write them."""

import json
import re
from dataclasses import dataclass

from lorakeet_core.types import Json
from lorakeet_router.replies.calls.body import (
    SAMPLE_IDS,
    SAMPLE_KEY,
    SAMPLE_TOOL,
    SAMPLE_VALUE,
    CallBody,
    CallWriter,
)
from lorakeet_router.replies.calls.parameters import Parameters
from lorakeet_router.replies.calls.values import ValueReader, whole_value
from lorakeet_router.replies.lark import Lark, literal
from lorakeet_router.replies.scanner import SPACE, Garbled, Steps, words_of

_KEYS = {f'"{key}"': key for key in ("name", "arguments", "type", "id")}
_KEYS['"parameters"'] = "arguments"
# Some of Mistral's models make up an id for each call, which the API replaces.
_CALL_ID = "[CALL_ID]"
_ID = re.compile(r"\w*")
# Some templates write the arguments as Python does, or into a string, though their models do not.
_ARGUMENTS = rf"\{{[^{{}}]{{0,20}}{SAMPLE_KEY}[^{{}}]{{0,20}}{SAMPLE_VALUE}[^{{}}]{{0,20}}\}}"
_AFTER_NAME = re.compile(
    rf"{SAMPLE_TOOL}(?:\[CALL_ID\]\w{{1,64}})?([^{{}}\"']{{0,64}})"
    rf'\{{\s*"{SAMPLE_KEY}":\s?"{SAMPLE_VALUE}"\s*\}}'
)


@dataclass(frozen=True)
class JsonBody(CallBody):
    """`{"name": "unlock", "arguments": {"gate": "north"}}`, with its keys in any order."""

    arguments_key: str = "arguments"
    may_be_answer: bool = False
    """Whether no tag tells a call from an answer in JSON, which may have a `name` too."""

    @property
    def sample(self) -> re.Pattern[str]:
        name = rf'"name":\s?"{SAMPLE_TOOL}"'
        arguments = rf'"{self.arguments_key}":\s?"?{_ARGUMENTS}'
        other = "[^{}]{0,80}?"
        return re.compile(
            rf"\{{{other}(?:{name}{other}{arguments}|{arguments}{other}{name}){other}\}}"
        )

    def read(self, call: CallWriter) -> Steps[None]:
        scanner = call.scanner
        seen: set[str] = set()
        name = ""
        mark = yield from scanner.expect("{")
        while mark != "}":
            yield from scanner.run(SPACE)
            key = _KEYS.get((yield from scanner.sees(*_KEYS)))
            if key is None or key in seen:
                raise Garbled
            seen.add(key)
            yield from scanner.expect(*_KEYS)
            yield from scanner.expect_each(":")
            yield from scanner.run(SPACE)
            if key == "arguments":
                if name and not call.is_open:
                    call.begin(name)
                yield from _read_arguments(call)
            elif key == "name":
                name = yield from _read_string(call)
                if name not in call.functions:
                    raise Garbled
                if "arguments" in seen or not self.may_be_answer:
                    call.begin(name)
            else:
                yield from ValueReader(scanner, lambda _: None).value()
            yield from scanner.run(SPACE)
            mark = yield from scanner.expect(",", "}")
        if not call.is_open:
            call.begin(name)
        call.end()

    def rule(self, lark: Lark, name: str, function: Json) -> str:
        head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
        return f'{literal(head)} {Parameters(name, function).object_rule()} "}}"'

    def rule_beside_json(self, name: str, function: Json) -> str:
        """As `rule`, but lexed as any JSON is, or else no answer could start with `{"`."""
        return Parameters(name, function).object_rule({"name": name}, self.arguments_key)


@dataclass(frozen=True)
class NamedBody(CallBody):
    """`unlock[ARGS]{"gate": "north"}`, or any other markup between the name and the arguments."""

    infix: str

    @classmethod
    def shown_in(cls, turn: str) -> "NamedBody | None":
        found = _AFTER_NAME.search(turn)
        return cls(found[1]) if found and SAMPLE_IDS[0] not in found[1] else None

    @property
    def sample(self) -> re.Pattern[str]:
        return _AFTER_NAME

    def read(self, call: CallWriter) -> Steps[None]:
        scanner = call.scanner
        infix = words_of(self.infix)
        name = yield from scanner.expect(*call.functions)
        yield from scanner.run(SPACE)
        if not (yield from scanner.sees(_CALL_ID, "{", *infix[:1])):
            raise Garbled
        call.begin(name)
        if (yield from scanner.accept(_CALL_ID)):
            yield from scanner.run(_ID)
        if (yield from scanner.peek()) != "{":
            yield from scanner.expect_each(infix)
        yield from read_object(call)

    def rule(self, lark: Lark, name: str, function: Json) -> str:
        arguments = Parameters(name, function).object_rule()
        return f"{literal(name)} {lark.spell(self.infix)} {arguments}"


def read_object(call: CallWriter) -> Steps[None]:
    """Read the arguments of a call that has begun, and end it."""
    yield from call.scanner.expect_each("{")
    yield from ValueReader(call.scanner, call.write).items("}")
    call.end()


def _read_arguments(call: CallWriter) -> Steps[None]:
    if (yield from call.scanner.accept("{")):
        yield from ValueReader(call.scanner, call.write).items("}")
        return
    # Some models write the JSON into a string.
    arguments = whole_value((yield from _read_string(call)), is_python=False)
    if not arguments or arguments[0] != "{":
        raise Garbled
    call.write(arguments[1:-1])


def _read_string(call: CallWriter) -> Steps[str]:
    pieces: list[str] = []
    yield from ValueReader(call.scanner, pieces.append).string()
    text: str = json.loads("".join(pieces))
    return text
