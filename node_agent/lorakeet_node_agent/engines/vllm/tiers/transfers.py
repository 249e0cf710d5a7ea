"""Serves the connector's loads and saves from a tier store. One thread calls it."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lorakeet_connector import messages
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, token_array
from lorakeet_core.protocol.common import DEVICE
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.kv.eviction import Chain
from lorakeet_node_agent.kv.io import TierIO
from lorakeet_node_agent.kv.load import MAX_ATTEMPTS, Load
from lorakeet_node_agent.kv.options import TierOptions
from lorakeet_node_agent.kv.store import TierStore
from lorakeet_node_agent.prompt_keys import prompt_keys

# vLLM's blocks wait this long for room in a slow disk's queue. What is left then is dropped.
SAVE_SECONDS = 2.0

Finish = Callable[[messages.Load | messages.Save, int], None]
"""Gives a transfer's blocks back to vLLM, with the number of them that were loaded."""


@dataclass(eq=False)
class Ticket:
    """What the tiers know of one request, from its look-up to its save."""

    request: EngineRequest
    name: str = ""
    keys: list[bytes] = field(default_factory=list)
    """The key of each of the prompt's full blocks."""
    device_tokens: int | None = None
    """What vLLM had on its device. It says so only if it asks for a load."""
    loaded_tokens: Counter[str] = field(default_factory=Counter)
    load: Load | None = None
    attempts: int = 0
    load_began: float = 0.0
    load_ended: float = 0.0
    has_ended: bool = False

    def hit_tokens(self, otherwise_on_device: int) -> dict[str, int]:
        """Return the cached tokens by tier. They are settled once the first token has come."""
        on_device = otherwise_on_device if self.device_tokens is None else self.device_tokens
        hits = Counter({DEVICE: on_device}) + self.loaded_tokens
        if hits.total() == len(self.request.prompt):
            hits[next(reversed(hits))] -= 1  # The last token ran again.
        return dict(hits)


@dataclass(eq=False)
class _Saving:
    save: messages.Save
    block_of: dict[bytes, int]
    deadline: float


class Transfers:
    """Saves each request as it ends, since vLLM gives no warning of what it will evict."""

    def __init__(self, options: TierOptions, io: TierIO, finish: Finish) -> None:
        self.store = TierStore(options, io, self._find_on_device)
        self._block_tokens = io.block_tokens
        self._finish = finish
        self._tickets: dict[str, Ticket] = {}
        self._saving: list[_Saving] = []
        self._flushes: list[tuple[set[str], Callable[[], None]]] = []

    def begin(self, ticket: Ticket) -> int | None:
        """Return how many of the prompt's tokens can be loaded, or None if no tier wants it."""
        request = ticket.request
        ticket.keys = self._keys(request, request.prompt)
        # KV alone gives no logits, so a prompt that is to be scored runs whole.
        is_scored = request.sampling.prompt_logprobs is not None
        load = None if is_scored else self.store.look_up(ticket.keys, 0)
        most = (len(request.prompt) + request.sampling.max_tokens) // self._block_tokens
        if not (load or any(t.is_on and not t.is_too_short(most) for t in self.store.tiers)):
            return None
        self._tickets[ticket.name] = ticket
        # The last token must run, to give logits, though the rest of its block can be loaded.
        return min(load.end * self._block_tokens, len(request.prompt) - 1) if load else 0

    def end(self, ticket: Ticket, has_replied: bool) -> None:
        """Note that a request has ended. vLLM will save it only if it has drawn a token."""
        ticket.has_ended = True
        if ticket.load:
            ticket.load.cancel()
        if not has_replied:
            self._tickets.pop(ticket.name, None)

    def take(self, transfer: messages.Load | messages.Save) -> None:
        if (ticket := self._tickets.get(transfer.ticket)) is None:
            self._finish(transfer, 0)
        elif isinstance(transfer, messages.Load):
            ticket.device_tokens = transfer.start * self._block_tokens
            ticket.load_began = time.monotonic()
            self._load(ticket, transfer)
        else:
            del self._tickets[ticket.name]
            self._save(ticket, transfer)

    def flush(self, on_done: Callable[[], None]) -> None:
        """Write RAM to the disks, once vLLM has handed over the requests that have just ended."""
        self._flushes.append(({n for n, t in self._tickets.items() if t.has_ended}, on_done))

    def poll(self) -> None:
        for flush in list(self._flushes):
            awaited, on_done = flush
            if awaited.isdisjoint(self._tickets):
                self._flushes.remove(flush)
                self.store.flush(on_done)
        self.store.poll()
        for saving in [saving for saving in self._saving if self._is_over(saving)]:
            self._saving.remove(saving)
            self._finish(saving.save, 0)

    def _load(self, ticket: Ticket, asked: messages.Load) -> None:
        """Load what is still missing. After a fault, another tier may have it."""
        loaded = ticket.loaded_tokens.total() // self._block_tokens
        keys = ticket.keys[: asked.start + len(asked.blocks)]
        is_wanted = not ticket.has_ended and ticket.attempts < MAX_ATTEMPTS
        load = self.store.look_up(keys, asked.start + loaded) if is_wanted else None
        ticket.load = load
        if load is None:
            ticket.load_ended = time.monotonic()
            self._finish(asked, loaded)
            return

        def on_done() -> None:
            for tier, blocks in load.loaded_by_tier.items():
                ticket.loaded_tokens[tier] += blocks * self._block_tokens
            ticket.attempts = MAX_ATTEMPTS if load.is_late else ticket.attempts + 1
            self._load(ticket, asked)

        self.store.load(load, lambda: asked.blocks[loaded:], on_done)

    def _save(self, ticket: Ticket, save: messages.Save) -> None:
        request = ticket.request
        if self.store.purges.covers(request.tenancy):
            self._finish(save, 0)
            return
        tokens = token_array(request.prompt) + token_array(save.reply)
        keys = self._keys(request, tokens)[: len(save.blocks)]
        deadline = self.store.policy.now + SAVE_SECONDS
        self._saving.append(_Saving(save, dict(zip(keys, save.blocks, strict=True)), deadline))
        if keys:
            use = self.store.note_use(
                keys, request.prompt, request.revision, request.activation, request.tenancy
            )
            self.store.save(Chain(keys, use, own=len(keys)))

    def _is_over(self, saving: _Saving) -> bool:
        if self.store.stager.copies_from(saving.save.blocks):
            return False
        backlog = (run for tier in self.store.tiers for run in tier.backlog)
        is_needed = any(run.keys[0] in saving.block_of for run in backlog)
        return not is_needed or self.store.policy.now >= saving.deadline

    def _find_on_device(self, key: bytes) -> int | None:
        return next((s.block_of[key] for s in self._saving if key in s.block_of), None)

    def _keys(self, request: EngineRequest, tokens: Sequence[int]) -> list[bytes]:
        """Return a key for each of vLLM's full blocks: the last of our keys in it."""
        span = self._block_tokens // BLOCK_TOKENS
        return prompt_keys(request.root_key, tokens, request.activation)[span - 1 :: span]
