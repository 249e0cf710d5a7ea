"""Runs one scheduled step as one forward pass."""

from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor

from lorakeet_core.protocol.generate import Logprobs
from lorakeet_node_agent.engines.native.device import Moment, upload
from lorakeet_node_agent.engines.native.layers import Layers, row_order, sampling_rows
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.logits_processors import LogitsProcessor, Notes
from lorakeet_node_agent.engines.native.lora import Slots
from lorakeet_node_agent.engines.native.sampler import NO_TOKEN, Sampler, sample
from lorakeet_node_agent.engines.native.scheduler import Chunk, Sequence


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
        self.chunks = chunks
        self.sampling = sampling
        self.tokens = tokens
        self.notes = notes
        self._on_host = tokens.to("cpu", non_blocking=True)
        self._start = start
        self.end = Moment(tokens.device)

    def wait(self) -> list[tuple[Chunk, int | None]]:
        """The next token of each chunk that sampled, or None if its logits are not finite."""
        self.end.wait()
        return [
            (chunk, None if token == NO_TOKEN else token)
            for chunk, token in zip(self.sampling, self._on_host.tolist(), strict=True)
            if chunk.sequence not in self.notes.late
        ]

    def logprobs(self) -> dict[Sequence, Logprobs]:
        """Once it has been waited for."""
        return dict(chain.from_iterable(each.read().items() for each in self.notes.logprobs))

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
    logits_processor: LogitsProcessor = field(default_factory=LogitsProcessor)

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk], last: Step | None = None) -> Step:
        """The tokens that `last` samples need not have reached the host.

        If this fails, the same chunks can be launched again.
        """
        start = Moment(self.model.device)
        ordered = sorted(chunks, key=row_order)
        sampling = [chunk for chunk in ordered if chunk.samples]
        tokens = self._tokens(ordered, last)
        notes = Notes()
        try:
            sampled = self._sample(tokens, ordered, sampling, notes)
            return Step(ordered, sampling, sampled, start, notes)
        except Exception:
            notes.return_masks()
            raise

    def forward(self, tokens: Tensor, chunks: list[Chunk]) -> list[Tensor]:
        """The logits of the chunks that sample."""
        hidden = self.layers.run(self.model.embed(tokens, self.slots.extras_of(chunks)), chunks)
        if not len(hidden):
            return []
        return self.model.logits(hidden, self.slots.extras_of_sampling(chunks))

    def _sample(
        self, tokens: Tensor, chunks: list[Chunk], sampling: list[Chunk], notes: Notes
    ) -> Tensor:
        pieces = self.forward(tokens, chunks)
        if len(tokens) > len(sampling):
            tokens = tokens[upload(sampling_rows(chunks), tokens.device)]
        sampled = [tokens[:0]]
        first = 0
        for logits in pieces:
            rows = slice(first, first + len(logits))
            sampled.append(
                self.logits_processor.steer(
                    self.sample, logits, sampling[rows], tokens[rows], notes
                )
            )
            first = rows.stop
        return torch.cat(sampled)

    def _tokens(self, chunks: list[Chunk], last: Step | None) -> Tensor:
        """A token that is still on the device stands as the complement of its row there."""
        pending = {chunk.sequence: ~row for row, chunk in enumerate(last.sampling if last else ())}
        known: list[int] = []
        for chunk in chunks:
            known += chunk.sequence.tokens[chunk.start : chunk.end]
            if chunk.sequence in pending and chunk.samples:
                known[-1] = pending[chunk.sequence]
        tokens = upload(known, self.model.device)
        if last is None or not pending:
            return tokens
        # NO_TOKEN becomes any token: that sequence ends as soon as the host sees it.
        return torch.where(tokens < 0, last.tokens[(~tokens).clamp(min=0)], tokens).clamp(min=0)
