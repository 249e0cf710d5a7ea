"""Logits processors: biases, penalties, grammar masks and bans before sampling, and logprobs after.

Each takes a fixed number of tensor operations, however many rows use it. As in the sampler, nothing
here reads a result, so on a GPU the host never waits.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from lorakeet_core.protocol.generate import LogitsParams, Logprobs
from lorakeet_node_agent.engines.bans import Bans
from lorakeet_node_agent.engines.native.device import upload
from lorakeet_node_agent.engines.native.sampler import ALL_BANNED, Sampler
from lorakeet_node_agent.engines.native.scheduler import Chunk, Sequence

# This logit is finite, so that a reply whose grammar allows nothing more can still end.
_SUPPRESSED = -1e30


class PendingLogprobs:
    """The logprobs of all the rows that ask for them, on their way to the host."""

    def __init__(self, logprobs: Tensor, tokens: Tensor, wanted: dict[Sequence, int]) -> None:
        """`wanted` says, for each row in turn, how many of the likeliest tokens to report."""
        self._wanted = wanted
        top = logprobs.topk(min(max(wanted.values()), logprobs.shape[1]))
        chosen = logprobs.gather(1, tokens.clamp(min=0)[:, None])
        self._values = torch.cat([chosen, top.values], 1).to("cpu", non_blocking=True)
        self._tokens = top.indices.to("cpu", non_blocking=True)

    def read(self) -> dict[Sequence, Logprobs]:
        """Return each sequence's logprobs. Call it only once the step has ended."""
        rows = zip(self._wanted.items(), self._values.tolist(), self._tokens.tolist(), strict=True)
        return {
            sequence: Logprobs(values[0], tuple(zip(tokens, values[1 : count + 1], strict=False)))
            for (sequence, count), values, tokens in rows
        }


@dataclass
class LogitsState:
    """The grammar masks that one step consumes, and the logprobs that it produces."""

    masks: dict[Sequence, bytes] = field(default_factory=dict)
    late: set[Sequence] = field(default_factory=set)
    """The sequences whose masks had not arrived, so that their sampled tokens are discarded."""
    logprobs: list[PendingLogprobs] = field(default_factory=list)

    def return_masks(self) -> None:
        """Put the masks back in their queues, so that a failed step can run again."""
        for sequence, mask in self.masks.items():
            assert sequence.request.masks
            sequence.request.masks.put(mask)


class _Row(NamedTuple):
    number: int
    chunk: Chunk
    params: LogitsParams


