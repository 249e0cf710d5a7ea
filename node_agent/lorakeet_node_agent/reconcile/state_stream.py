"""The agent's state stream: a snapshot, then what changed, for each of its readers."""

import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field, replace

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.protocol.state_stream import (
    AgentInfo,
    Gauges,
    OverrideStatus,
    Resolution,
    RevisionState,
    StateUpdate,
)

# Listing the adapters takes time in proportion to their number, so a burst of changes shares one.
REST_FACTOR = 100
LONGEST_REST_SECONDS = 0.1


@dataclass(frozen=True)
class Adapters:
    holdings: Mapping[RevisionId, RevisionState]
    resolutions: Mapping[str, Resolution]
    copies: Mapping[str, bool]


_NONE = Adapters({}, {}, {})


@dataclass(eq=False)
class _Reader:
    serving: bool
    due: asyncio.Event = field(default_factory=asyncio.Event)
    blocks: dict[str, dict[bytes, bool]] = field(default_factory=dict)
    """Unsent changes, by tier. They merge, so a slow reader costs only a snapshot or two."""
    tuning: OverrideStatus | None = None
    """The last that it was sent."""


class StateFeed:
    def __init__(
        self, info: AgentInfo, gauges: Callable[[], Gauges], adapters: Callable[[], Adapters]
    ) -> None:
        self._info = info
        self._read_gauges = gauges
        self._read_adapters = adapters
        self._epoch = secrets.token_hex(8)
        self._blocks: dict[str, set[bytes]] = {}
        self._adapters: Adapters | None = None
        self._tuning = OverrideStatus()
        self._rested_at = 0.0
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
            for news in unsent:
                if news.pop(key, None) is None:
                    news[key] = cached
        if changes:
            self.gauges_changed()

    def gauges_changed(self) -> None:
        for reader in self._readers:
            if reader.serving:
                reader.due.set()

    def adapters_changed(self) -> None:
        self._adapters = None
        self.send_heartbeats()

    def tuning_changed(self, tuning: OverrideStatus) -> None:
        self._tuning = tuning
        self.send_heartbeats()

    def send_heartbeats(self) -> None:
        for reader in self._readers:
            reader.due.set()

    async def updates(self, *, serving: bool) -> AsyncGenerator[StateUpdate, None]:
        reader = _Reader(serving)
        if serving:
            reader.blocks = {tier: dict.fromkeys(keys, True) for tier, keys in self._blocks.items()}
        self._readers.add(reader)
        sent = _NONE
        try:
            for sequence in itertools.count():
                if self._adapters is None and (rest := self._rested_at - time.monotonic()) > 0:
                    await asyncio.sleep(rest)
                reader.due.clear()
                current = self._adapters or self._list_adapters()
                yield self._update(sequence, reader, sent, current)
                sent = current
                await reader.due.wait()
        finally:
            self._readers.remove(reader)

    def _list_adapters(self) -> Adapters:
        started = time.thread_time()
        self._adapters = self._read_adapters()
        rest = min(REST_FACTOR * (time.thread_time() - started), LONGEST_REST_SECONDS)
        self._rested_at = time.monotonic() + rest
        return self._adapters

    def _update(
        self, sequence: int, reader: _Reader, sent: Adapters, current: Adapters
    ) -> StateUpdate:
        came, went = (keys_by_tier(reader.blocks, cached) for cached in (True, False))
        reader.blocks = {}
        tuning = None if self._tuning == reader.tuning else self._tuning
        reader.tuning = self._tuning
        if sent is current:
            sent = current = _NONE
        elif reader.serving:
            sent, current = (replace(state, copies={}) for state in (sent, current))
        old = sent.holdings
        new = current.holdings
        resolutions = current.resolutions
        return StateUpdate(
            self._epoch,
            sequence,
            self._read_gauges(),
            info=None if sequence else self._info,
            holdings=tuple(held for held in new.values() if old.get(held.id) != held),
            dropped_holdings=tuple(old.keys() - new.keys()),
            resolutions=None if resolutions == sent.resolutions else tuple(resolutions.values()),
            blocks=came.pop(DEVICE, ()),
            dropped_blocks=went.pop(DEVICE, ()),
            landmarks=came,
            dropped_landmarks=went,
            copies=dict(current.copies.items() - sent.copies.items()),
            dropped_copies=tuple(sent.copies.keys() - current.copies.keys()),
            tuning=tuning,
        )


def keys_by_tier(
    changes: Mapping[str, Mapping[bytes, bool]], cached: bool
) -> dict[str, tuple[bytes, ...]]:
    return {
        tier: keys
        for tier, news in changes.items()
        if (keys := tuple(key for key, now in news.items() if now == cached))
    }
