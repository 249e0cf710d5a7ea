"""gpt-oss's Harmony, in which a reply is a run of messages, each with a header and a channel."""

import re
from dataclasses import dataclass

from lorakeet_core.types import Json
from lorakeet_router.replies.calls.parameters import Parameters
from lorakeet_router.replies.lark import Lark, literal
from lorakeet_router.replies.scanner import Scanner, Steps
from lorakeet_router.replies.thoughts import Stage, ThoughtTags

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
FINAL = f"{CHANNEL}final{MESSAGE}"
RECIPIENT = "to=functions."
HEADER_STARTS = (START, CHANNEL, CONSTRAIN, "to=")
MESSAGE_ENDS = (END, "<|return|>", "<|call|>", START)
ANALYSIS = ThoughtTags(f"{CHANNEL}analysis{MESSAGE}", END)

_NEXT = f"{START}assistant"
_HEADER_WORDS = re.compile(r"(?:\s|<\|\w+\|>|assistant|to=\S*|analysis|commentary|final|json)*+")


@dataclass(frozen=True)
class Header:
    is_thought: bool
    addressee: str
    """This is what follows `to=functions.`, which starts with the name of a tool."""

    def calls(self, name: str) -> bool:
        rest = self.addressee.removeprefix(name)
        return rest != self.addressee and rest[:1] in ("", " ", "<")


def read_header(scanner: Scanner) -> Steps[Header | None]:
    """Read a header. If it never ends, show any sentence that it ran into, and return None."""
    yield from scanner.accept(START)
    text = yield from scanner.until(MESSAGE, *MESSAGE_ENDS)
    is_whole = yield from scanner.accept(MESSAGE)
    scanner.discard()
    is_thought = text.partition(CHANNEL)[2].lstrip().startswith("analysis")
    if is_whole:
        return Header(is_thought, text.partition(RECIPIENT)[2])
    if " " in (rest := _HEADER_WORDS.sub("", text, count=1)):
        scanner.emit("reasoning" if is_thought else "text", rest)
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
    body = lark.free_text(dict.fromkeys(MESSAGE_ENDS) | {END: lark.spell(_NEXT)}, may_end=False)
    if stage == "answer":  # A call must follow the message that the prompt has begun.
        return f"{lark.spell(END + _NEXT)} {last}"
    if is_free:  # The model may tell the user what it is about to call.
        last = f"({lark.spell(f'{CHANNEL}commentary{MESSAGE}')} {body})? {last}"
    thought = f"({lark.spell(ANALYSIS.opener)} {body})?" if stage == "start" else body
    return f"{thought} {last}"


def _header_end(lark: Lark) -> str:
    return lark.rule(f'(" "? {lark.spell(CONSTRAIN)} "json" | " " "json")? {lark.spell(MESSAGE)}')
