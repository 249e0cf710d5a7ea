"""The model runner, which runs each scheduled step as one forward pass and samples its tokens."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorakeet_core.protocol.generate import Logprobs
from lorakeet_node_agent.engines.native.device import DeviceEvent, upload
from lorakeet_node_agent.engines.native.layers import Layers, row_order, sampling_rows
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.logits_processors import LogitsProcessor, LogitsState
from lorakeet_node_agent.engines.native.prompt_scores import PendingScores, Scorer, score
from lorakeet_node_agent.engines.native.sampler import Sampler, sample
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
    prompt_scores: PendingScores | None

    def __post_init__(self) -> None:
        self._on_host = self.tokens.to("cpu", non_blocking=True)
        self.end = DeviceEvent(self.tokens.device)

    def wait(self) -> list[tuple[Chunk, int]]:
        """Return each sampling chunk with its token, which may be NO_TOKEN or ALL_BANNED."""
        self.end.wait()
        return [
            (chunk, token)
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
    score: Scorer = score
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
        scores = None
        if any(chunk.sequence.unscored for chunk in chunks):
            pieces, scores = self._forward_and_score(tokens, ordered)
        else:
            pieces = self.forward(tokens, ordered)
        if len(tokens) > len(sampling):
            tokens = tokens[upload(sampling_rows(ordered), tokens.device)]
        state = LogitsState()
        try:
            sampled = self._sample(pieces, tokens, sampling, state)
            return Step(ordered, sampling, sampled, start, state, scores)
        except Exception:
            state.return_masks()
            raise

    def forward(self, tokens: Tensor, chunks: list[Chunk]) -> list[Tensor]:
        """Return the logits of the chunks that sample, in pieces by vocabulary size."""
        return self._logits(self._hidden(tokens, chunks), chunks)

    def _forward_and_score(
        self, tokens: Tensor, chunks: list[Chunk]
    ) -> tuple[list[Tensor], PendingScores]:
        hidden = self._hidden(tokens, chunks)
        scores = PendingScores(self.model, self.slots, self.score, hidden, chunks)
        rows = upload(sampling_rows(chunks, among_kept=True), hidden.device)
        return self._logits(hidden[rows], chunks), scores

    def _hidden(self, tokens: Tensor, chunks: list[Chunk]) -> Tensor:
        return self.layers.run(self.model.embed(tokens, self.slots.extras_of(chunks)), chunks)

    def _logits(self, hidden: Tensor, chunks: list[Chunk]) -> list[Tensor]:
        if not len(hidden):
            return []
        sampling = (chunk for chunk in chunks if chunk.samples)
        return self.model.logits(hidden, self.slots.extras_of(sampling, one_row_each=True))

    def _sample(
        self, pieces: list[Tensor], tokens: Tensor, sampling: list[Chunk], state: LogitsState
    ) -> Tensor:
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
        # A failed draw may become any token, since its sequence ends as soon as the host sees it.
        return torch.where(tokens < 0, last.tokens[(~tokens).clamp(min=0)], tokens).clamp(min=0)
