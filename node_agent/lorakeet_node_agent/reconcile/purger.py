"""Carries out the purges of the desired state, and reports which are done."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Set
from contextlib import suppress
from dataclasses import dataclass, replace

from lorakeet_core.protocol.generate import GenerateRequest
from lorakeet_core.protocol.purges import Purges, PurgeStatus, Tenancy
from lorakeet_core.runtime.backoff import backoff
from lorakeet_node_agent.engines.base import Engine
from lorakeet_node_agent.prompt_keys import forget_prompts
from lorakeet_node_agent.reconcile.reconciler import Reconciler

# A pass goes through every cached block, so passes that find a purge unfinished come ever later.
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 10.0
# However often they are asked for, a pause is this many times as long as the pass before it.
REST_FACTOR = 5

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Purger:
    """Holds up no request. One from before a purge runs to its end, and its KV goes after that.

    Nothing records a purge as done. Each process does them all again, which erases nothing newer,
    since KV is labelled with the purge that it came after.
    """

    engine: Engine
    reconciler: Reconciler
    requests: Callable[[], Iterable[GenerateRequest]]
    forget_grammars: Callable[[Set[str]], Awaitable[None]]
    on_change: Callable[[PurgeStatus], None]

    def __post_init__(self) -> None:
        self._purges = Purges()
        self._status = PurgeStatus(caveat=self.engine.info.purge_caveat)
        self._due: set[str] = set()
        """The namespaces that need a pass."""
        self._has_news = asyncio.Event()

    def follow(self, purges: Purges | None) -> None:
        if purges is not None and purges != self._purges:
            self._due |= purges.missing_from(self._purges)
            self._purges = purges
            self._has_news.set()

    def note_end(self, request: GenerateRequest) -> None:
        """A router that has yet to hear of a purge may send such a request at any time."""
        if self._covers(request):
            self._due.add(request.tenant)
            self._has_news.set()

    async def run(self) -> None:
        while await self._has_news.wait():
            self._has_news.clear()
            for pause in backoff(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS):
                started = time.monotonic()
                is_done = await self._make_pass()
                rest = REST_FACTOR * (time.monotonic() - started)
                await asyncio.sleep(min(rest, LONGEST_PAUSE_SECONDS))
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if is_done else pause):
                        await self._has_news.wait()
                    break

    async def _make_pass(self) -> bool:
        """Erase all that can go now, and return whether that was everything."""
        purges = self._purges
        namespaces = self._due
        self._due = set()
        # These are counted first, since one that ends during the pass may leave blocks behind.
        running = sum(map(self._covers, self.requests()))
        files = self.reconciler.erase_deleted(namespaces)
        digests = {revision.digest for revision in self.reconciler.pool.known}
        kv = await self.engine.purge(purges, digests)
        await self.forget_grammars(namespaces)
        forget_prompts()
        replies = f"requests from before the purge, of which it has {running}" if running else None
        if cause := replies or files or kv:
            self._due |= namespaces
            self._report(replace(self._status, waits_for=cause))
            return False
        if count := len(purges.missing_from(self._status.done)):
            log.info("%d more of the %d purges are done", count, len(purges.ids))
        self._report(replace(self._status, done=purges, waits_for=""))
        return True

    def _covers(self, request: GenerateRequest) -> bool:
        return self._purges.covers(Tenancy(request.tenant, request.purge))

    def _report(self, status: PurgeStatus) -> None:
        if status != self._status:
            self._status = status
            self.on_change(status)
