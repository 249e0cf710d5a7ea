"""Keeps pinned adapters in vLLM's slots, and swaps the others with as few calls as it can.

vLLM has no route to pin or to evict. A load pushes out the adapter that ran longest ago, and an
unload only forgets a name. So before an adapter takes a victim's place, every pin that is not
proven to have run since the victim did runs for one token. Only the residents have then run since
the pin, and they fit in the slots, so it is never the oldest.

For the other adapters a good guess is enough, since vLLM reads one that it has pushed out again
within the step that needs it. That is also the quickest way to load, as a call waits for the end
of a step. So a victim keeps its name and files for a while, and needs no call if it comes back.
"""

import asyncio
import itertools
import logging
import shutil
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lorakeet_core.errors import AdapterRefused, Unreachable
from lorakeet_core.protocol.digests import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.vllm.adapters import PlainLora, vllm_name
from lorakeet_node_agent.engines.vllm.client import (
    VllmClient,
    VllmError,
    completion_body,
    whole_reply,
)

# vLLM gets this long to notice a closed connection, so that the abort precedes our next call.
ABORT_SECONDS = 0.25
# Victims' files are kept up to this size in all, and for this long.
EVICTED_BYTES = 1024**3
EVICTED_SECONDS = 300.0
_MAINTAIN_SECONDS = 30.0
_NEVER = -1

log = logging.getLogger(__name__)


class BatchGate:
    """Keeps two kinds of request out of each other's batches. They take turns by arrival."""

    def __init__(self) -> None:
        self._kind: Hashable = None
        self._inside = 0
        self._waiting: deque[tuple[Hashable, asyncio.Future[None]]] = deque()

    async def enter(self, kind: Hashable) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((kind, turn))
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._inside -= 1
            self._admit()
            raise

    def leave(self) -> None:
        self._inside -= 1
        self._admit()

    def _admit(self) -> None:
        if not self._inside:
            self._kind = next((kind for kind, turn in self._waiting if not turn.done()), None)
            # All that have waited go together, or kinds that alternate would each run alone.
            self._waiting = deque(sorted(self._waiting, key=lambda each: each[0] != self._kind))
        while self._waiting and (self._waiting[0][0] == self._kind or self._waiting[0][1].done()):
            _, turn = self._waiting.popleft()
            if not turn.done():
                self._inside += 1
                turn.set_result(None)


@dataclass(eq=False)
class _Resident:
    """An adapter that vLLM may run, and so may have in a slot."""

    name: str | None
    """The name, or None for one that was erased or failed to load, and may still take a slot."""
    nbytes: int
    ran_after: int
    idle_since: int
    """These two are ticks. vLLM last ran the adapter between them, unless it is in use."""
    users: int = 0
    has_served: bool = False
    may_linger: bool = False
    """Whether a request was aborted. vLLM does not say when it has dropped one."""


@dataclass(frozen=True)
class _Evicted:
    """A victim whose name vLLM still knows, and whose files are still there."""

    nbytes: int
    expires: float


@dataclass(eq=False)
class _PendingLoad:
    slot: int
    adapter: PlainLora
    failure: Exception | None = None


@dataclass
class SlotUse:
    """One request's use of a slot. The caller reports its first token and its end here."""

    model: str
    note_token: Callable[[], None]
    has_finished: bool = False


