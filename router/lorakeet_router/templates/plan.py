"""Turns a chat into what its template is given, and what the template wrote into the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from lorakeet_core.types import Json
from lorakeet_router.templates.in_words import all_in_words, with_tools_in_words
from lorakeet_router.templates.rewrites import Rewrite
from lorakeet_router.templates.style import Style, with_styled_content

# The space shows whether the template trims a message.
_END = "WHERE_THE_REPLY_GOES_ON "


@dataclass(frozen=True)
class Plan:
    style: Style
    rewrites: tuple[Rewrite, ...] = ()

    def apply(
        self, turns: Sequence[Json], tools: Sequence[Json] | None
    ) -> tuple[list[Json], Sequence[Json] | None]:
        if tools and all_in_words in self.rewrites:
            turns = with_tools_in_words(turns, tools)
            tools = None
        for rewrite in self.rewrites:
            turns = list(rewrite(turns))
        return [with_styled_content(turn, self.style) for turn in turns], tools


def with_end_marked(turns: Sequence[Json]) -> list[Json]:
    """Mark where the last message's text ends, for `continue_final_message`."""
    content = turns[-1]["content"] or ""
    if isinstance(content, str):
        content += _END
    else:
        content = [*content[:-1], content[-1] | {"text": content[-1]["text"] + _END}]
    return [*turns[:-1], turns[-1] | {"content": content}]


def up_to_mark(text: str) -> str | None:
    """Return what comes before the mark, or None if the template left the mark out."""
    before, mark, after = text.rpartition(_END.rstrip())
    if not mark:
        return None
    return before if after.startswith(" ") else before.rstrip()
