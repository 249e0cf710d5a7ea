"""The scheduler: continuous batching with chunked prefill and preemption. It holds no tensors."""

from array import array
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal, Protocol

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS, block_keys, reusable_blocks, token_array
from lorakeet_core.protocol.common import DEVICE
from lorakeet_core.protocol.generate import Logprobs, Output
from lorakeet_node_agent.admission.fair_order import TokenUsage
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native.prefix_cache import TieredKVCache
from lorakeet_node_agent.engines.native.prefix_restore import PrefixHold
from lorakeet_node_agent.engines.native.step_budget import prompt_budget
from lorakeet_node_agent.prompt_keys import prompt_keys
from lorakeet_node_agent.stats import WaitTimeline

# This many waiting requests may have their prefixes restored ahead of their turn.
LOOKAHEAD = 16
_SHARE_DECAY_STEPS = 32
# A heavy tenant's steps are this much shorter, since another's new request waits for their end.
_HEAVY_STEP_DIVISOR = 4
# So few decoding sequences add next to nothing to a step that prefills.
_FEW_SEQUENCES = 4
# Shorter prompts overtake a prompt only until the engine has run this many times its length.
OVERTAKE_FACTOR = 16
# A decode step counts as this share of a full one, or replies could starve a prompt for hours.
_DECODING_SHARE = 1 / 32


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Sequence:
    """A request's state in the scheduler: its tokens, its block table and its progress."""

    def __init__(self, request: EngineRequest) -> None:
        self.request = request
        self.tokens = token_array(request.prompt)
        self.keys = prompt_keys(request.root_key, self.tokens, request.activation)
        self.adapter_start = request.activation.position if request.activation else 0
        """Tokens before this position run on the base model, whenever they are computed."""
        self.blocks = array("i")
        """The block table. It is an array, since each step copies it whole."""
        self.computed = 0
        """How many leading tokens have their KV in `blocks`."""
        self.cached_tokens: int | None = None
        self.hit_tokens: dict[str, int] = {}
        """The cached tokens, by the tier that they came from."""
        self.timeline: WaitTimeline | None = WaitTimeline()
        """What the sequence has waited for. It becomes None at the first token."""
        is_scored = request.sampling.prompt_logprobs is not None
        self.unscored = range(len(self.tokens) - 1 if is_scored else 0)
        """The positions whose logits have yet to score the prompt's next token."""
        self.scores: list[Logprobs] = []
        self.prefix_hold = self.new_prefix_hold()
        self.work_at_arrival = 0.0
        """How much work the engine had done when the sequence arrived, in prompt tokens."""
        self.has_ended = False
        self.needs_mask = True
        """Whether the sequence may run only once the grammar mask for its next token is ready."""
        self._awaits_token = False

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reply_start(self) -> int:
        """The position where the reply starts, which is inside the prompt if it was resumed."""
        logits_params = self.request.sampling.logits_params
        return len(self.request.prompt) - (logits_params.continued if logits_params else 0)

    @property
    def awaits_mask(self) -> bool:
        return self.needs_mask and self.request.masks is not None and self.request.masks.empty()

    def new_prefix_hold(self) -> PrefixHold:
        # KV alone gives no logits, so a position that is to be scored must run, cached or not.
        needed = self.unscored.start + 1 if self.unscored else len(self.tokens)
        keys = self.keys[: reusable_blocks(needed)]
        request = self.request
        return PrefixHold(keys, request.revision, request.activation, request.tenancy)

    def last_block_key(self) -> Hashable:
        """Return what identifies the KV of the block that has the prompt's last token."""
        request = self.request
        index = reusable_blocks(len(request.prompt))
        parent = self.keys[index - 1] if index else request.root_key
        return parent, request.activation, *request.prompt[index * BLOCK_TOKENS :]

    def await_token(self) -> None:
        """Append a placeholder for the token being sampled, unless the reply ends with it."""
        if len(self.tokens) + 1 < len(self.request.prompt) + self.request.sampling.max_tokens:
            self.tokens.append(0)
            self._awaits_token = True

    def append(self, token: int) -> None:
        if self._awaits_token:
            self.tokens.pop()
            self._awaits_token = False
        self.tokens.append(token)
        if len(self.tokens) % BLOCK_TOKENS == 0:
            parent = self.keys[-1] if self.keys else self.request.root_key
            block = self.tokens[-BLOCK_TOKENS:]
            self.keys += block_keys(parent, block, self.request.activation, len(self.keys))


