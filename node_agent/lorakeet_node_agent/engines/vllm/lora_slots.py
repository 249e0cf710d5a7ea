"""Makes vLLM's adapter slots hold just what ours do.

vLLM has no route to pin or to evict. A load pushes out the adapter that ran longest ago, and an
unload only forgets a name. So before each load, the one that is to go is made the oldest: every
other that is not known to have run since then runs for one token. Each such call waits
for a step of vLLM's, so loads that are asked for together are made together.
"""
# MERGED Keeps two kinds of request out of each other's batches. They take turns in order of arrival.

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
    Refusal,
    VllmClient,
    completion_body,
    whole_reply,
)

# For vLLM to notice a closed connection, so that the abort goes before what we send next.
ABORT_SECONDS = 0.25


class Phases:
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
            self._inside -= not turn.cancelled()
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
            if not (turn := self._waiting.popleft()[1]).done():
                self._inside += 1
                turn.set_result(None)


@dataclass(eq=False)
class _Resident:
    name: str | None
    """None for a load that failed, and may have taken a slot all the same."""
    ran_after: int
    idle_since: int
    """Both are ticks. vLLM last ran it between the two, unless it is in use."""
    may_linger: bool = False
    """A request was aborted, and vLLM does not say when it has dropped it."""


@dataclass(eq=False)
class _Order:
    slot: int
    adapter: PlainLora
    failure: Exception | None = None


@dataclass
class Use:
    model: str
    note_token: Callable[[], None] = lambda: None
    has_finished: bool = False


class Residents:
    def __init__(
        self, client: VllmClient, base_model: str, slots: int, folder: Path, *, can_mix: bool
    ) -> None:
        self._client = client
        self._base_model = base_model
        self._capacity = slots
        self._folder = folder
        self._can_mix = can_mix
        self._phases = Phases()
        self._residents: list[_Resident] = []
        self._slots: dict[int, _Resident] = {}
        """Two adapters of one digest share a resident."""
        self._tick = itertools.count().__next__
        self._orders: list[_Order] = []
        self._loading = asyncio.Lock()

    async def load(self, slot: int, adapter: PlainLora) -> None:
        self._slots.pop(slot, None)
        self._orders.append(order := _Order(slot, adapter))
        try:
            async with self._loading:
                if self._is_open(order):
                    await self._fill_orders()
        finally:
            self._orders.remove(order)
        if order.failure:
            raise order.failure

    def use(self, slot: int | None) -> AbstractAsyncContextManager[Use]:
        """Around a request."""
        return self._use(None if slot is None else self._slots[slot])

    @asynccontextmanager
    async def _use(self, resident: _Resident | None) -> AsyncIterator[Use]:
        await self._phases.enter(self._can_mix or resident is None)
        use = Use(resident.name or "" if resident else self._base_model)
        sent = self._tick()

        def note_token() -> None:
            if resident:
                resident.ran_after = max(resident.ran_after, sent)

        use.note_token = note_token
        try:
            yield use
        finally:
            if resident:
                resident.idle_since = self._tick()
                resident.may_linger |= not use.has_finished
            if use.has_finished:
                self._phases.leave()
            else:
                asyncio.get_running_loop().call_later(ABORT_SECONDS, self._phases.leave)

    def _is_open(self, order: _Order) -> bool:
        return not order.failure and order.slot not in self._slots

    async def _fill_orders(self) -> None:
        written: dict[str, None] = {}
        # Replies that end in one step free their slots a moment apart, so this looks again.
        while order := next((o for o in self._unmet() if o.adapter.name not in written), None):
            name = order.adapter.name
            try:
                await asyncio.to_thread(order.adapter.write, self._folder / name)
                written[name] = None
            except Exception as error:
                await self._fail(name, error)
        try:
            await self._make_room(len(self._residents) + len(written) - self._capacity)
        except Exception as error:
            await asyncio.gather(*(self._fail(name, error) for name in written))
        else:
            await asyncio.gather(*map(self._add, written))

    def _unmet(self) -> list[_Order]:
        """The open orders, after those for what vLLM has are given their slots."""
        by_name = {resident.name: resident for resident in self._residents}
        for order in filter(self._is_open, self._orders):
            if resident := by_name.get(order.adapter.name):
                self._slots[order.slot] = resident
        return list(filter(self._is_open, self._orders))

    async def _add(self, name: str) -> None:
        self._residents.append(resident := _Resident(None, self._tick(), 0))
        try:
            await self._client.load(name, self._folder / name)
            resident.name = name
            self._unmet()
        except Refusal as refusal:
            await self._fail(name, AdapterRefused("EngineRefused", f"vLLM refuses it: {refusal}"))
        except Exception as error:
            await self._fail(name, error)
        finally:
            resident.idle_since = self._tick()

    async def _fail(self, name: str, error: Exception) -> None:
        for order in filter(self._is_open, self._orders):
            if order.adapter.name == name:
                order.failure = error
        await _remove(self._folder / name)

    async def _make_room(self, count: int) -> None:
        if count <= 0:
            return
        spare = (each for each in self._residents if each not in self._slots.values())
        # One without a name cannot be run, so it has to be the first to go.
        leavers = sorted(spare, key=lambda each: (bool(each.name), each.idle_since))[:count]
        if lingering := [leaver for leaver in leavers if leaver.may_linger]:
            # vLLM takes calls in order, so the aborts have gone before this one. Where the base
            # model takes turns with adapters, a call to it would wait for all of their replies.
            await self._run(None if self._can_mix else lingering[0])
            for leaver in lingering:
                leaver.idle_since = self._tick()
                leaver.may_linger = False
        # Several failed loads may have slots, and all of them must be older than the others.
        since = max(r.idle_since for r in self._residents if r in leavers or not r.name)
        older = [r for r in self._residents if r not in leavers and r.name and r.ran_after < since]
        await asyncio.gather(*map(self._run, older))
        for leaver in leavers:
            if name := leaver.name:
                try:
                    await self._client.unload(name)
                except Refusal as refusal:
                    if refusal.status != 404:
                        raise
                leaver.name = None
                await _remove(self._folder / name)
        self._residents = [each for each in self._residents if each not in leavers]

    async def _run(self, resident: _Resident | None) -> None:
        async with self._use(resident) as use:
            body = completion_body(use.model, [0], SamplingParams(max_tokens=1), "lorakeet")
            await whole_reply(self._client, body)
            use.note_token()
            use.has_finished = True


async def _remove(folder: Path) -> None:
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
