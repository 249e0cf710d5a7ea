"""Continuous batching: which tokens of which sequences run in each step. It holds no tensors."""

from collections import deque
from dataclasses import dataclass

from lorakeet_core.block_keys import BLOCK_TOKENS, block_keys, reusable_blocks
from lorakeet_core.wire import Output
from lorakeet_node_agent.engine.blocks import BlockAllocator
from lorakeet_node_agent.engine.interface import EngineRequest


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Sequence:
    def __init__(self, request: EngineRequest) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.keys = block_keys(request.root_key, self.tokens)
        self.blocks: list[int] = []
        self.computed = 0
        """The leading tokens whose KV is in `blocks`."""
        self.cached_tokens: int | None = None

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if len(self.tokens) % BLOCK_TOKENS == 0:
            parent = self.keys[-1] if self.keys else self.request.root_key
            self.keys += block_keys(parent, self.tokens[-BLOCK_TOKENS:])


@dataclass(frozen=True)
class Chunk:
    """The positions from `start` up to `end` of one sequence."""

    sequence: Sequence
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.tokens)


class Scheduler:
    def __init__(self, allocator: BlockAllocator, step_tokens: int) -> None:
        """`step_tokens` bounds the prompt tokens of a step, and so the pause in other replies."""
        self.allocator = allocator
        self.hit_tokens = 0
        self.preemptions = 0
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._step_tokens = step_tokens

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, request: EngineRequest) -> None:
        self.waiting.append(Sequence(request))

    def remove(self, request_id: str) -> bool:
        for sequences in (self.running, self.waiting):
            for sequence in sequences:
                if sequence.request.id == request_id:
                    sequences.remove(sequence)
                    self._release(sequence)
                    return True
        return False

    def schedule(self) -> list[Chunk]:
        """Every decoding sequence, then as much prefill as fits, oldest first."""
        self._grow_running()
        chunks: list[Chunk] = []
        budget = self._step_tokens
        while len(chunks) < len(self.running) or (budget and self._start_next(chunks)):
            sequence = self.running[len(chunks)]
            size = len(sequence.tokens) - sequence.computed
            if size > 1:
                size = min(size, budget)
                budget -= size
            chunks.append(Chunk(sequence, sequence.computed, sequence.computed + size))
        return [chunk for chunk in chunks if chunk.size]

    def commit(self, chunk: Chunk) -> None:
        """Record that a chunk has run, and offer the blocks that it filled for reuse."""
        sequence = chunk.sequence
        sequence.computed = chunk.end
        for index in range(chunk.start // BLOCK_TOKENS, chunk.end // BLOCK_TOKENS):
            block = sequence.blocks[index]
            sequence.blocks[index] = self.allocator.publish(block, sequence.keys[index])

    def extend(self, sequence: Sequence, token: int) -> Output:
        sequence.append(token)
        request, cached = sequence.request, sequence.cached_tokens or 0
        stopped = token in request.sampling.stop_tokens
        if not stopped and len(sequence.tokens) - len(request.prompt) < request.sampling.max_tokens:
            return Output((token,), cached)
        self.remove(request.id)
        return Output((token,), cached, "stop" if stopped else "length")

    def _grow_running(self) -> None:
        """Give each sequence a block for its next token, preempting the newest if need be."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            missing = blocks_for(len(sequence.tokens)) - len(sequence.blocks)
            if (fresh := self.allocator.acquire((), missing)) is not None:
                sequence.blocks += fresh
                index += 1
            else:
                # Its full blocks stay cached, so it may resume without running them again.
                newest = self.running.pop()
                self._release(newest)
                self.waiting.appendleft(newest)
                self.preemptions += 1

    def _start_next(self, scheduled: list[Chunk]) -> bool:
        if not self.waiting:
            return False
        sequence = self.waiting[0]
        reusable = sequence.keys[: reusable_blocks(len(sequence.tokens))]
        cached = self.allocator.match(reusable)
        if len(cached) < len(reusable) and _fills(scheduled, len(cached), reusable[len(cached)]):
            return False  # One step from now, that block is a hit.
        blocks = self.allocator.acquire(cached, blocks_for(len(sequence.tokens)) - len(cached))
        if blocks is None:
            return False
        sequence.blocks, sequence.computed = blocks, len(cached) * BLOCK_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.hit_tokens += sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _release(self, sequence: Sequence) -> None:
        self.allocator.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0


def _fills(chunks: list[Chunk], index: int, key: bytes) -> bool:
    return any(
        index < chunk.end // BLOCK_TOKENS and chunk.sequence.keys[index] == key for chunk in chunks
    )
