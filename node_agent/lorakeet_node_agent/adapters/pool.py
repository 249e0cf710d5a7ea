"""Leases slots to requests, and carries out the loads, unloads and pauses of admission."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import get_args

from lorakeet_core.errors import (
    AdapterRefused,
    Failure,
    Unavailable,
    UnknownRevision,
    WaitedTooLong,
)
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.common import AdapterLocation
from lorakeet_core.protocol.desired_state import DesiredState, KnownRevision
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.tasks import spawn
from lorakeet_node_agent.adapters.holdings import Holdings, HoldingsCache, Inventory
from lorakeet_node_agent.adapters.loader import AdapterLoader, CheckedRevision, refusal_for
from lorakeet_node_agent.admission.queue import Admission
from lorakeet_node_agent.admission.slot_table import SlotLoad
from lorakeet_node_agent.admission.ticket import Ticket
from lorakeet_node_agent.engines.base import Engine, HostAdapter
from lorakeet_node_agent.stats import MovingRate

# A retired revision is still accepted for this long, for routers that lag.
RETIRED_GRACE_SECONDS = 30.0
# Time slices end and replies grow with no event, so the queue also gets a pass this often.
_PASS_SECONDS = 0.25

OnChecked = Callable[[tuple[int, ...]], Awaitable[None]]

log = logging.getLogger(__name__)


@dataclass(eq=False)
class AdapterPool:
    engine: Engine
    loader: AdapterLoader
    admission: Admission
    on_change: Callable[[], None]
    """This is called when `holdings` may have changed."""

    def __post_init__(self) -> None:
        self.known: dict[RevisionId, KnownRevision] = {}
        """These are the desired revisions, and the retired ones that are still accepted."""
        self.unpinnable: set[RevisionId] = set()
        """These pins load on demand, since they do not fit beside the earlier pins."""
        self.copy_time = MovingRate()
        self.loads_by_origin: Counter[AdapterLocation] = Counter()
        self.load_failures = 0
        self.vocab_size_by_slot: dict[int, int] = {}
        self._priorities: dict[RevisionId, int] = {}
        self._pins: list[RevisionId] = []
        self._retired_at: dict[RevisionId, float] = {}
        self._failures: dict[RevisionId, Failure] = {}
        self._warmed: dict[RevisionId, None] = {}
        self._holdings = HoldingsCache()
        self._trials: set[RevisionId] = set()
        self._leases: Counter[RevisionId | None] = Counter()
        self._admissions: dict[Ticket, asyncio.Future[int | Unavailable | None]] = {}
        self._next_pass: asyncio.TimerHandle | None = None

    def desire(self, desired: dict[RevisionId, KnownRevision], state: DesiredState) -> None:
        """Accept these revisions, retire the others, and take the pins from `state`."""
        # A canary or a former revision may have left its slot before it is warmed again.
        warm = set(state.warm)
        self._warmed = {revision: None for revision in self._warmed if revision in warm}
        self._trials = set(state.trials)
        # A set made from a dict has its hashes, so this is quick however many revisions there are.
        before = set(self.known)
        wanted = set(desired)
        now = time.monotonic()
        self._retired_at = {r: self._retired_at.get(r, now) for r in before - wanted}
        self.known |= desired
        for namespace in {namespace_of(revision.name) for revision in wanted - before}:
            self.admission.note_tenant(namespace)
        self._priorities = {revision: known.priority for revision, known in desired.items()}
        max_pinned = self.admission.slots.pin_room.slots
        self._pins = [pin for pin in state.pin if pin in desired][:max_pinned]
        self.refresh()

    def refresh(self) -> None:
        """Tell admission which pins can be loaded now, and make a pass over the queue."""
        pins = list(filter(self._is_local, self._pins))
        slots = self.admission.slots
        future_pins = (revision for revision in self._warmed if revision not in self._trials)
        slots.set_policy(self._priorities, pins, filter(self._is_local, future_pins))
        unpinnable = {pin for pin in pins if pin not in slots.pins}
        for pin in unpinnable - self.unpinnable:
            log.warning("%s is not pinned: the pins' memory has no room for it", pin.name)
        self.unpinnable = unpinnable
        self._refuse_unloadable(list(self.admission.waiting))
        self._advance()
        self.on_change()

    def note_warmed(self, revision: RevisionId) -> None:
        self._warmed[revision] = None
        self.refresh()

    def forget_retired(self, *, restart_grace: bool, at_once: Container[RevisionId] = ()) -> None:
        if restart_grace:
            self._retired_at = dict.fromkeys(self._retired_at, time.monotonic())
        expiry = time.monotonic() - RETIRED_GRACE_SECONDS
        for revision, since in list(self._retired_at.items()):
            if (since <= expiry or revision in at_once) and not self._leases[revision]:
                del self._retired_at[revision], self.known[revision]
                self._failures.pop(revision, None)
                self.on_change()

    def forget_failures(self, but: Container[RevisionId]) -> None:
        if any(revision not in but for revision in self._failures):
            self._failures = {r: failure for r, failure in self._failures.items() if r in but}
            self.refresh()

    def forget_loss(self, digest: str) -> None:
        """Clear a RevisionLost failure at once, since the files are here again."""
        for revision, failure in list(self._failures.items()):
            if revision.digest == digest and failure.code == "RevisionLost":
                del self._failures[revision]
                self.refresh()

    @property
    def leased(self) -> list[RevisionId]:
        return [revision for revision in self._leases if revision]

    def holdings(self) -> Holdings:
        """Describe each revision that is here in any form, or that failed to get here."""
        slots = self.admission.slots
        inventory = Inventory(
            known=set(self.known),
            resident={slot.revision for slot in slots if not slot.loading},
            pins=set(slots.pins),
            warmed=set(self._warmed),
            failures=self._failures.copy(),
            on_disk=set(self.loader.store.digests()),
            in_ram=set(self.loader.ram.digests()),
            checked=self.loader.checked.copy(),
        )
        return self._holdings.update(inventory)

    def require_known(self, revision: RevisionId) -> None:
        if revision not in self.known:
            raise UnknownRevision(f"the agent does not know this revision of {revision.name}")

    def is_stored(self, revision: RevisionId) -> bool:
        return self.loader.has(revision.digest) and revision not in self._failures

    async def store(self, revision: RevisionId, *, in_demand: bool) -> HostAdapter:
        """Have the revision checked on disk. Raises Unavailable, and reports the failure."""
        try:
            adapter = await self.loader.get(self.known[revision], in_demand=in_demand)
        except Exception as error:
            raise self._record_failure(revision, error) from None
        if self._failures.pop(revision, None):
            self.refresh()
        return adapter

    async def checked(self, revision: RevisionId) -> CheckedRevision:
        """Return what is known of a revision, fetching and checking it if need be."""
        self.require_known(revision)
        if not self.is_stored(revision):
            await self.store(revision, in_demand=True)
        return self.loader.checked[revision.digest]

    @asynccontextmanager
    async def lease(
        self,
        ticket: Ticket,
        max_wait: float,
        on_checked: OnChecked | None = None,
    ) -> AsyncIterator[int | None]:
        """Wait for a place in the batch and for the revision's slot, and hold both.

        Before the ticket is queued, `on_checked` gets its adapter's invocation, and may change it.
        """
        if (revision := ticket.revision) is not None:
            self.require_known(revision)
            ticket.adapter_location = self._files_location(revision)
        self._leases[revision] += 1
        try:
            yield await self._fetch_and_queue(ticket, max_wait, on_checked)
        finally:
            self._leases -= Counter([revision])
            self._admissions.pop(ticket, None)
            self.admission.leave(ticket, time.monotonic())
            # A request that never ran has freed nothing.
            if ticket.is_charged or ticket.owner not in self.admission.backlogged:
                self._advance()

    def release_paused(self, ticket: Ticket) -> None:
        """Free a paused request's slot, once the engine has let go of it. Its lease goes on."""
        self.admission.leave(ticket, time.monotonic())
        self._advance()

    async def resume(self, ticket: Ticket) -> int | None:
        """Wait for a slot again, with no time limit, since half a reply cannot be refused."""
        self.admission.requeue(ticket, time.monotonic())
        return await self._until_admitted(ticket)

    async def _fetch_and_queue(
        self, ticket: Ticket, max_wait: float, on_checked: OnChecked | None
    ) -> int | None:
        now = asyncio.get_running_loop().time
        deadline = now() + max_wait
        try:
            async with asyncio.timeout_at(deadline):
                # Files come first, so that a slow fetch holds no slot.
                invocation = await self._check(ticket, ticket.revision) if ticket.revision else ()
            left = deadline - now()
            if on_checked:
                # This may compile a grammar, which is no wait for a turn.
                await on_checked(invocation)
            async with asyncio.timeout(left):
                self.admission.enqueue(ticket)
                return await self._until_admitted(ticket)
        except TimeoutError:
            raise WaitedTooLong(f"waited {max_wait:g} s for a turn") from None

    async def _check(self, ticket: Ticket, revision: RevisionId) -> tuple[int, ...]:
        """Have the revision's files here and checked, and return its invocation."""
        if (checked := self.loader.checked.get(revision.digest)) and self._is_local(revision):
            return checked.invocation
        ticket.timeline.switch_to("adapter_load", time.monotonic())
        return (await self.store(revision, in_demand=True)).invocation

    async def _until_admitted(self, ticket: Ticket) -> int | None:
        self._admissions[ticket] = asyncio.get_running_loop().create_future()
        self._refuse_unloadable([ticket])
        # A pass scans the whole queue, so a backlogged tenant's requests wait for the timer.
        if ticket.owner not in self.admission.backlogged:
            self._advance()
        if isinstance(outcome := await self._admissions[ticket], Unavailable):
            raise outcome
        return outcome

    def _refuse_unloadable(self, tickets: list[Ticket]) -> None:
        """Fail requests whose adapters cannot fit beside the pins, so that routers move them."""
        for ticket in tickets:
            if ticket.revision and not self.admission.slots.could_ever_load(ticket.revision):
                self.admission.leave(ticket, time.monotonic())
                size = format_size(self.loader.footprint(ticket.revision).bytes)
                cause = (
                    f"{ticket.revision.name} takes {size}, which does not fit on this agent's "
                    "device beside its pinned adapters"
                )
                self._answer(ticket, Unavailable(cause))

    def _files_location(self, revision: RevisionId) -> AdapterLocation:
        """Return where a revision is. Files that have yet to be checked count as on disk."""
        if self.admission.slots.is_resident(revision):
            return "slot"
        if self.is_stored(revision) and revision.digest in self.loader.ram:
            return "ram"
        return "disk" if revision.digest in self.loader.store else "absent"

    def _is_local(self, revision: RevisionId) -> bool:
        return self.admission.slots.is_resident(revision) or self.is_stored(revision)

    def _advance(self) -> None:
        moves = self.admission.advance(time.monotonic())
        for ticket, slot in moves.admitted:
            self._answer(ticket, slot)
        # The engine hears of these pauses before it gets the requests that take their places.
        for ticket in moves.paused:
            ticket.on_pause()
        for slot in moves.unloads:
            self.engine.unload_adapter(slot)
            self.loader.ram.release(slot)
        self.engine.pin_slots(frozenset(slot.index for slot in self.admission.slots.pinned))
        for load in moves.loads:
            spawn(self._load(load, self.known[load.revision]))
        if moves.unloads:
            self.on_change()
        if self._next_pass is None and self.admission.needs_timed_passes:
            loop = asyncio.get_running_loop()
            self._next_pass = loop.call_later(_PASS_SECONDS, self._pass_again)

    def _pass_again(self) -> None:
        self._next_pass = None
        self._advance()

    def _answer(self, ticket: Ticket, outcome: int | Unavailable | None) -> None:
        # A cancelled waiter has not left yet, but it is about to.
        if not (future := self._admissions[ticket]).done():
            future.set_result(outcome)

    async def _load(self, load: SlotLoad, revision: KnownRevision) -> None:
        evicted = [each.name for each in load.evicted]
        log.debug("loading %s into slot %d, and evicting %s", revision.id.name, load.slot, evicted)
        slots = self.admission.slots
        origin = self._origin(revision.id)
        try:
            adapter = await self.loader.get(revision, in_demand=revision.id not in self._trials)
            if adapter.footprint != slots[load.slot].footprint:
                # Its files had to be checked again, so its room was reserved without its size.
                slots.empty(slots[load.slot])
                self.refresh()
                return
            started = time.monotonic()
            await self.engine.load_adapter(load.slot, adapter)
        except Exception as error:  # Whatever went wrong, the slot must not stay half taken.
            waiters = self.admission.load_failed(load.slot)
            if isinstance(error, AdapterRefused):
                self.loader.invalidate(revision.id.digest)
            unavailable = self._record_failure(revision.id, error)
            for ticket in waiters:
                self._answer(ticket, unavailable)
            return
        self.copy_time.add(time.monotonic() - started)
        self.loads_by_origin[origin] += 1
        self.vocab_size_by_slot[load.slot] = adapter.vocab_size
        if slots.memory.is_host_ram:
            self.loader.ram.hold(
                load.slot, revision.id.digest, adapter, namespace_of(revision.id.name)
            )
        slots.loaded(load.slot, time.monotonic())
        self._advance()
        self.on_change()

    def _origin(self, revision: RevisionId) -> AdapterLocation:
        """Return where the adapter was when it was needed, before a request brought it to RAM."""
        found = [t.adapter_location for t in self.admission.waiting if t.revision == revision]
        return min([*found, self._files_location(revision)], key=get_args(AdapterLocation).index)

    def _record_failure(self, revision: RevisionId, error: Exception) -> Unavailable:
        self.load_failures += 1
        failure = refusal_for(error)
        self._failures[revision] = failure
        self.refresh()
        return Unavailable(f"{revision.name} cannot be loaded: {failure.message}")
