"""How often each token has occurred in each penalised sequence, as one table on the device."""

from dataclasses import dataclass

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from lorakeet_node_agent.engine.scheduler import Chunk, Sequence
from lorakeet_node_agent.engine.uploads import upload


@dataclass(slots=True)
class _Entry:
    row: int
    counted: int
    """The position up to which the row has the sequence's tokens."""


class TokenCounts:
    """It counts by position, so a step that is run again counts nothing twice."""

    def __init__(self, width: int, device: torch.device, *, with_prompt: bool) -> None:
        self._with_prompt = with_prompt
        self._table = torch.empty((0, width), device=device)
        self._entries: dict[Sequence, _Entry] = {}

    @property
    def is_in_use(self) -> bool:
        return bool(self._entries)

    def update(self, chunks: list[Chunk], last_tokens: Tensor) -> Tensor:
        """Count up to each chunk's end, and return a copy of its row.

        `last_tokens` has each chunk's last token, which the host may not have seen yet.
        """
        self._make_room(chunks)
        table = self._table
        width = table.shape[1]
        entries = [self._entries[chunk.sequence] for chunk in chunks]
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
        """A preempted sequence loses its row too, and is counted anew when it resumes."""
        self._entries = {s: entry for s, entry in self._entries.items() if s.blocks}

    def _make_room(self, chunks: list[Chunk]) -> None:
        newcomers = [chunk.sequence for chunk in chunks if chunk.sequence not in self._entries]
        if not newcomers:
            return
        height = 1 << (len(self._entries) + len(newcomers) - 1).bit_length()
        if height > len(self._table):
            self._table = pad(self._table, (0, 0, 0, height - len(self._table)))
        taken = {entry.row for entry in self._entries.values()}
        free = [row for row in range(len(self._table)) if row not in taken][: len(newcomers)]
        self._table.index_fill_(0, upload(free, self._table.device), 0)
        for sequence, row in zip(newcomers, free, strict=True):
            self._entries[sequence] = _Entry(row, 0 if self._with_prompt else sequence.reply_start)


def _backlog(chunks: list[Chunk], entries: list[_Entry], width: int) -> list[NDArray[numpy.int64]]:
    """The cells of the uncounted tokens before each chunk's last. Only newcomers have any."""
    cells = []
    for entry, chunk in zip(entries, chunks, strict=True):
        if entry.counted < chunk.end - 1:
            tokens = numpy.array(chunk.sequence.tokens[entry.counted : chunk.end - 1])
            cells.append(tokens[tokens < width] + entry.row * width)
    return cells
