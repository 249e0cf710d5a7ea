"""Which tools one reply may call, and whether it must."""

from dataclasses import dataclass
from typing import Any

from lorakeet_router.tools.call_reader import CallReader
from lorakeet_router.tools.dialects import Dialect


@dataclass(frozen=True)
class Offer:
    dialect: Dialect
    functions: dict[str, dict[str, Any]]
    """By name, as the client described them."""
    is_required: bool
    allows_several: bool

    @property
    def is_strict(self) -> bool:
        return any(function.get("strict") for function in self.functions.values())

    def new_reader(self) -> CallReader:
        return CallReader(self.dialect, self.functions, None if self.allows_several else 1)
