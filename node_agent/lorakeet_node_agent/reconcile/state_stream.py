"""The agent's state stream: a snapshot, then what changed, for each of its readers."""

import asyncio
import itertools
import math
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field, replace

from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.protocol.purges import PurgeStatus
from lorakeet_core.protocol.state_stream import (
    AgentInfo,
    Gauges,
    OverrideStatus,
    Resolution,
    RevisionState,
    StateUpdate,
)
from lorakeet_core.runtime.tasks import wait_for_event
from lorakeet_node_agent.adapters.holdings import Holdings, changes_between

# Listing the adapters takes time in proportion to their number, so a burst of changes shares one.
REST_FACTOR = 100
LONGEST_REST_SECONDS = 0.1
# The operator makes a pass at each report, and a move between disk, RAM and a slot only tells it
# of demand. So with many adapters, such moves wait this long for other news.
MOVES_WAIT_SECONDS = 10.0
MANY_ADAPTERS = 256
# Every router pays for every update of every agent, and a busy agent has news at each step. So
# after a burst, news of load and blocks shares one update in each interval. The interval must be
# well below the time for which a router keeps a request's blocks as provisional.
BURST_UPDATES = 20
BUSY_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class AdapterListing:
    holdings: Holdings
    resolutions: Mapping[str, Resolution]
    copies: Mapping[str, bool]


_EMPTY = AdapterListing({}, {}, {})


@dataclass(eq=False)
class _Reader:
    serving: bool
    """Whether the reader is a router. The operator gets the store's copies, and no blocks."""
    due: asyncio.Event = field(default_factory=asyncio.Event)
    urgent: asyncio.Event = field(default_factory=asyncio.Event)
    blocks: dict[str, dict[bytes, bool]] = field(default_factory=dict)
    """These are unsent changes by tier. They merge, so a slow reader costs a snapshot or two."""
    sent_overrides: OverrideStatus | None = None
    sent_purging: PurgeStatus | None = None
    moves_due_at: float = 0.0
    next_free_at: float = -math.inf
    """From this time on, the reader's token bucket has an update to spend."""

    async def wait_for_news(self) -> None:
        """Spend a token on the last update, and wait for news that is urgent or has a token."""
        now = time.monotonic()
        full = now - (BURST_UPDATES - 1) * BUSY_INTERVAL_SECONDS
        self.next_free_at = min(max(self.next_free_at, full), now) + BUSY_INTERVAL_SECONDS
        if self.next_free_at > now:
            await wait_for_event(self.urgent, self.next_free_at - now)
        await self.due.wait()