class LogitsProcessor:
    def __init__(self) -> None:
        self._counts: dict[tuple[int, bool], TokenCounts] = {}
        """The counts, by the vocabulary's width and by whether prompt tokens are counted."""
        self._biases: dict[Sequence, NDArray[numpy.float64]] = {}
        self._bans: dict[Sequence, tuple[Bans, bytes]] = {}
        """Each sequence's bans, and the mask of those that always hold."""

    def forget_ended(self) -> None:
        for counts in self._counts.values():
            counts.forget_ended()
        self._counts = {kind: counts for kind, counts in self._counts.items() if counts.entries}
        self._biases = {s: pairs for s, pairs in self._biases.items() if s.blocks}
        self._bans = {s: bans for s, bans in self._bans.items() if s.blocks}

    def process_and_sample(
        self,
        sample: Sampler,
        logits: Tensor,
        chunks: list[Chunk],
        last_tokens: Tensor,
        state: LogitsState,
    ) -> Tensor:
        """Process the logits, which may overwrite them, and sample each chunk's next token."""
        draws = [(chunk.sequence.request.sampling, chunk.end) for chunk in chunks]
        if not (rows := _rows_to_process(chunks, state)):
            return sample(logits, draws)
        logits = logits.float().contiguous()
        if scored := [row for row in rows if row.params.logprobs is not None]:
            scored_numbers = _numbers(scored, logits)
            logprobs = logits.index_select(0, scored_numbers).log_softmax(-1)
        # The processors run in vLLM's order.
        self._add_biases(logits, rows)
        self._penalise_repetition(logits, rows, last_tokens)
        self._penalise_frequency(logits, rows, last_tokens)
        _apply_min_tokens(logits, rows)
        _apply_masks(logits, rows, state.masks)
        is_stuck = self._apply_bans(logits, rows, last_tokens)
        _apply_min_p(logits, rows)
        tokens = sample(logits, draws)
        if is_stuck is not None:
            tokens.masked_fill_(is_stuck, ALL_BANNED)
        if scored:
            wanted = {row.chunk.sequence: row.params.logprobs or 0 for row in scored}
            state.logprobs.append(PendingLogprobs(logprobs, tokens[scored_numbers], wanted))
        return tokens

    def _add_biases(self, logits: Tensor, rows: list[_Row]) -> None:
        if not (rows := [row for row in rows if row.params.logit_bias]):
            return
        width = logits.shape[1]
        for _, chunk, params in rows:
            if chunk.sequence not in self._biases:
                self._biases[chunk.sequence] = numpy.array(params.logit_bias, numpy.float64)
        pairs = [self._biases[row.chunk.sequence] for row in rows]
        tokens, biases = numpy.concatenate(pairs).T
        starts = numpy.repeat([row.number * width for row in rows], [len(each) for each in pairs])
        # An adapter may have more embeddings than logits.
        has_logit = tokens < width
        cells = upload((starts + tokens)[has_logit], logits.device)
        amounts = upload(biases[has_logit], logits.device, torch.float32)
        logits.view(-1).index_add_(0, cells, amounts)

    def _penalise_repetition(self, logits: Tensor, rows: list[_Row], last_tokens: Tensor) -> None:
        if not (rows := [row for row in rows if row.params.repetition_penalty != 1]):
            return
        counts = self._count(rows, last_tokens, logits, with_prompt=True)
        penalties = _column([row.params.repetition_penalty for row in rows], logits)
        # On a CPU, `torch.where` would take six times as long as these.
        factors = torch.lerp(torch.ones_like(penalties), penalties, counts.sign_())
        with _editing(logits, rows) as own:
            negative = own.clamp(max=0)
            own.clamp_(min=0).div_(factors).addcmul_(negative, factors)

    def _penalise_frequency(self, logits: Tensor, rows: list[_Row], last_tokens: Tensor) -> None:
        rows = [row for row in rows if row.params.frequency_penalty or row.params.presence_penalty]
        if not rows:
            return
        counts = self._count(rows, last_tokens, logits, with_prompt=False)
        frequency = _column([row.params.frequency_penalty for row in rows], logits)
        presence = _column([row.params.presence_penalty for row in rows], logits)
        with _editing(logits, rows) as own:
            own.addcmul_(counts, frequency, value=-1)
            own.addcmul_(counts.sign_(), presence, value=-1)

    def _apply_bans(self, logits: Tensor, rows: list[_Row], last_tokens: Tensor) -> Tensor | None:
        """Apply any bans, and return whether they have taken each row's last token away."""
        if not (rows := [row for row in rows if row.params.has_bans]):
            return None
        width = logits.shape[1]
        masks = {}
        cells: list[tuple[int, int, int]] = []
        for number, chunk, params in rows:
            sequence = chunk.sequence
            if sequence not in self._bans:
                bans = Bans(params)
                self._bans[sequence] = bans, _mask_of(params.allowed_tokens, bans.always, width)
            bans, masks[sequence] = self._bans[sequence]
            if chunk.end > sequence.reply_start:
                endings = bans.endings(sequence.tokens, sequence.reply_start, chunk.end - 1)
                cells += [(number, last, banned) for last, banned in endings if banned < width]
        before = logits.amax(1)
        _apply_masks(logits, rows, masks)
        if cells:
            numbers, lasts, banned = upload(numpy.array(cells), logits.device).T
            offsets = torch.where(last_tokens[numbers] == lasts, -math.inf, 0.0)
            logits.view(-1).index_add_(0, numbers * width + banned, offsets)
        after = logits.amax(1)
        return (after < before) & (after.isneginf() | (after == _SUPPRESSED))

    def _count(
        self, rows: list[_Row], last_tokens: Tensor, logits: Tensor, *, with_prompt: bool
    ) -> Tensor:
        width = logits.shape[1]
        kind = (width, with_prompt)
        if kind not in self._counts:
            self._counts[kind] = TokenCounts(width, logits.device, with_prompt=with_prompt)
        chunks = [row.chunk for row in rows]
        return self._counts[kind].update(chunks, last_tokens[_numbers(rows, logits)])


@dataclass(slots=True)
class _Entry:
    row: int
    counted: int
    """The position up to which this row of the table has counted its sequence's tokens."""


class TokenCounts:
    """How often each token occurs in each penalised sequence, as one table on the device.

    It counts by position, so a step that is run again counts nothing twice.
    """

    def __init__(self, width: int, device: torch.device, *, with_prompt: bool) -> None:
        self._with_prompt = with_prompt
        self._table = torch.empty((0, width), device=device)
        self.entries: dict[Sequence, _Entry] = {}

    def update(self, chunks: list[Chunk], last_tokens: Tensor) -> Tensor:
        """Count the tokens up to each chunk's end, and return a copy of the chunks' rows.

        `last_tokens` has each chunk's last token, which the host may not have seen yet.
        """
        self._make_room(chunks)
        table = self._table
        width = table.shape[1]
        entries = [self.entries[chunk.sequence] for chunk in chunks]
        rows = upload([entry.row for entry in entries], table.device)
        is_due = [entry.counted < chunk.end for entry, chunk in zip(entries, chunks, strict=True)]
        # An adapter may have more embeddings than logits.
        amounts = upload(is_due, table.device, torch.float32) * (last_tokens < width)
        cells = rows * width + last_tokens.clamp(max=width - 1)
        if backlog := _backlog(chunks, entries, width):
            earlier = upload(numpy.concatenate(backlog), table.device)
            cells = torch.cat([cells, earlier])
            amounts = pad(amounts, (0, len(earlier)), value=1)
        table.view(-1).index_add_(0, cells, amounts)
        for entry, chunk in zip(entries, chunks, strict=True):
            entry.counted = chunk.end
        return table.index_select(0, rows)

    def forget_ended(self) -> None:
        """Free the rows of ended and preempted sequences. One that resumes is counted anew."""
        self.entries = {s: entry for s, entry in self.entries.items() if s.blocks}

    def _make_room(self, chunks: list[Chunk]) -> None:
        new_sequences = [chunk.sequence for chunk in chunks if chunk.sequence not in self.entries]
        if not new_sequences:
            return
        height = 1 << (len(self.entries) + len(new_sequences) - 1).bit_length()
        if height > len(self._table):
            self._table = pad(self._table, (0, 0, 0, height - len(self._table)))
        taken = {entry.row for entry in self.entries.values()}
        free = [row for row in range(len(self._table)) if row not in taken][: len(new_sequences)]
        self._table.index_fill_(0, upload(free, self._table.device), 0)
        for sequence, row in zip(new_sequences, free, strict=True):
            self.entries[sequence] = _Entry(row, 0 if self._with_prompt else sequence.reply_start)


