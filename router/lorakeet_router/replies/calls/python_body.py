"""Calls in Python's syntax, as Llama 4 and LFM write them: `unlock(gate="north")`."""

import re
from dataclasses import dataclass

from lorakeet_core.errors import quoted
from lorakeet_core.types import Json
from lorakeet_router.replies.calls.body import (
    SAMPLE_KEY,
    SAMPLE_TOOL,
    SAMPLE_VALUE,
    CallBody,
    CallWriter,
)
from lorakeet_router.replies.calls.parameters import Parameters
from lorakeet_router.replies.calls.values import ValueReader
from lorakeet_router.replies.lark import Lark, literal
from lorakeet_router.replies.scanner import SPACE, Garbled, Steps

_KEY = re.compile(r"""[^\s=(),"']*""")
# Several real templates leave out the quotes, or add stray characters.
_SAMPLE = re.compile(
    rf"{SAMPLE_TOOL}\([\s,]*{SAMPLE_KEY} ?=[^()]{{0,4}}{SAMPLE_VALUE}[^()]{{0,24}}\)"
)


@dataclass(frozen=True)
class PythonBody(CallBody):
    @property
    def sample(self) -> re.Pattern[str]:
        return _SAMPLE

    def read(self, call: CallWriter) -> Steps[None]:
        scanner = call.scanner
        name = yield from scanner.expect(*call.functions)
        yield from scanner.expect("(")
        call.begin(name)
        yield from scanner.run(SPACE)
        while not (yield from scanner.accept(")")):
            if not (key := (yield from scanner.run(_KEY))):
                raise Garbled
            yield from scanner.expect_each("=")
            call.write_key(key)
            yield from scanner.run(SPACE)
            yield from ValueReader(scanner, call.write, is_python=True).value()
            yield from scanner.run(SPACE)
            if (yield from scanner.peek()) != ")":
                yield from scanner.expect(",")
                yield from scanner.run(SPACE)
        call.end()

    def rule(self, lark: Lark, name: str, function: Json) -> str:
        parameters = Parameters(name, function)
        items = []
        for key, is_required in parameters.keys().items():
            if not key or not _KEY.fullmatch(key):
                raise parameters.refusal(f"have {quoted(key)}, which cannot be a keyword in Python")
            items.append((f"{literal(key + '=')} {parameters.value_rule(lark, key)}", is_required))
        listed = lark.listed(items, ", ")
        if parameters.takes_any_key:
            value = parameters.value_rule(lark, "")
            listed = lark.repeated(f"/[A-Za-z_][A-Za-z0-9_]*=/ {value}", ", ")
        return f'{literal(name + "(")} {listed} ")"'
