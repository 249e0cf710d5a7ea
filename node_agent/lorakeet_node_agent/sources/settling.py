"""Holds off reading a source whose files were awaited, until they have stopped changing."""

import math
import time

from lorakeet_core.errors import AdapterRefused
from lorakeet_node_agent.sources.interface import Listing

# A trainer saves the weights first, and the tokenizer and chat template some seconds later.
SETTLE_SECONDS = 10.0


class Settling:
    """Files that are there at the first look are taken as whole, since an edit has named them."""

    def __init__(self, *, is_awaited: bool) -> None:
        self._is_awaited = is_awaited
        self._listing: Listing | None = None
        self._changed_at = -math.inf

    @property
    def seconds_left(self) -> float:
        return max(self._changed_at + SETTLE_SECONDS - time.monotonic(), 0)

    def note_missing(self) -> None:
        self._is_awaited = True
        self._listing = None

    def require_settled(self, listing: Listing) -> None:
        if self._is_awaited and listing != self._listing:
            self._changed_at = time.monotonic()
        self._is_awaited = True
        self._listing = listing
        if self.seconds_left:
            raise AdapterRefused(
                "SourceChanging",
                f"its files are read once they have held still for {SETTLE_SECONDS:g} s",
            )