def _backlog(chunks: list[Chunk], entries: list[_Entry], width: int) -> list[NDArray[numpy.int64]]:
    """Return the cells of uncounted tokens before each chunk's last. Only new rows have any."""
    cells = []
    for entry, chunk in zip(entries, chunks, strict=True):
        if entry.counted < chunk.end - 1:
            tokens = numpy.array(chunk.sequence.tokens[entry.counted : chunk.end - 1], numpy.int64)
            cells.append(tokens[tokens < width] + entry.row * width)
    return cells


def _rows_to_process(chunks: list[Chunk], state: LogitsState) -> list[_Row]:
    """Return the rows that need processing, and take each one's grammar mask from its queue."""
    rows = []
    for number, chunk in enumerate(chunks):
        request = chunk.sequence.request
        if not (params := request.sampling.logits_params):
            continue
        if request.masks:
            if request.masks.empty():
                state.late.add(chunk.sequence)
                continue
            state.masks[chunk.sequence] = request.masks.get()
        rows.append(_Row(number, chunk, params))
    return rows


def _apply_min_tokens(logits: Tensor, rows: list[_Row]) -> None:
    width = logits.shape[1]
    cells = [
        number * width + token
        for number, chunk, params in rows
        if params.min_tokens and chunk.end < chunk.sequence.reply_start + params.min_tokens
        for token in chunk.sequence.request.sampling.stop_tokens
        if 0 <= token < width
    ]
    if cells:
        logits.view(-1).index_fill_(0, upload(cells, logits.device), _SUPPRESSED)


def _apply_masks(logits: Tensor, rows: list[_Row], masks: dict[Sequence, bytes]) -> None:
    """Forbid the tokens that each row's mask leaves out, or that lie beyond its end."""
    if not (rows := [row for row in rows if row.chunk.sequence in masks]):
        return
    width = logits.shape[1]
    size = -(-width // 8)
    joined = bytearray().join(masks[row.chunk.sequence][:size].ljust(size, b"\0") for row in rows)
    packed = upload(joined, logits.device, torch.uint8)
    offsets = _offsets_by_byte(logits.device).index_select(0, packed.int())
    with _editing(logits, rows) as own:
        own += offsets.view(len(rows), -1)[:, :width]


def _mask_of(allowed: tuple[int, ...], banned: set[int], width: int) -> bytes:
    bits = numpy.full(width, not allowed)
    for tokens, is_allowed in ((allowed, True), (banned, False)):
        ids = numpy.fromiter(tokens, numpy.int64)
        bits[ids[ids < width]] = is_allowed
    return numpy.packbits(bits, bitorder="little").tobytes()


def _apply_min_p(logits: Tensor, rows: list[_Row]) -> None:
    rows = [r for r in rows if r.params.min_p and not r.chunk.sequence.request.sampling.is_greedy]
    if not rows:
        return
    gaps = [
        chunk.sequence.request.sampling.temperature * math.log(params.min_p)
        for _, chunk, params in rows
    ]
    with _editing(logits, rows) as own:
        own.masked_fill_(own < own.amax(1, keepdim=True) + _column(gaps, logits), -math.inf)


@contextmanager
def _editing(logits: Tensor, rows: list[_Row]) -> Iterator[Tensor]:
    """Yield the given rows as one matrix, and write its changes back to `logits`."""
    if len(rows) == len(logits):
        yield logits
        return
    numbers = _numbers(rows, logits)
    own = logits.index_select(0, numbers)
    yield own
    logits.index_copy_(0, numbers, own)


def _numbers(rows: list[_Row], logits: Tensor) -> Tensor:
    return upload([row.number for row in rows], logits.device)


def _column(values: list[float], logits: Tensor) -> Tensor:
    return upload(values, logits.device, torch.float32)[:, None]


@functools.cache
def _offsets_by_byte(device: torch.device) -> Tensor:
    rows = [[0.0 if byte >> bit & 1 else -math.inf for bit in range(8)] for byte in range(256)]
    return torch.tensor(rows, dtype=torch.float32, device=device)
