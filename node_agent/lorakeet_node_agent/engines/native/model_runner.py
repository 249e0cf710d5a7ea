"""The model runner, which runs each scheduled step as one forward pass and samples its tokens."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorakeet_core.protocol.generate import Logprobs
from lorakeet_node_agent.engines.native.device import DeviceEvent, upload
from lorakeet_node_agent.engines.native.layers import Layers, row_order, sampling_rows
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.logits_processors import LogitsProcessor, LogitsState
from lorakeet_node_agent.engines.native.sampler import NO_TOKEN, Sampler, sample
from lorakeet_node_agent.engines.native.scheduler import Chunk, Sequence
from lorakeet_node_agent.engines.native.slots import Slots


@dataclass(eq=False)
class Step:
    """A forward pass that a GPU may still be working on."""

    chunks: list[Chunk]
    sampling: list[Chunk]
    tokens: Tensor
    start: DeviceEvent
    logits_state: LogitsState

    def __post_init__(self) -> None:
        self._on_host = self.tokens.to("cpu", non_blocking=True)
        self.end = DeviceEvent(self.tokens.device)

    def wait(self) -> list[tuple[Chunk, int | None]]:
        """Return each sampling chunk with its token, or with None if its logits are not finite."""
        self.end.wait()
        return [
            (chunk, None if token == NO_TOKEN else token)
            for chunk, token in zip(self.sampling, self._on_host.tolist(), strict=True)
            if chunk.sequence not in self.logits_state.late
        ]

    def logprobs(self) -> dict[Sequence, Logprobs]:
        """Return the logprobs that were asked for. Call it after `wait`."""
        return dict(pair for each in self.logits_state.logprobs for pair in each.read().items())

    @property
    def seconds(self) -> float:
        """The step's time on the device, which is known only after `wait`."""
        return self.end.seconds_since(self.start)


@dataclass
class ModelRunner:
    model: Llama
    blocks: Tensor
    slots: Slots
    layers: Layers
    sample: Sampler = sample
    logits_processor: LogitsProcessor = field(default_factory=LogitsProcessor)

    @torch.inference_mode()
    def launch(self, chunks: list[Chunk], last: Step | None = None) -> Step:
        """Start a step, without waiting for the tokens that the `last` step samples.

        If this fails, the same chunks can be launched again.
        """
        start = DeviceEvent(self.model.device)
        ordered = sorted(chunks, key=row_order)
        sampling = [chunk for chunk in ordered if chunk.samples]
        tokens = self._tokens(ordered, last)
        state = LogitsState()
        try:
            sampled = self._sample(tokens, ordered, sampling, state)
            return Step(ordered, sampling, sampled, start, state)
        except Exception:
            state.return_masks()
            raise

    def forward(self, tokens: Tensor, chunks: list[Chunk]) -> list[Tensor]:
        """Return the logits of the chunks that sample, in pieces by vocabulary size."""
        hidden = self.layers.run(self.model.embed(tokens, self.slots.extras_of(chunks)), chunks)
        if not len(hidden):
            return []
        sampling = (chunk for chunk in chunks if chunk.samples)
        return self.model.logits(hidden, self.slots.extras_of(sampling, one_row_each=True))

    def _sample(
        self, tokens: Tensor, chunks: list[Chunk], sampling: list[Chunk], state: LogitsState
    ) -> Tensor:
        pieces = self.forward(tokens, chunks)
        if len(tokens) > len(sampling):
            tokens = tokens[upload(sampling_rows(chunks), tokens.device)]
        process = self.logits_processor.process_and_sample
        sampled = [tokens[:0]]
        first = 0
        for logits in pieces:
            rows = slice(first, first + len(logits))
            sampled.append(process(self.sample, logits, sampling[rows], tokens[rows], state))
            first = rows.stop
        return torch.cat(sampled)

    def _tokens(self, chunks: list[Chunk], last: Step | None) -> Tensor:
        """Return the step's input tokens, some of which `last` may still be sampling."""
        # A token that is only on the device is written as ~row, for its row in `last.tokens`.
        pending = {chunk.sequence: ~row for row, chunk in enumerate(last.sampling if last else ())}
        known: list[int] = []
        for chunk in chunks:
            known += chunk.sequence.tokens[chunk.start : chunk.end]
            if chunk.sequence in pending and chunk.samples:
                known[-1] = pending[chunk.sequence]
        tokens = upload(known, self.model.device)
        if last is None or not pending:
            return tokens
        # NO_TOKEN may become any token, since that sequence ends as soon as the host sees it.
        return torch.where(tokens < 0, last.tokens[(~tokens).clamp(min=0)], tokens).clamp(min=0)
