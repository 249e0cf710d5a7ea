"""What a request asks of its reply's text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lorakeet_core.types import Json


@dataclass(slots=True)
class TextOptions:
    stops: Sequence[str] = ()
    min_tokens: int = 0
    """Stop strings count only after this many tokens."""
    skip_special_tokens: bool = True
    includes_stop: bool = False
    """Whether the text keeps the stop string or token that ended it, as in vLLM."""
    scores_every_token: bool = False
    """Whether end tokens and stop strings have log-probabilities too."""


@dataclass(frozen=True)
class Constraint:
    """The shape that an answer must have."""

    kind: Literal["json", "choice", "regex", "grammar"]
    value: Json | Sequence[str] | str
    """A JSON schema, the texts to choose from, a regular expression, or a Lark or GBNF grammar."""
    param: str
    """The field of the request that an error names."""


@dataclass(frozen=True)
class ToolSet:
    """The tools that one reply may call, and whether it must."""

    functions: dict[str, Json]
    is_required: bool
    allows_several: bool

    @property
    def is_strict(self) -> bool:
        return any(function.get("strict") for function in self.functions.values())
