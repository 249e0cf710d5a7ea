"""Runs vLLM's tiers on a thread of their own, so that no copy or disk holds up the event loop."""

import asyncio
import itertools
import threading
from collections.abc import Callable, Mapping
from functools import partial

from lorakeet_connector.messages import STORED_TOKENS, TICKET
from lorakeet_core.protocol.digests import digest_fields
from lorakeet_core.protocol.purges import Purges
from lorakeet_core.protocol.state_stream import TierStats
from lorakeet_core.types import Json
from lorakeet_node_agent.engines.base import CachePolicy
from lorakeet_node_agent.engines.commands import CommandQueue
from lorakeet_node_agent.engines.vllm.tiers.ranks import Ranks
from lorakeet_node_agent.engines.vllm.tiers.transfers import Ticket, Transfers
from lorakeet_node_agent.kv.local_io import CLOSE_SECONDS, LocalTierIO
from lorakeet_node_agent.kv.options import TierOptions

_IDLE_SECONDS = 0.25
_TICKET_NUMBERS = itertools.count()

OnChange = Callable[[Mapping[str, dict[bytes, bool]], dict[str, TierStats]], None]
"""Is given the landmarks that have entered or left each tier, and the tiers' statistics."""


class TierService:
    """The event loop calls every method, and is where the callbacks run."""

    def __init__(self, ranks: Ranks, model_identity: str, options: TierOptions) -> None:
        self._ranks = ranks
        self._commands = CommandQueue()
        # Routers' keys are the same for every layout, so it is the files that tell layouts apart.
        fields = [("model", model_identity), ("block", str(ranks.block_tokens))]
        fields += [("rank", layout) for layout in ranks.layouts]
        identity = digest_fields((label, value.encode()) for label, value in fields)
        self._io = LocalTierIO(identity, ranks, wake=lambda: self._commands.put(self._settle))
        self._transfers = Transfers(options, self._io, ranks.finish)
        self._store = self._transfers.store
        self._thread: threading.Thread | None = None

    async def open_disks(self) -> None:
        """Wait briefly for the disks, or raise SetupError. Call it before `start`."""
        await asyncio.to_thread(self._store.open_disks, lambda: self._commands.run(_IDLE_SECONDS))

    def start(self, on_change: OnChange, on_crash: Callable[[Exception], None]) -> None:
        on_loop: Callable[..., object] = asyncio.get_running_loop().call_soon_threadsafe
        take = self._transfers.take
        self._ranks.on_transfer = lambda transfer: self._commands.put(partial(take, transfer))
        self._ranks.lost.add_done_callback(lambda lost: self._commands.put(lost.result))
        callbacks = partial(on_loop, on_change), partial(on_loop, on_crash)
        self._thread = threading.Thread(None, self._serve, "kv-tiers", callbacks, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._commands.stop()
        if self._thread:
            self._thread.join(CLOSE_SECONDS)
        self._io.close()

    async def begin(self, ticket: Ticket, prefill_seconds_per_token: float = 0.0) -> Json:
        """Look a request up, and return the fields to add to its body. `end` must follow."""

        ticket.name = f"{self._ranks.session}.{next(_TICKET_NUMBERS)}"

        def begin() -> int | None:
            self._store.loader.prefill_seconds_per_token = prefill_seconds_per_token
            return self._transfers.begin(ticket)

        if (tokens := await self._commands.call(begin)) is None:
            return {}
        return {"kv_transfer_params": {TICKET: ticket.name, STORED_TOKENS: tokens}}

    def end(self, ticket: Ticket, *, has_replied: bool) -> None:
        self._commands.put(partial(self._transfers.end, ticket, has_replied))

    def set_policy(self, policy: CachePolicy) -> None:
        self._commands.put(partial(self._store.set_policy, policy.ranks, policy.wants))

    async def configure(self, options: TierOptions) -> None:
        await self._commands.call(partial(self._store.configure, options))

    async def purge(self, purges: Purges) -> str | None:
        return await self._commands.call(partial(self._store.purge, purges))

    async def flush(self) -> None:
        await self._commands.until_done(self._transfers.flush)

    def _settle(self) -> None:
        self._io.settle()

    def _serve(self, on_change: OnChange, on_crash: Callable[[Exception], None]) -> None:
        reported = None
        is_busy = True
        try:
            while self._commands.run(0 if is_busy else _IDLE_SECONDS):
                self._io.settle()
                self._transfers.poll()
                is_busy = self._store.has_pending_work
                landmarks = self._store.take_landmarks()
                stats = self._store.stats()
                if landmarks or stats != reported:
                    reported = stats
                    on_change(landmarks, stats)
        except Exception as error:
            on_crash(error)
