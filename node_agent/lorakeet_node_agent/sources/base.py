"""The interface of every kind of source, and the checks that they share."""

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from lorakeet_core.errors import AdapterRefused, quoted
from lorakeet_core.protocol.digests import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PICKLED_WEIGHTS,
    revision_file_names,
)
from lorakeet_core.quantities import format_size
from lorakeet_node_agent.adapters.store import Draft
from lorakeet_node_agent.model.other_formats import why_no_weights

MAX_LISTED = 100_000

# A trainer saves the weights first, and the tokenizer and chat template some seconds later.
SETTLE_SECONDS = 10.0


@dataclass(frozen=True)
class FileInfo:
    size: int
    tag: str
    """A value that changes when the file does, such as an ETag."""


Listing = Mapping[str, FileInfo]


class SourceReader(Protocol):
    """Reads one source. Both methods raise AdapterRefused."""

    async def list_files(self) -> Listing:
        """List the files that a revision needs, without reading them."""

    async def copy(self, listing: Listing, draft: Draft) -> None: ...


def choose_files(
    label: str, listing: Listing, subfolders: Collection[str] = (), others: Collection[str] = ()
) -> Listing:
    """Return a revision's files. The names of `subfolders` and `others` help explain a refusal."""
    if ADAPTER_CONFIG not in listing:
        likeliest = max(subfolders, key=lambda s: ("checkpoint" in s, len(s), s), default=None)
        such_as = f", such as {quoted(likeliest)} in it" if likeliest else ""
        raise AdapterRefused(
            "SourceNotFound",
            f"{label} has no {ADAPTER_CONFIG}: name a folder that PEFT saved{such_as}",
        )
    if ADAPTER_WEIGHTS not in listing and PICKLED_WEIGHTS not in listing:
        cause = why_no_weights([*listing, *subfolders, *others])
        raise AdapterRefused("SourceNotFound", f"{label} {cause}")
    return {name: listing[name] for name in revision_file_names(listing)}


def reserve(draft: Draft, listing: Listing, limit: int) -> None:
    size = sum(info.size for info in listing.values())
    refuse_over_limit(size, limit)
    draft.reserve(size)


def refuse_over_limit(size: int, limit: int) -> None:
    if size > limit:
        raise AdapterRefused(
            "SourceTooLarge", f"its source is larger than {format_size(limit)} (sources.maxSize)"
        )


def limit_listing(label: str, count: int) -> None:
    if count > MAX_LISTED:
        raise AdapterRefused(
            "SourceTooLarge", f"{label} has over {MAX_LISTED:,} entries: name the adapter's folder"
        )


class SettleTimer:
    """Holds off reading files that were awaited, until they have stopped changing.

    Files that are there at the first listing count as whole, since an edit has named them.
    """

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
