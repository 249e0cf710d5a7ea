"""The forms in which models write a tool call. A model's chat template shows which is its own."""

import functools
import re
from dataclasses import dataclass

from lorakeet_core.text.token_bytes import PYTHON_TAG, TOOL_CALL, TOOL_CALL_END


@dataclass(frozen=True)
class Dialect:
    """A call is a JSON object, with the tool's `name` and its arguments."""

    opener: str
    closer: str
    arguments_key: str
    separator: str
    is_opener_optional: bool = False
    """If so, an object at the very start of a reply is a call too."""


HERMES = Dialect(TOOL_CALL, TOOL_CALL_END, "arguments", "\n")
LLAMA = Dialect(PYTHON_TAG, "", "parameters", "; ", is_opener_optional=True)

# As a variable, and not as a word of some system prompt.
_READS_TOOLS = re.compile(r"\btools(?: is | if |\s{0,9}(?:\||[-+]?%\}|-?\}\}))")


@dataclass(frozen=True)
class TemplateTraits:
    knows_tools: bool
    dialect: Dialect | None
    """None if it is one that we cannot read."""
    knows_developer: bool


@functools.lru_cache(maxsize=1024)
def traits_of(template: str) -> TemplateTraits:
    knows_tools = _READS_TOOLS.search(template) is not None
    dialect: Dialect | None = None
    # Some put XML inside Hermes's tags.
    if not knows_tools or (
        TOOL_CALL in template and not re.search("<function=|<arg_key>", template)
    ):
        dialect = HERMES
    elif PYTHON_TAG in template or "ipython" in template:
        dialect = LLAMA
    return TemplateTraits(knows_tools, dialect, bool(re.search("""['"]developer['"]""", template)))
