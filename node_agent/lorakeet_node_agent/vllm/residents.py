"""Makes vLLM's adapter slots hold just what ours do.

vLLM has no route to pin or to evict. A load pushes out the adapter that ran longest ago, and an
unload only forgets a name. So before each load, the one that is to go is made the oldest: every
other that is not known to have run since then runs for one token.
"""

import asyncio
import itertools
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.wire import Sampling
from lorakeet_node_agent.vllm.adapters import PlainLora
from lorakeet_node_agent.vllm.client import Refusal, VllmClient
from lorakeet_node_agent.vllm.completions import completion_body, whole_reply
from lorakeet_node_agent.vllm.phases import Phases

# For vLLM to notice a closed connection, so that the abort goes before what we send next.
ABORT_SECONDS = 0.25


@dataclass(eq=False)
class _Resident:
    name: str | None
    """None for a load that failed, and may have taken a slot all the same."""
    ran_after: int
    idle_since: int
    """Both are ticks. vLLM last ran it between the two, unless it is in use."""
    may_linger: bool = False
    """A request was aborted, and vLLM does not say when it has dropped it."""


@dataclass
class Use:
    model: str
    note_token: Callable[[], None] = lambda: None
    has_finished: bool = False


class Residents:
    def __init__(
        self, client: VllmClient, base_model: str, slots: int, folder: Path, *, can_mix: bool
    ) -> None:
        self._client, self._base_model, self._capacity = client, base_model, slots
        self._folder, self._can_mix, self._phases = folder, can_mix, Phases()
        self._residents: list[_Resident] = []
        self._slots: dict[int, _Resident] = {}
        """Two adapters of one digest share a resident."""
        self._tick = itertools.count().__next__
        self._loading = asyncio.Lock()

    async def load(self, slot: int, adapter: PlainLora) -> None:
        self._slots.pop(slot, None)
        async with self._loading:
            resident = next((r for r in self._residents if r.name == adapter.name), None)
            self._slots[slot] = resident or await self._add(adapter)

    def use(self, slot: int | None) -> AbstractAsyncContextManager[Use]:
        """Around a request."""
        return self._use(None if slot is None else self._slots[slot])

    @asynccontextmanager
    async def _use(self, resident: _Resident | None) -> AsyncIterator[Use]:
        await self._phases.enter(self._can_mix or resident is None)
        use, sent = Use(resident.name or "" if resident else self._base_model), self._tick()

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

    async def _add(self, adapter: PlainLora) -> _Resident:
        folder = self._folder / adapter.name
        try:
            await asyncio.to_thread(adapter.write, folder)
            if len(self._residents) == self._capacity:
                await self._make_room()
            self._residents.append(resident := _Resident(None, self._tick(), 0))
            try:
                await self._client.load(adapter.name, folder)
            except Refusal as refusal:
                raise AdapterRefused("EngineRefused", f"vLLM refuses it: {refusal}") from None
            finally:
                resident.idle_since = self._tick()
        except Exception:
            await _remove(folder)
            raise
        resident.name = adapter.name
        return resident

    async def _make_room(self) -> None:
        spare = (each for each in self._residents if each not in self._slots.values())
        # One without a name cannot be run, so it has to be the first to go.
        leaver = min(spare, key=lambda each: (bool(each.name), each.idle_since))
        if leaver.may_linger:
            await self._run(None)  # vLLM takes calls in order, so the abort has gone before it.
            leaver.idle_since, leaver.may_linger = self._tick(), False
        # Several failed loads may have slots, and all of them must be older than the others.
        since = max(r.idle_since for r in self._residents if r is leaver or not r.name)
        older = [r for r in self._residents if r is not leaver and r.name and r.ran_after < since]
        await asyncio.gather(*map(self._run, older))
        if leaver.name:
            try:
                await self._client.unload(leaver.name)
            except Refusal as refusal:
                if refusal.status != 404:
                    raise
            await _remove(self._folder / leaver.name)
        self._residents.remove(leaver)

    async def _run(self, resident: _Resident | None) -> None:
        async with self._use(resident) as use:
            body = completion_body(use.model, [0], Sampling(max_tokens=1), "lorakeet")
            await whole_reply(self._client, body)
            use.note_token()
            use.has_finished = True


async def _remove(folder: Path) -> None:
    await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
