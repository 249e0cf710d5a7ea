"""The stream of events that every API encodes: the parts of a choice, as they become certain."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Literal, NamedTuple

import msgspec

from lorakeet_core.protocol.generate import Logprobs

PartKind = Literal["text", "reasoning", "call", "arguments"]
Finish = Literal["stop", "length", "tool_calls"]


class Part(NamedTuple):
    """A piece of a choice. Its text is never empty.

    A `call` has a tool's whole name. The `arguments` that follow it add up to a JSON object, or to
    the start of one if the call was cut off or garbled. Any other part ends the call.
    """

    kind: PartKind
    text: str


@dataclass(slots=True)
class TokenLogprobs:
    token: int
    logprobs: Logprobs
    offset: int
    """The token's text starts at this character of the reply."""


class ChoiceDelta(msgspec.Struct):
    """The part of a choice that has just become certain, or a whole choice."""

    parts: list[Part]
    finish: Finish | None = None
    tokens: Sequence[int] = ()
    """Every token that was read for this delta, with the one that ended the reply."""
    logprobs: Sequence[TokenLogprobs] | None = None
    stop_reason: str | int | None = None
    """The stop string or stop token that ended the reply, if one did."""


def joined(deltas: Sequence[ChoiceDelta]) -> ChoiceDelta:
    """Return the whole choice, in which no two neighbours but calls are of one kind."""
    parts: list[Part] = []
    for kind, run in groupby([part for delta in deltas for part in delta.parts], itemgetter(0)):
        texts = [part.text for part in run]
        parts += [Part(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
    last = deltas[-1]
    tokens = [token for delta in deltas for token in delta.tokens]
    whole = ChoiceDelta(parts, last.finish, tokens, None, last.stop_reason)
    if last.logprobs is not None:
        whole.logprobs = [each for delta in deltas for each in delta.logprobs or ()]
    return whole
