"""Closes slots to new requests for one pass, so that they come free for one that is overdue."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cached_property
from itertools import chain

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_node_agent.admission.slot_table import Slot, SlotTable


class SlotDraining:
    """A tenant with slots closes only those, and only to its own requests. Others close any."""

    def __init__(self, table: SlotTable, is_claimed: Callable[[Slot], bool]) -> None:
        self._table = table
        self._is_claimed = is_claimed
        self._closed: set[tuple[Slot, str | None]] = set()
        """No later request of that tenant (None is any) may join these slots."""
        self._reserved: set[tuple[Slot, str]] = set()
        """These slots are for paused replies. Not even requests that waited for a load may join."""
        self._reserved_for: set[RevisionId] = set()
        self._queues: dict[tuple[str | None, tuple[bool, ...]], Iterator[Slot]] = {}

    def is_closed(self, slot: Slot, owner: str) -> bool:
        return (slot, owner) in self._closed or (slot, None) in self._closed

    def is_reserved(self, slot: Slot, owner: str) -> bool:
        return (slot, owner) in self._reserved

    def close(self, slots: Iterable[Slot], owner: str | None) -> None:
        self._closed.update((slot, owner) for slot in slots)

    def drain(self, owner: str, wanted: Footprint) -> None:
        """Close the slots that will be unused soonest, until they make up what is wanted."""
        has_own = any(slot.footprint.overlaps(wanted) for slot in self._busy_of[owner])
        closed_to = owner if has_own else None
        # Hundreds may be waiting, so those that want the same resources share one sorted list.
        key = closed_to, tuple(map(bool, wanted))
        if key not in self._queues:
            slots = self._busy_of[owner] if has_own else chain(self._table.busy, self._table.spare)
            useful = (slot for slot in slots if slot.footprint.overlaps(wanted))
            self._queues[key] = iter(sorted(useful, key=self._time_to_drain))
        for slot in self._queues[key]:
            if (slot, closed_to) not in self._closed:
                self._closed.add((slot, closed_to))
                if not any(wanted := wanted.minus(slot.footprint)):
                    return

    def drain_one_of(self, slots: Container[Slot], owner: str) -> None:
        """Close one more of the tenant's own slots, of those given."""
        own = (slot for slot in self._busy_of[owner] if slot in slots)
        if left := [slot for slot in own if (slot, owner) not in self._closed]:
            self._closed.add((min(left, key=self._time_to_drain), owner))

    def reserve_for_paused(self, revision: RevisionId, owner: str) -> None:
        """Put a paused reply ahead of its tenant's requests that have not begun."""
        if revision not in self._reserved_for:
            own = (s for s in self._busy_of[owner] if all(user.owner == owner for user in s.users))
            if slots := [slot for slot in own if (slot, owner) not in self._reserved]:
                self._reserved.add((min(slots, key=self._time_to_drain), owner))
                self._reserved_for.add(revision)

    @cached_property
    def _busy_of(self) -> dict[str, dict[Slot, None]]:
        """Map each tenant to the unpinned slots on which it has requests."""
        slots: dict[str, dict[Slot, None]] = defaultdict(dict)
        for slot in self._table.busy:
            for user in slot.users:
                slots[user.owner][slot] = None
        return slots

    def _time_to_drain(self, slot: Slot) -> tuple[bool, int]:
        tokens = (ticket.progress.most_tokens_left for ticket in slot.users)
        return slot.loading or self._is_claimed(slot), max(tokens, default=0)
