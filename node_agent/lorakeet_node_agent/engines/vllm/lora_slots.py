"""Makes vLLM's adapter slots hold just what ours do.

vLLM has no route to pin or to evict. A load pushes out the adapter that ran longest ago, and an
unload only forgets a name. So before each load, the one that is to go is made the oldest: every
other that is not known to have run since then runs for one token. Each such call waits
for a step of vLLM's, so loads that are asked for together are made together.
"""

import asyncio
import itertools
import shutil
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.vllm.adapters import PlainLora
from lorakeet_node_agent.engines.vllm.client import (
    VllmClient,
    VllmError,
    completion_body,
    whole_reply,
)

# vLLM gets this long to notice a closed connection, so that the abort precedes our next call.
ABORT_SECONDS = 0.25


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
    """An adapter in one of vLLM's slots."""

    name: str | None
    """The name, or None for a load that failed and may have taken a slot all the same."""
    ran_after: int
    idle_since: int
    """These two are ticks. vLLM last ran the adapter between them, unless it is in use."""
    may_linger: bool = False
    """Whether a request was aborted. vLLM does not say when it has dropped one."""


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
        self._tick = itertools.count().__next__
        self._loads: list[_PendingLoad] = []
        self._loading = asyncio.Lock()

    async def load(self, slot: int, adapter: PlainLora) -> None:
        self._slots.pop(slot, None)
        load = _PendingLoad(slot, adapter)
        self._loads.append(load)
        try:
            async with self._loading:
                if self._is_pending(load):
                    await self._run_loads()
        finally:
            self._loads.remove(load)
        if load.failure:
            raise load.failure

    def use(self, slot: int | None) -> AbstractAsyncContextManager[SlotUse]:
        """Return the context in which a request runs. A slot of None is the base model."""
        return self._use(None if slot is None else self._slots[slot])

    @asynccontextmanager
    async def _use(self, resident: _Resident | None) -> AsyncIterator[SlotUse]:
        await self._gate.enter(self._can_mix or resident is None)
        sent = self._tick()

        def note_token() -> None:
            if resident:
                resident.ran_after = max(resident.ran_after, sent)

        use = SlotUse((resident.name or "") if resident else self._base_model, note_token)
        try:
            yield use
        finally:
            if resident:
                resident.idle_since = self._tick()
                resident.may_linger |= not use.has_finished
            if use.has_finished:
                self._gate.leave()
            else:
                asyncio.get_running_loop().call_later(ABORT_SECONDS, self._gate.leave)

    def _is_pending(self, load: _PendingLoad) -> bool:
        return not load.failure and load.slot not in self._slots

    async def _run_loads(self) -> None:
        written: dict[str, None] = {}
        # Replies that end in one step free their slots a moment apart, so this looks again.
        while load := next(
            (x for x in self._remaining_loads() if x.adapter.name not in written), None
        ):
            name = load.adapter.name
            try:
                await asyncio.to_thread(load.adapter.write, self._folder / name)
                written[name] = None
            except Exception as error:
                await self._fail(name, error)
        try:
            await self._make_room(len(self._residents) + len(written) - self._capacity)
        except Exception as error:
            await asyncio.gather(*(self._fail(name, error) for name in written))
        else:
            await asyncio.gather(*map(self._add, written))

    def _remaining_loads(self) -> list[_PendingLoad]:
        """Give slots to the loads of what vLLM already has, and return the loads that remain."""
        by_name = {resident.name: resident for resident in self._residents}
        for load in filter(self._is_pending, self._loads):
            if resident := by_name.get(load.adapter.name):
                self._slots[load.slot] = resident
        return list(filter(self._is_pending, self._loads))

    async def _add(self, name: str) -> None:
        resident = _Resident(None, self._tick(), 0)
        self._residents.append(resident)
        try:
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
        # One without a name cannot be run, so it has to be the first to go.
        victims = sorted(spare, key=lambda each: (bool(each.name), each.idle_since))[:count]
        if lingering := [victim for victim in victims if victim.may_linger]:
            # vLLM takes calls in order, so the aborts have gone before this one. Where the base
            # model takes turns with adapters, a call to it would wait for all of their replies.
            await self._run(None if self._can_mix else lingering[0])
            for victim in lingering:
                victim.idle_since = self._tick()
                victim.may_linger = False
        # Several failed loads may have slots, and all of them must be older than the others.
        since = max(r.idle_since for r in self._residents if r in victims or not r.name)
        older = [r for r in self._residents if r not in victims and r.name and r.ran_after < since]
        await asyncio.gather(*map(self._run, older))
        for victim in victims:
            if name := victim.name:
                try:
                    await self._client.unload(name)
                except VllmError as refusal:
                    if refusal.status != 404:
                        raise
                victim.name = None
                await _remove(self._folder / name)
        self._residents = [each for each in self._residents if each not in victims]

    async def _run(self, resident: _Resident | None) -> None:
        async with self._use(resident) as use:
            body = completion_body(use.model, [0], SamplingParams(max_tokens=1), "lorakeet")
            await whole_reply(self._client, body)
            use.note_token()
            use.has_finished = True


async def _remove(folder: Path) -> None:
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