class LoraSlots:
    def __init__(
        self, client: VllmClient, base_model: str, slots: int, folder: Path, *, can_mix: bool
    ) -> None:
        self._client = client
        self._base_model = base_model
        self._capacity = slots
        self._folder = folder
        self._can_mix = can_mix
        self._gate = BatchGate()
        self._residents: list[_Resident] = []
        self._slots: dict[int, _Resident] = {}
        """The adapter in each of our slots. Two adapters of one digest share one of vLLM's."""
        self._pinned: frozenset[int] = frozenset()
        self._evicted: dict[str, _Evicted] = {}
        self._wanted: frozenset[str] | None = None
        """The names of the revisions that still exist, once those are known."""
        self._tick = itertools.count().__next__
        self._victims_idle_since = _NEVER
        """No victim has run after this tick."""
        self._loads: list[_PendingLoad] = []
        self._loading = asyncio.Lock()
        self._is_maintenance_due = asyncio.Event()

    async def load(self, slot: int, adapter: PlainLora) -> None:
        self.unload(slot)
        load = _PendingLoad(slot, adapter)
        self._loads.append(load)
        try:
            async with self._loading:
                if self._is_pending(load):
                    await self._run_loads()
                if slot in self._pinned and not load.failure:
                    await self._run_all(self._pins_at_risk())
        finally:
            self._loads.remove(load)
        if load.failure:
            raise load.failure

    def unload(self, slot: int) -> None:
        """Let the slot's adapter be the next victim."""
        self._slots.pop(slot, None)

    def pin(self, slots: frozenset[int]) -> None:
        if slots - self._pinned:
            self._is_maintenance_due.set()
        self._pinned = slots

    def keep_only(self, digests: Iterable[str]) -> None:
        """Erase the files of every other revision, as soon as it has no slot."""
        self._wanted = frozenset(map(vllm_name, digests))
        self._is_maintenance_due.set()

    @property
    def has_unwanted(self) -> bool:
        """Whether some files are yet to be erased after `keep_only`."""
        names = {*self._evicted, *(each.name for each in self._residents if each.name)}
        return self._wanted is not None and not names <= self._wanted

    def use(self, slot: int | None) -> AbstractAsyncContextManager[SlotUse]:
        """Return the context in which a request runs. A slot of None is the base model."""
        return self._use(None if slot is None else self._slots[slot])

    async def maintain(self) -> None:
        """Bring back any new pin that vLLM had pushed out, and erase victims' files in time."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_MAINTAIN_SECONDS):
                    await self._is_maintenance_due.wait()
            async with self._loading:
                self._is_maintenance_due.clear()
                try:
                    await self._run_all(self._pins_at_risk())
                    self._expire_unwanted()
                    await self._trim_evicted(EVICTED_BYTES)
                except (VllmError, Unreachable) as error:
                    log.warning("vLLM's adapters cannot be put in order just now: %s", error)

    @asynccontextmanager
    async def _use(self, resident: _Resident | None) -> AsyncIterator[SlotUse]:
        await self._gate.enter(self._can_mix or resident is None)
        sent = self._tick()

        def note_token() -> None:
            if resident:
                resident.ran_after = max(resident.ran_after, sent)
                resident.has_served = True

        use = SlotUse((resident.name or "") if resident else self._base_model, note_token)
        if resident:
            resident.users += 1
        try:
            yield use
        finally:
            if resident:
                resident.users -= 1
                resident.idle_since = self._tick()
                resident.may_linger |= not use.has_finished
            if use.has_finished:
                self._gate.leave()
            else:
                asyncio.get_running_loop().call_later(ABORT_SECONDS, self._gate.leave)

    def _is_pending(self, load: _PendingLoad) -> bool:
        return not load.failure and load.slot not in self._slots

    async def _run_loads(self) -> None:
        """Make the pending loads together, since each call waits for the end of a step."""
        ready: dict[str, PlainLora] = {}
        # Replies that end in one step free their slots a moment apart, so this looks again.
        while load := next(
            (x for x in self._remaining_loads() if x.adapter.name not in ready), None
        ):
            try:
                await self._write(load.adapter)
                ready[load.adapter.name] = load.adapter
            except Exception as error:
                await self._fail(load.adapter.name, error)
        try:
            await self._make_room(len(self._residents) + len(ready) - self._capacity)
        except Exception as error:
            await asyncio.gather(*(self._fail(name, error) for name in ready))
        else:
            await asyncio.gather(*map(self._add, ready.values()))

    def _remaining_loads(self) -> list[_PendingLoad]:
        """Give slots to the loads of what vLLM already has, and return the loads that remain."""
        by_name = {resident.name: resident for resident in self._residents}
        for load in filter(self._is_pending, self._loads):
            if resident := by_name.get(load.adapter.name):
                self._slots[load.slot] = resident
        return list(filter(self._is_pending, self._loads))

    async def _write(self, adapter: PlainLora) -> None:
        folder = self._folder / adapter.name
        # A file that is missing within a step would end vLLM, so a victim's are looked for.
        files = (folder / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS))
        if adapter.name in self._evicted and all(map(Path.exists, files)):
            return
        try:
            await asyncio.to_thread(adapter.write, folder)
        except OSError:
            await self._trim_evicted(0)
            await asyncio.to_thread(adapter.write, folder)

    async def _add(self, adapter: PlainLora) -> None:
        name = adapter.name
        resident = _Resident(None, adapter.nbytes, _NEVER, _NEVER)
        self._residents.append(resident)
        try:
            if not self._evicted.pop(name, None):
                resident.ran_after = self._tick()
                await self._client.load(name, self._folder / name)
            resident.name = name
            self._remaining_loads()
        except VllmError as refusal:
            await self._fail(name, AdapterRefused("EngineRefused", f"vLLM refuses it: {refusal}"))
        except Exception as error:
            await self._fail(name, error)
        finally:
            resident.idle_since = self._tick()

    async def _fail(self, name: str, error: Exception) -> None:
        for load in filter(self._is_pending, self._loads):
            if load.adapter.name == name:
                load.failure = error
        await _remove(self._folder / name)

    async def _make_room(self, count: int) -> None:
        if count <= 0:
            return
        spare = (each for each in self._residents if each not in self._slots.values())
        victims = sorted(spare, key=lambda each: (bool(each.name), each.idle_since))[:count]
        if lingering := [victim for victim in victims if victim.may_linger]:
            # vLLM takes calls in order, so the aborts have gone before this one. Where the base
            # model takes turns with adapters, a call to it would wait for all of their replies.
            await self._run(None if self._can_mix else lingering[0])
            for victim in lingering:
                victim.idle_since = self._tick()
                victim.may_linger = False
        since = max(victim.idle_since for victim in victims)
        self._victims_idle_since = max(self._victims_idle_since, since)
        # An adapter that is in use runs in nearly every step, so it is newer than the victims.
        idle = (each for each in self._slots.values() if not each.users)
        await self._run_all([*self._pins_at_risk(), *(r for r in idle if r.idle_since < since)])
        for victim in victims:
            self._residents.remove(victim)
            if victim.name:
                # One that was only tried must not take the room of those that are swapped.
                expires = time.monotonic() + (EVICTED_SECONDS if victim.has_served else 0)
                self._evicted[victim.name] = _Evicted(victim.nbytes, expires)
        self._is_maintenance_due.set()

    def _pins_at_risk(self) -> list[_Resident]:
        """Return the pins that may be older than a victim, or may not be in vLLM's slots at all."""
        pins = (resident for slot, resident in self._slots.items() if slot in self._pinned)
        return [pin for pin in pins if pin.ran_after <= self._victims_idle_since]

    def _expire_unwanted(self) -> None:
        if (wanted := self._wanted) is None:
            return
        gone = [name for name in self._evicted if name not in wanted]
        for each in self._residents:
            if each.name and each.name not in wanted and each not in self._slots.values():
                gone.append(each.name)
                # It keeps its place in vLLM's slots until a load pushes it out.
                each.name = None
                each.may_linger = False
        self._evicted.update(dict.fromkeys(gone, _Evicted(0, expires=0)))

    async def _trim_evicted(self, room: int) -> None:
        """Make vLLM forget the victims that have expired, and the oldest that exceed `room`."""
        for name, evicted in reversed(list(self._evicted.items())):
            if any(load.adapter.name == name for load in self._loads):
                continue
            if evicted.expires > time.monotonic() and evicted.nbytes <= room:
                room -= evicted.nbytes
                continue
            try:
                await self._client.unload(name)
            except VllmError as refusal:
                if refusal.status != 404:
                    raise
            await _remove(self._folder / name)
            del self._evicted[name]

    async def _run_all(self, residents: list[_Resident]) -> None:
        await asyncio.gather(*map(self._run, dict.fromkeys(residents)))

    async def _run(self, resident: _Resident | None) -> None:
        async with self._use(resident) as use:
            body = completion_body(use.model, [0], SamplingParams(max_tokens=1), "lorakeet")
            await whole_reply(self._client, body)
            use.note_token()
            use.has_finished = True


async def _remove(folder: Path) -> None:
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
