"""What all forms of a call have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping

from lorakeet_core.types import Json
from lorakeet_router.replies.calls.values import escaped
from lorakeet_router.replies.lark import Lark
from lorakeet_router.replies.scanner import Garbled, Scanner, Steps

# These make up the call that a template is asked to render.
SAMPLE_TOOL = "unlock_lorakeet_gate"
SAMPLE_KEY = "gate"
SAMPLE_VALUE = "north"
SAMPLE_IDS = ("lorakeet1", "lorakeet2")


class CallWriter:
    """Emits a reply's calls. Only `end` closes the arguments, so no client runs half a call."""

    def __init__(self, scanner: Scanner, functions: Mapping[str, Json], is_bound: bool) -> None:
        self.scanner = scanner
        self.functions = functions
        self.is_bound = is_bound
        """Whether the reply keeps to a grammar."""
        self.begun = 0
        self.ended = 0
        self.is_open = False
        self._early: list[str] = []
        self._has_keys = False

    def begin(self, name: str) -> None:
        """Commit to a call. Some clients take empty arguments for `{}`, so they open at once."""
        if name not in self.functions:
            raise Garbled
        self.begun += 1
        self.is_open = True
        self._has_keys = False
        self.scanner.emit("call", name)
        self.scanner.emit("arguments", "{" + "".join(self._early))
        self._early = []

    def write(self, text: str) -> None:
        if self.is_open:
            self.scanner.emit("arguments", text)
        else:
            self._early.append(text)

    def write_key(self, key: str) -> None:
        self.write(f'{", " if self._has_keys else ""}"{escaped(key)}": ')
        self._has_keys = True

    def end(self) -> None:
        self.write("}")
        self.scanner.discard()
        self.ended += 1
        self.is_open = False

    def give_up(self) -> None:
        """Leave the call unfinished, or show it as text if it has not begun."""
        scanner = self.scanner
        if not self.is_open:
            scanner.show("text")
        elif scanner.is_over:
            scanner.skip_all()  # The reply was cut in the middle of some markup.
        else:
            scanner.discard()
        self.is_open = False
        self._early = []


class CallBody(ABC):
    """How one call's name and arguments are written, without the tags around them."""

    @property
    @abstractmethod
    def sample(self) -> re.Pattern[str]:
        """This finds the sample call in a rendered template."""

    @abstractmethod
    def read(self, call: CallWriter) -> Steps[None]:
        """Read one call, or raise Garbled."""

    @abstractmethod
    def rule(self, lark: Lark, name: str, function: Json) -> str:
        """Return the expression for a call of one tool that fits its schema."""
