"""gpt-oss's Harmony, in which a reply is a run of messages, each with a header and a channel."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from lorakeet_core.types import Json
from lorakeet_router.replies.calls.parameters import Parameters
from lorakeet_router.replies.lark import Lark, literal
from lorakeet_router.replies.scanner import SPACE, Scanner, Steps
from lorakeet_router.replies.thoughts import Stage, ThoughtTags

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
FINAL = f"{CHANNEL}final{MESSAGE}"
RECIPIENT = "to=functions."
MESSAGE_ENDS = (END, "<|return|>", "<|call|>", START)
ANALYSIS = ThoughtTags(f"{CHANNEL}analysis{MESSAGE}", END)

_HEADER_STARTS = (START, CHANNEL, CONSTRAIN, "to=")
_NEXT = f"{START}assistant"
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)} ?(\w+)")
_HEADER_WORDS = re.compile(r"(?:\s|<\|\w+\|>|assistant|to=\S*|analysis|commentary|final|json)*+")


@dataclass(frozen=True)
class Header:
    channel: str
    addressee: str = ""
    """This is what follows `to=functions.`, which starts with the name of a tool."""

    def tool_of(self, names: Iterable[str]) -> str:
        """Return the one of `names` that the message calls, if any."""
        heads = (f"{self.addressee} ", self.addressee.replace("<", " <"))
        called = (name for name in names if any(head.startswith(f"{name} ") for head in heads))
        return max(called, key=len, default="") if self.addressee else ""


OPEN_HEADERS = {"thought": Header("analysis"), "answer": Header("final")}
"""The header of the message that a prompt ends in, at each stage where it does."""


def read_header(scanner: Scanner) -> Steps[Header | None]:
    """Read up to the next message's text, and return None if the reply ends first."""
    while True:
        yield from scanner.run(SPACE)
        if (yield from scanner.sees(*_HEADER_STARTS)):
            yield from scanner.accept(START)
            text = yield from scanner.until(MESSAGE, *MESSAGE_ENDS)
            is_whole = yield from scanner.accept(MESSAGE)
            scanner.discard()
            channel = found[1] if (found := _CHANNEL.search(text)) else ""
            if is_whole:
                return Header(channel, text.partition(RECIPIENT)[2])
            # The header was cut off, or it ran into a sentence that should not be lost.
            if " " in (rest := _HEADER_WORDS.sub("", text, count=1)):
                scanner.emit("reasoning" if channel == "analysis" else "text", rest)
        elif (yield from scanner.accept(*MESSAGE_ENDS)):
            scanner.discard()
        elif (yield from scanner.peek()):
            return Header("")  # The model has written no header.
        else:
            scanner.discard()
            return None


def call_rule(lark: Lark, name: str, function: Json) -> str:
    """Allow the tool's name after the channel, as models put it, or before, as templates do."""
    recipient = literal(f" {RECIPIENT}{name}")
    channel = lark.spell(f"{CHANNEL}commentary")
    arguments = Parameters(name, function).object_rule()
    return f"({channel} {recipient} | {recipient} {channel}) {_header_end(lark)} {arguments}"


def reply_rule(lark: Lark, stage: Stage, answer: str, calls: str, is_free: bool) -> str:
    """Return the expression for a reply that ends with the final `answer` or with `calls`."""
    if stage == "answer" and answer:
        return answer
    final = f"{lark.spell(CHANNEL + 'final')} {_header_end(lark)} {answer}" if answer else ""
    last = f"({' | '.join(filter(None, (final, calls)))})"
    body = f"{lark.text_until(END)} {lark.spell(_NEXT)}"
    if stage == "answer":  # A call must follow the message that the prompt has begun.
        return f"{lark.spell(END + _NEXT)} {last}"
    if is_free:  # The model may tell the user what it is about to call.
        last = f"({lark.spell(f'{CHANNEL}commentary{MESSAGE}')} {body})? {last}"
    thought = f"({lark.spell(ANALYSIS.opener)} {body})?" if stage == "start" else body
    return f"{thought} {last}"


def _header_end(lark: Lark) -> str:
    return lark.rule(f'(" "? {lark.spell(CONSTRAIN)} "json" | " " "json")? {lark.spell(MESSAGE)}')
