"""What `templates` still guesses from a template's source."""

import functools
import re
from dataclasses import dataclass

LLAMA = "llama"
_READS_TOOLS = re.compile(r"\btools(?: is | if |\s{0,9}(?:\||[-+]?%\}|-?\}\}))")


@dataclass(frozen=True)
class TemplateTraits:
    knows_tools: bool
    syntax: str | None
    knows_developer: bool


@functools.lru_cache(maxsize=1024)
def traits_of(template: str) -> TemplateTraits:
    knows_developer = bool(re.search("""['"]developer['"]""", template))
    syntax = LLAMA if "ipython" in template else None
    return TemplateTraits(bool(_READS_TOOLS.search(template)), syntax, knows_developer)
