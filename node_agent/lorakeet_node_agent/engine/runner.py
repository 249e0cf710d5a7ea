"""Runs one scheduled step as one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorakeet_node_agent.engine.layers import Layers, row_order
from lorakeet_node_agent.engine.llama import Llama
from lorakeet_node_agent.engine.lora_slots import Slots
from lorakeet_node_agent.engine.sampler import NO_TOKEN, Sampler, sample
from lorakeet_node_agent.engine.scheduler import Chunk
from lorakeet_node_agent.engine.steering import Notes, steer
from lorakeet_node_agent.engine.streams import Moment
from lorakeet_node_agent.engine.uploads import upload


class Step:
    """A forward pass that a GPU may still be working on."""

    def __init__(
        self,
        chunks: list[Chunk],
        sampling: list[Chunk],
        tokens: Tensor,
        start: Moment,
        notes: Notes,
    ) -> None:
        self.chunks, self.sampling, self.tokens, self.notes = chunks, sampling, tokens, notes
        self._on_host = tokens.to("cpu", non_blocking=True)
        self._start, self.end = start, Moment(tokens.device)

    def wait(self) -> list[tuple[Chunk, int | None]]:
        """The next token of each chunk that sampled, or None if its logits are not finite."""
        self.end.wait()
        tokens = (None if token == NO_TOKEN else token for token in self._on_host.tolist())
        pairs = zip(self.sampling, tokens, strict=True)
        return [(chunk, token) for chunk, token in pairs if chunk.sequence not in self.notes.late]

    @property
    def seconds(self) -> float:
        """Once it has been waited for."""
        return self.end.seconds_since(self._start)


@dataclass
class Runner:
    model: Llama
    blocks: Tensor
    slots: Slots
    layers: Layers
    sample: Sampler = sample

    @torch.inference_mode()
    def launch(self, chunks: Sequence[Chunk], last: Step | None = None) -> Step:
        """The tokens that `last` samples need not have reached the host."""
        start, ordered = Moment(self.model.device), sorted(chunks, key=row_order)
        sampling = [chunk for chunk in ordered if chunk.samples]
        pieces = self.forward(self._tokens(ordered, last), ordered)
        sampled, row = [torch.empty(0, dtype=torch.long, device=self.model.device)], 0
        notes = Notes()
        for logits in pieces:
            sampled.append(steer(self.sample, logits, sampling[row : row + len(logits)], notes))
            row += len(logits)
        return Step(ordered, sampling, torch.cat(sampled), start, notes)

    def forward(self, tokens: Tensor, chunks: Sequence[Chunk]) -> list[Tensor]:
        """The logits of the chunks that sample."""
        changed = self.slots.extras_of((c.sequence.request.slot, c.size) for c in chunks)
        hidden = self.layers.run(self.model.embed(tokens, changed), chunks)
        if not len(hidden):
            return []
        changed = self.slots.extras_of((c.sequence.request.slot, 1) for c in chunks if c.samples)
        return self.model.logits(hidden, changed)

    def _tokens(self, chunks: Sequence[Chunk], last: Step | None) -> Tensor:
        sampled_in = {
            chunk.sequence: row for row, chunk in enumerate(last.sampling if last else ())
        }
        known: list[int] = []
        for chunk in chunks:
            known += chunk.sequence.tokens[chunk.start : chunk.end]
            if chunk.samples and chunk.sequence in sampled_in:
                known[-1] = ~sampled_in[chunk.sequence]
        tokens = upload(known, self.model.device)
        if last is None or not sampled_in:
            return tokens
        # NO_TOKEN becomes any token: that sequence ends as soon as the host sees it.
        return torch.where(tokens < 0, last.tokens[(~tokens).clamp(min=0)], tokens).clamp(min=0)
