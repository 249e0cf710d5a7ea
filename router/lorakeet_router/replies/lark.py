"""Builds a grammar in llguidance's dialect of Lark, out of texts that cannot break out of it."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby

from lorakeet_core.errors import BadSchema
from lorakeet_core.types import Json
from lorakeet_router.replies.scanner import TAG

# This allows indentation. With no bound, a confused model writes spaces to the end of its context.
WHITESPACE = r"\x20|\n[\x20\t]{0,24}"
MAX_RULES = 8192
MAX_CHARACTERS = 8 * 1024**2
# Forcing would pick each token of a fixed text for the model, by a tokenizer that it is not given.
_OPTIONS = '%llguidance {"no_forcing": true}'
ANY_SPACE = r"/[ \t\r\n]+/"
_ANY = "/(?s:.*)/"
_SPACES = re.compile(r"(\s)")
_TAGS = re.compile(f"({TAG})")


class Lark:
    """To llguidance a special token is no text, so a tag is allowed both spelled out and by id."""

    def __init__(
        self, added: Mapping[str, int], end_tokens: Collection[int], tags: Iterable[int]
    ) -> None:
        """`added` has the ids of added tokens. Free text may also hold the tokens in `tags`."""
        self._added = added
        self._end_tokens = end_tokens
        self._tags = set(tags).difference(end_tokens)
        self._lines = [_OPTIONS]
        self._names: dict[tuple[str, str, str], str] = {}
        self._size = 0

    def text(self, start: str) -> str:
        return "\n".join([*self._lines, f"start: {start}"])

    def rule(self, body: str, stem: str = "rule", options: str = "") -> str:
        """Add a rule, or a terminal if `stem` is in capitals, and return its name."""
        self._size += len(body)
        if self._size > MAX_CHARACTERS or len(self._lines) > MAX_RULES:
            raise BadSchema("the tools have too many parameters to be enforced", param="tools")
        key = body, stem, options
        if key not in self._names:
            self._names[key] = f"{stem}{len(self._lines)}"
            self._lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]

    def spell(self, markup: str) -> str:
        """Return the expression for a template's markup, whose tags may be tokens."""
        # The lexer never goes back, so markups that start with the same space share a terminal.
        pieces = [piece for word in _SPACES.split(markup) for piece in self._pieces(word)]
        return " ".join(self._either(literal(piece), piece) for piece in pieces)

    def opening(self, markup: str, lead: str = "") -> str:
        """As `spell`, but text that starts so can be nothing else. `lead` may come before it."""
        first, *rest = self._pieces(markup)
        space = f"{lead}? " if lead else ""
        spelled = self.rule(space + literal(first), options="[lazy]")
        return " ".join([self._either(spelled, first, space), *map(self.spell, rest)])

    def choice(self, texts: Iterable[str]) -> str:
        """As one terminal, a text that is the start of another cannot mislead the lexer."""
        return self.rule(" | ".join(map(literal, texts)), "CHOICE")

    def listed(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Return the rule for items in their order. Each comes with whether it must be there."""
        # From the last item back, these allow the items so far: as the first, and after others.
        first = ""
        later = ""
        for item, is_required in reversed(items):
            first = self.rule(f"{item} {later}" if is_required else f"{item} {later} | {first}")
            later = self.rule(f"({literal(separator)} {item}){'' if is_required else '?'} {later}")
        return first

    def repeated(self, item: str, separator: str, least: int = 0, most: int | None = None) -> str:
        """Return the expression for from `least` to `most` items, where `most` is at least one."""
        counts = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = f"({literal(separator)} {item}){counts}" if most != 1 else ""
        return f"({item} {more}){'' if least else '?'}"

    def text_until(self, marker: str) -> str:
        """Return the rule for any text, up to and with `marker`."""
        return self.free_text({marker: ""}, may_end=False)

    def free_text(
        self,
        endings: Mapping[str, str],
        *,
        may_end: bool = True,
        banned: Iterable[str] = (),
        bad_start: str = "",
    ) -> str:
        """Return the rule for any text, in which each marker of `endings` leads to its expression.

        The text has no token of the markup in `banned`, and does not start with `bad_start`.
        """
        shape = f"{_ANY} & ~({ANY_SPACE}? {literal(bad_start)} {_ANY})" if bad_start else _ANY
        text = self.rule(shape, "TEXT")
        ends = [text] if may_end else []
        taken = [piece for markup in banned for piece in self._pieces(markup)]
        for marker, following in endings.items():
            first, *rest = self._pieces(marker)
            taken.append(first)
            # A lazy terminal ends as soon as it matches, and so does the text that it rivals.
            spelled = self.rule(f"{text} {literal(first)}", options="[lazy]")
            reached = self._either(spelled, first, f"{text} ")
            ends.append(" ".join([reached, *map(self.spell, rest), following]))
        others = self._tags.difference(map(self._added.get, taken))
        before = f"({text} <[{_ranges(others)}]>)* " if others else ""
        return self.rule(f"{before}({' | '.join(ends)})")

    def _pieces(self, markup: str) -> list[str]:
        return [markup] if markup in self._added else list(filter(None, _TAGS.split(markup)))

    def _either(self, spelled: str, piece: str, before_token: str = "") -> str:
        token = self._added.get(piece)
        if token is None or token in self._end_tokens:  # An end token would cut the reply short.
            return spelled
        return f"({spelled} | {before_token}<[{token}]>)"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    """Return a regular expression as a terminal, which its slashes and line breaks cannot end."""
    if not pattern:
        return '""'
    # Escaped backslashes are set aside first, so that each one left escapes what follows it.
    pattern = pattern.replace("\\\\", r"\x5c")
    if pattern.endswith("\\"):
        raise ValueError("the regular expression ends in a backslash")
    for character, escape in (("/", r"\x2f"), ("\n", r"\n"), ("\r", r"\r")):
        pattern = pattern.replace("\\" + character, character).replace(character, escape)
    return f"/{pattern}/"


def dumped(schema: object, param: str) -> str:
    try:
        return json.dumps(schema, allow_nan=False)
    except ValueError:
        raise BadSchema("the schema has a number that is too large", param=param) from None


def json_options(*, lenient: bool) -> Json:
    """If `lenient`, the keywords of a schema that cannot be enforced are ignored."""
    return {"x-guidance": {"whitespace_pattern": WHITESPACE, "lenient": lenient}}


def _ranges(tokens: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(tokens)), lambda pair: pair[1] - pair[0])
    return ",".join(f"{run[0][1]}-{run[-1][1]}" for run in (list(run) for _, run in runs))
