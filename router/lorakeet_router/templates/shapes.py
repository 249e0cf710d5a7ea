"""The shape of a chat: a letter for each message, which says what kind of message it is.

What a template does with a message depends on its kind and place. So one trial of a shape
stands for every chat that has it.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from lorakeet_core.types import Json


class Kind(NamedTuple):
    role: str
    calls: int = 0
    """Two stands for any number above one."""
    has_text: bool = True
    has_reasoning: bool = False


KINDS = {
    "s": Kind("system"),
    "d": Kind("developer"),
    "u": Kind("user"),
    "t": Kind("tool"),
    "a": Kind("assistant"),
    "c": Kind("assistant", 1, has_text=False),
    "e": Kind("assistant", 1),
    "m": Kind("assistant", 2, has_text=False),
    "n": Kind("assistant", 2),
}
# A capital is the same kind of assistant's message, with reasoning.
KINDS |= {letter.upper(): KINDS[letter]._replace(has_reasoning=True) for letter in "acemn"}
_LETTERS: dict[tuple[object, ...], str] = {kind: letter for letter, kind in KINDS.items()}
_PLAIN_LETTERS = {"system": "s", "user": "u", "assistant": "a"}
_LONGEST_CACHED = 256


def plain_shape(messages: Sequence[Json]) -> str | None:
    """Return the shape of a chat that has only the three usual roles and texts, or else None."""
    try:
        letters = [
            _PLAIN_LETTERS[m["role"]] for m in messages if len(m) == 2 and type(m["content"]) is str
        ]
    except KeyError:
        return None
    return "".join(letters) if len(letters) == len(messages) else None


def shape_of(messages: Sequence[Json]) -> str:
    return "".join(map(_letter, messages))


def _letter(message: Json) -> str:
    if (role := message["role"]) != "assistant":
        return _LETTERS[role, 0, True, False]
    calls = min(len(message.get("tool_calls", ())), 2)
    has_text = not calls or bool(message["content"])
    return _LETTERS[role, calls, has_text, "reasoning" in message]


def abridged(shape: str) -> tuple[str, Sequence[int]]:
    """Return a shape without its repeats, and where in `shape` each of its letters is."""
    return _cached(shape) if len(shape) <= _LONGEST_CACHED else _abridge(shape)


def _abridge(shape: str) -> tuple[str, Sequence[int]]:
    """Cut out each stretch that leads back to a kind by pairs of neighbours that came before.

    The result has a bounded length. Many templates treat what follows the last user's message
    differently, so pairs count as new again from there.
    """
    last_question = shape.rfind("u")
    letters = ""
    places: list[int] = []
    pairs: set[str] = set()
    fixed = 0
    for place, letter in enumerate(shape):
        if place == last_question:
            pairs.clear()
        if (pair := letters[-1:] + letter) not in pairs:
            pairs.add(pair)
            fixed = len(letters)
        elif (earlier := letters.find(letter, fixed)) >= 0:
            letters = letters[: earlier + 1]
            del places[earlier + 1 :]
            continue
        letters += letter
        places.append(place)
    return letters, places


_cached = functools.lru_cache(maxsize=1024)(_abridge)