@dataclass(eq=False)
class StateFeed:
    info: AgentInfo
    read_gauges: Callable[[], Gauges]
    read_adapters: Callable[[], AdapterListing]

    def __post_init__(self) -> None:
        self._epoch = secrets.token_hex(8)
        self._blocks: dict[str, set[bytes]] = {}
        self._adapters: AdapterListing | None = None
        self._overrides = OverrideStatus()
        self._purging: PurgeStatus | None = None
        self._next_listing_at = 0.0
        self._readers: set[_Reader] = set()

    @property
    def is_followed(self) -> bool:
        return bool(self._readers)

    @property
    def reaches_a_router(self) -> bool:
        return any(reader.serving for reader in self._readers)

    def blocks_changed(self, tier: str, changes: Mapping[bytes, bool]) -> None:
        held = self._blocks.setdefault(tier, set())
        unsent = [reader.blocks.setdefault(tier, {}) for reader in self._readers if reader.serving]
        for key, cached in changes.items():
            if cached == (key in held):
                continue
            held.symmetric_difference_update((key,))
            for pending in unsent:
                if pending.pop(key, None) is None:
                    pending[key] = cached
        if changes:
            self.gauges_changed()

    def gauges_changed(self) -> None:
        for reader in self._readers:
            if reader.serving:
                reader.due.set()

    def adapters_changed(self) -> None:
        self._adapters = None
        self.send_heartbeats()

    def overrides_changed(self, status: OverrideStatus) -> None:
        self._overrides = status
        self.send_heartbeats()

    def purging_changed(self, status: PurgeStatus) -> None:
        self._purging = status
        self.send_heartbeats()

    def send_heartbeats(self) -> None:
        """Send every reader an update at once, however busy the agent is."""
        for reader in self._readers:
            reader.urgent.set()
            reader.due.set()

    async def updates(self, *, serving: bool) -> AsyncGenerator[StateUpdate, None]:
        reader = _Reader(serving)
        if serving:
            reader.blocks = {tier: dict.fromkeys(keys, True) for tier, keys in self._blocks.items()}
        self._readers.add(reader)
        sent = _EMPTY
        try:
            for sequence in itertools.count():
                if (
                    self._adapters is None
                    and (rest := self._next_listing_at - time.monotonic()) > 0
                ):
                    await asyncio.sleep(rest)
                reader.due.clear()
                reader.urgent.clear()
                current = self._adapters or self._list_adapters()
                if sequence and not serving and current is not sent:
                    current = self._for_operator(reader, sent, current)
                yield self._update(sequence, reader, sent, current)
                sent = current
                await reader.wait_for_news()
        finally:
            self._readers.remove(reader)

    def _list_adapters(self) -> AdapterListing:
        started = time.thread_time()
        self._adapters = self.read_adapters()
        rest = min(REST_FACTOR * (time.thread_time() - started), LONGEST_REST_SECONDS)
        self._next_listing_at = time.monotonic() + rest
        return self._adapters

    def _for_operator(
        self, reader: _Reader, sent: AdapterListing, current: AdapterListing
    ) -> AdapterListing:
        """Return `sent` again if the only news is of moves that can wait. A heartbeat follows."""
        now = time.monotonic()
        may_wait = len(current.holdings) >= MANY_ADAPTERS and now < reader.moves_due_at
        if may_wait and _has_only_moves(sent, current):
            return sent
        reader.moves_due_at = now + MOVES_WAIT_SECONDS
        return current

    def _update(
        self, sequence: int, reader: _Reader, sent: AdapterListing, current: AdapterListing
    ) -> StateUpdate:
        added = keys_by_tier(reader.blocks, cached=True)
        dropped = keys_by_tier(reader.blocks, cached=False)
        reader.blocks = {}
        overrides = None if self._overrides == reader.sent_overrides else self._overrides
        reader.sent_overrides = self._overrides
        purging = None if reader.serving or self._purging is reader.sent_purging else self._purging
        reader.sent_purging = self._purging
        if sent is current:
            sent = _EMPTY
            current = _EMPTY
        copies = {} if reader.serving else current.copies
        sent_copies = {} if reader.serving else sent.copies
        changed, gone = changes_between(sent.holdings, current.holdings)
        resolutions = current.resolutions
        return StateUpdate(
            self._epoch,
            sequence,
            self.read_gauges(),
            info=None if sequence else self.info,
            holdings=tuple(changed),
            dropped_holdings=tuple(gone),
            resolutions=None if resolutions == sent.resolutions else tuple(resolutions.values()),
            blocks=added.pop(DEVICE, ()),
            dropped_blocks=dropped.pop(DEVICE, ()),
            landmarks=added,
            dropped_landmarks=dropped,
            copies=dict(copies.items() - sent_copies.items()),
            dropped_copies=tuple(sent_copies.keys() - copies.keys()),
            tuning=overrides,
            purging=purging,
        )


def _has_only_moves(old: AdapterListing, new: AdapterListing) -> bool:
    changed, gone = changes_between(old.holdings, new.holdings)
    if gone or (old.resolutions, old.copies) != (new.resolutions, new.copies):
        return False
    return all(_is_move(old.holdings.get(held.id), held) for held in changed)


def _is_move(old: RevisionState | None, new: RevisionState) -> bool:
    if old is None or "absent" in (old.level, new.level):
        return False
    return replace(old, level=new.level) == new


def keys_by_tier(
    changes: Mapping[str, Mapping[bytes, bool]], cached: bool
) -> dict[str, tuple[bytes, ...]]:
    return {
        tier: keys
        for tier, pending in changes.items()
        if (keys := tuple(key for key, now in pending.items() if now == cached))
    }
