"""Runs one scheduled step as one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from lorakeet_node_agent.engine.extras import Extras, stretches
from lorakeet_node_agent.engine.kv_cache import KvCache
from lorakeet_node_agent.engine.llama import Batch, Llama
from lorakeet_node_agent.engine.lora_slots import LoraSlots
from lorakeet_node_agent.engine.sampler import sample
from lorakeet_node_agent.engine.scheduler import Chunk


@dataclass(frozen=True)
class Runner:
    model: Llama
    cache: KvCache
    slots: LoraSlots

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk]) -> list[tuple[Chunk, int | None]]:
        """The next token of each chunk that reaches its sequence's end."""
        ordered = sorted(chunks, key=_row_order)
        pieces = self.model.forward(self.batch(ordered), self.cache, self.slots)
        sampling = [chunk for chunk in ordered if chunk.samples]
        draws = [(chunk.sequence.request.sampling, chunk.end) for chunk in sampling]
        tokens: list[int | None] = []
        for logits in pieces:
            tokens += sample(logits, draws[len(tokens) : len(tokens) + len(logits)])
        if self.cache.blocks.is_cuda:
            # Other streams copy blocks between steps, and one that samples nothing may still run.
            torch.cuda.current_stream(self.cache.blocks.device).synchronize()
        return list(zip(sampling, tokens, strict=True))

    def batch(self, chunks: Sequence[Chunk]) -> Batch:
        def tensor(numbers: list[int]) -> torch.Tensor:
            return torch.tensor(numbers, dtype=torch.long, device=self.cache.blocks.device)

        def extras(chunk: Chunk) -> Extras | None:
            slot = chunk.sequence.request.slot
            return None if slot is None else self.slots.extras[slot]

        ends = accumulate(chunk.size for chunk in chunks)
        return Batch(
            tokens=tensor([t for c in chunks for t in c.sequence.tokens[c.start : c.end]]),
            positions=tensor([p for c in chunks for p in range(c.start, c.end)]),
            attention=self.cache.prepare(chunks),
            adapters=self.slots.prepare([(c.sequence.request.slot, c.size) for c in chunks]),
            extras=stretches((extras(c), c.size) for c in chunks),
            logit_rows=tensor([end - 1 for c, end in zip(chunks, ends, strict=True) if c.samples]),
            logit_extras=stretches((extras(c), 1) for c in chunks if c.samples),
        )


def _row_order(chunk: Chunk) -> tuple[bool, int]:
    """Decoding rows first, and each kind by slot, so that adapters apply to long runs of rows."""
    slot = chunk.sequence.request.slot
    return chunk.size > 1, -1 if slot is None else slot