@dataclass(slots=True)
class Chunk:
    """The positions of one sequence, from `start` up to `end`, that run in one step.

    They all lie on one side of the sequence's `adapter_start`.
    """

    sequence: Sequence
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def slot(self) -> int | None:
        sequence = self.sequence
        return sequence.request.slot if self.start >= sequence.adapter_start else None

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.tokens)

    @property
    def scored(self) -> range:
        unscored = self.sequence.unscored
        return range(max(self.start, unscored.start), min(self.end, unscored.stop))

    @property
    def kept_rows(self) -> int:
        """How many of its last rows the layers return, for their logits."""
        sequence = self.sequence
        return self.size if sequence.unscored else self.end == len(sequence.tokens)

    @property
    def written_blocks(self) -> "array[int]":
        return self.sequence.blocks[self.start // BLOCK_TOKENS : blocks_for(self.end)]


class BlockCopies(Protocol):
    def save(self, key: Hashable, block: int) -> None: ...

    def restore(self, key: Hashable, block: int) -> bool:
        """Fill the block with what was saved under this key. Return False if nothing was."""


class Scheduler:
    """Chooses which tokens of which sequences run in each step, and gives them KV blocks."""

    def __init__(
        self, kv_cache: TieredKVCache, step_tokens: int, last_blocks: BlockCopies | None = None
    ) -> None:
        """`step_tokens` bounds the prompt tokens of a step, and so the pause in other replies."""
        self.allocator = kv_cache.device
        self.hit_tokens = 0
        """How many prompt tokens were found on the device without a restore."""
        self.preemptions = 0
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.expected: dict[str, Sequence] = {}
        """The announced requests that still wait for a slot or for a place in the batch."""
        self.restoring: list[Sequence] = []
        """The sequences that the last step skipped because their prefixes are being restored."""
        self._kv_cache = kv_cache
        self._restorer = kv_cache.restorer
        self._last_blocks = last_blocks
        self._step_tokens = step_tokens
        self._work_done = 0.0
        self._skipped_tenant: str | None = None
        self._shares = TokenUsage(_SHARE_DECAY_STEPS * step_tokens)

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def expect(self, request: EngineRequest) -> None:
        self.expected[request.id] = Sequence(request)

    def add(self, request: EngineRequest) -> None:
        sequence = self.expected.pop(request.id, None) or Sequence(request)
        sequence.request = request
        sequence.work_at_arrival = self._work_done
        self.waiting.append(sequence)

    def remove(self, request_id: str) -> bool:
        """Drop a request and free its blocks. Return whether it was waiting or running."""
        if expected := self.expected.pop(request_id, None):
            self._release(expected)
        for sequences in (self.running, self.waiting):
            for sequence in sequences:
                if sequence.request.id == request_id:
                    sequences.remove(sequence)
                    sequence.has_ended = True
                    self._release(sequence)
                    return True
        return False

    def schedule(self) -> list[Chunk]:
        """Return the next step: every decoding sequence, then as much prefill as fits.

        The step is empty if all sequences are waiting for a restore or a grammar mask.
        """
        self._grow_running()
        decoding = (s for s in self.running if s.uncomputed == 1 and not s.awaits_mask)
        chunks = [Chunk(s, s.computed, s.computed + 1) for s in decoding]
        tokens = Counter([chunk.sequence.request.tenant for chunk in chunks])
        prefill = self._prefill(prompt_budget(self._step_tokens, len(chunks)))
        self._skipped_tenant = self._tenant_to_skip(tokens, prefill)
        if self._skipped_tenant is not None:
            del tokens[self._skipped_tenant]
            chunks = [c for c in chunks if c.sequence.request.tenant != self._skipped_tenant]
        for chunk in prefill:
            tokens[chunk.sequence.request.tenant] += chunk.size
            self._work_done += chunk.size
        if tokens:
            self._shares.charge(tokens)
        self.count_decoding(steps=1 if chunks else 0)
        self._restore_ahead()
        self._kv_cache.work_ahead()
        return chunks + prefill

    def lend_blocks(self, count: int) -> list[int]:
        """Take blocks for an adapter's pages. Within their budget, adapters come before KV."""
        while (blocks := self.allocator.lend(count)) is None:
            self._make_room()
        return blocks

    def count_decoding(self, steps: int) -> None:
        self._work_done += steps * self._step_tokens * _DECODING_SHARE

    def commit(self, chunk: Chunk) -> None:
        """Record that a chunk has run, and offer the blocks that it filled for reuse."""
        sequence = chunk.sequence
        sequence.computed = chunk.end
        if sequence.unscored and chunk.scored:
            sequence.unscored = range(chunk.end, sequence.unscored.stop)
        for index in range(chunk.start // BLOCK_TOKENS, chunk.end // BLOCK_TOKENS):
            block = sequence.blocks[index]
            sequence.blocks[index] = self.allocator.publish(block, sequence.keys, index)
        if self._last_blocks and chunk.size > 1 and chunk.end == len(sequence.request.prompt):
            last = sequence.blocks[reusable_blocks(chunk.end)]
            self._last_blocks.save(sequence.last_block_key(), last)

    def extend(self, sequence: Sequence, token: int, logprobs: tuple[Logprobs, ...] = ()) -> Output:
        """Append a sampled token, end the sequence if it is done, and return its output."""
        sequence.append(token)
        request = sequence.request
        finish: Literal["stop", "length"] | None = None
        if token in request.sampling.stop_tokens:
            finish = "stop"
        elif len(sequence.tokens) - len(request.prompt) >= request.sampling.max_tokens:
            finish = "length"
        if finish:
            self.remove(request.id)
        return Output((token,), sequence.cached_tokens or 0, finish, logprobs=logprobs)

    def _grow_running(self) -> None:
        """Give each sequence a block for its next token, preempting the newest if need be."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            missing = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
            if not missing:
                index += 1
            elif (fresh := self.allocator.acquire((), missing)) is not None:
                sequence.blocks.extend(fresh)
            else:
                self._make_room()

    def _make_room(self) -> None:
        """Free the blocks that waiting requests hold, or else preempt the newest sequence."""
        if not self._release_prefix_holds():
            # Its full blocks stay cached, so it may resume without running them again.
            newest = self.running.pop()
            self._release(newest)
            newest.prefix_hold = newest.new_prefix_hold()
            self.waiting.appendleft(newest)
            self.preemptions += 1

    def _prefill(self, step_budget: int) -> list[Chunk]:
        """Share the step's token budget among the prompts, and start those that get blocks."""
        prefilling = [sequence for sequence in self.running if sequence.uncomputed > 1]
        chunks: list[Chunk] = []
        budget = step_budget
        is_full = False
        self.restoring = []
        for sequence in self._prefill_order([*prefilling, *self.waiting]):
            if sequence.awaits_mask:
                continue
            if self._is_heavy(sequence):
                if not chunks:
                    budget = min(-(-self._step_tokens // _HEAVY_STEP_DIVISOR), step_budget)
                elif not self._is_heavy(chunks[0].sequence):
                    break  # This prompt would delay a light tenant's first token.
            if not sequence.blocks:
                if is_full or self._awaits_restore(sequence):
                    continue
                if self._awaits_shared_prefix(sequence, prefilling):
                    continue
                if not self._start(sequence):
                    is_full = True  # No later sequence may take the blocks that this one waits for.
                    continue
                prefilling.append(sequence)
            size = min(sequence.uncomputed, budget)
            if sequence.computed < sequence.adapter_start:
                size = min(size, sequence.adapter_start - sequence.computed)
            chunks.append(Chunk(sequence, sequence.computed, sequence.computed + size))
            if sequence.uncomputed > 1:
                budget -= size
            if not budget:
                break
        return chunks

    def _tenant_to_skip(self, decoding: Counter[str], prefill: list[Chunk]) -> str | None:
        """Return the tenant whose decoding skips this step, if any. None skips two in a row.

        A heavy tenant with most of the batch skips the step that gives a light one a first token.
        """
        gives_first_token = any(c.samples and not self._is_heavy(c.sequence) for c in prefill)
        if not (decoding and gives_first_token) or self._skipped_tenant is not None:
            return None
        ((tenant, count),) = decoding.most_common(1)
        has_most = count > max(decoding.total() // 2, _FEW_SEQUENCES)
        return tenant if has_most and self._shares.is_heavy(tenant) else None

    def _prefill_order(self, sequences: list[Sequence]) -> list[Sequence]:
        """Sort prompts: the least served tenant first, then its most urgent, then the shortest."""
        ranks = {s: self._kv_cache.store.policy.rank(s.request.revision) for s in sequences}
        lowest: dict[str, int] = {}
        most_urgent: dict[str, int] = {}
        for sequence, rank in ranks.items():
            tenant = sequence.request.tenant
            priority = sequence.request.priority
            lowest[tenant] = min(rank, lowest.get(tenant, rank))
            most_urgent[tenant] = min(priority, most_urgent.get(tenant, priority))

        def order(sequence: Sequence) -> tuple[float, int, float]:
            tenant = sequence.request.tenant
            left = sequence.uncomputed
            if ranks[sequence] > lowest[tenant]:
                left = 0  # Otherwise a later, shorter prompt of lower priority could overtake it.
            elif not sequence.blocks:
                left -= self.allocator.count_cached(sequence.prefix_hold.keys) * BLOCK_TOKENS
            # Counted from the tenant's own most urgent, a priority can only move a prompt back.
            behind = sequence.request.priority - most_urgent[tenant]
            return (
                self._shares.of(tenant),
                behind,
                sequence.work_at_arrival + OVERTAKE_FACTOR * left,
            )

        return sorted(sequences, key=order)

    def _awaits_shared_prefix(self, sequence: Sequence, prefilling: list[Sequence]) -> bool:
        """Return whether another sequence is computing this one's next block, so it will hit."""
        keys = sequence.prefix_hold.keys
        hits = self.allocator.count_cached(keys)
        return hits < len(keys) and any(keys[hits] in s.keys[hits : hits + 1] for s in prefilling)

    def _is_heavy(self, sequence: Sequence) -> bool:
        return self._shares.is_heavy(sequence.request.tenant)

    def _awaits_restore(self, sequence: Sequence) -> bool:
        if awaits := self._restorer.start_restore(sequence.prefix_hold):
            self.restoring.append(sequence)
        return awaits

    def _start(self, sequence: Sequence) -> bool:
        """Give a waiting sequence its blocks and start it. Return False if it must wait."""
        prefix_hold = sequence.prefix_hold
        cached = self.allocator.match(prefix_hold.keys)
        hits = len(cached)
        blocks = self.allocator.acquire(cached, blocks_for(len(sequence.tokens)) - hits)
        if blocks is None:
            if not self._release_prefix_holds(but=sequence):
                return False
            # The blocks just freed may let this sequence's own restore go on.
            return not self._awaits_restore(sequence) and self._start(sequence)
        self._restorer.release_hold(prefix_hold)
        sequence.blocks = array("i", blocks)
        sequence.computed = hits * BLOCK_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            sequence.hit_tokens = _hit_tokens(prefix_hold, hits)
            self.hit_tokens += sequence.hit_tokens.get(DEVICE, 0)
        self._restore_last_block(sequence, hits)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _restore_last_block(self, sequence: Sequence, hits: int) -> None:
        """Leave only the last token to run, if this very prompt has run lately."""
        length = len(sequence.request.prompt)
        if not self._last_blocks or sequence.unscored or hits != reusable_blocks(length):
            return
        if self._last_blocks.restore(sequence.last_block_key(), sequence.blocks[hits]):
            sequence.computed = length - 1

    def _restore_ahead(self) -> None:
        """Restore the next requests' prefixes, for as many as the device could hold together."""
        room = self.allocator.available - len(self.running)  # Each may soon need a block.
        for sequence in islice(chain(self.waiting, self.expected.values()), LOOKAHEAD):
            room -= blocks_for(len(sequence.tokens)) - len(sequence.prefix_hold.blocks)
            if room < 0:
                return
            self._restorer.start_restore(sequence.prefix_hold)

    def _release_prefix_holds(self, but: Sequence | None = None) -> bool:
        """Free the blocks that waiting requests hold, and return whether there were any.

        They stay cached, and are the last to be evicted. A restore under way is cut short for a
        running sequence, but not for a waiting one, which is passed as `but`.
        """
        holds = (s.prefix_hold for s in chain(self.waiting, self.expected.values()) if s is not but)
        holding = [hold for hold in holds if hold.blocks and not (but and hold.load)]
        for hold in reversed(holding):
            self._restorer.release_hold(hold)
        return bool(holding)

    def _release(self, sequence: Sequence) -> None:
        self._restorer.release_hold(sequence.prefix_hold)
        if sequence.blocks:
            request = sequence.request
            keys = sequence.keys[: sequence.computed // BLOCK_TOKENS]
            self._kv_cache.release(
                keys,
                sequence.blocks,
                request.prompt,
                request.revision,
                request.activation,
                request.tenancy,
            )
        sequence.blocks = array("i")
        sequence.computed = 0


def _hit_tokens(prefix_hold: PrefixHold, hits: int) -> dict[str, int]:
    """Split a hit by tier. Restored blocks may have been evicted since, or restored twice."""
    tokens = {}
    for tier, restored in (*prefix_hold.restored_by_tier.items(), (DEVICE, hits)):
        if blocks := min(restored, hits):
            tokens[tier] = blocks * BLOCK_TOKENS
            hits -= blocks
    return tokens
