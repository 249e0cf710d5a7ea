"""MERGED: write a docstring."""

# MERGED Goes through an adapter's embedding or head in pieces, so that only what it changes is copied.

from functools import cached_property

import torch
from torch import Tensor

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.free_memory import free_memory
from lorakeet_node_agent.engines.native.host_memory import zeros_together
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.model.config import HEAD
from lorakeet_node_agent.model.peft.adapter import Lora
from lorakeet_node_agent.model.peft.embeddings import Table
from lorakeet_node_agent.model.peft.tensors import PIECE_ELEMENTS

# Two adapters may be read at once, and running requests need memory too.
_SHARE_OF_FREE_MEMORY = 0.4


class TableRows:
    def __init__(self, path: str, table: Table, base: Llama, vocab_size: int) -> None:
        self._path = path
        self._table = table
        self._base = base
        self._tokens = torch.arange(vocab_size)
        self._step = max(PIECE_ELEMENTS // base.config.hidden_size, 1)
        # For each token, its place among the trainable ones, or else -1.
        self._places = torch.full((vocab_size,), -1)
        self._places[list(table.token_ids)] = torch.arange(len(table.token_ids))

    def changed(self) -> Tensor:
        """The tokens whose rows are its own. PEFT saves whole matrices that it never trained."""
        if self._table.matrix is None:
            return self._tokens[self._places >= 0]
        differs = self._tokens >= self._base.config.vocab_size
        for ids in self._tokens[~differs].split(self._step):
            differs[ids] = (self._own(ids) != self._original(ids)).any(1)
        return self._tokens[differs]

    def copy(self, ids: Tensor, tied: Tensor | None) -> Tensor:
        """The rows of these tokens, which are `tied` itself if it has the same values."""
        parts = ids.split(self._step)
        if tied is not None and len(tied) == len(ids):
            pairs = zip(parts, tied.split(self._step), strict=True)
            if all(torch.equal(self._own(part), rows) for part, rows in pairs):
                return tied
        shape = (len(ids), self._base.config.hidden_size)
        self._require_memory(shape[0] * shape[1] * self._base.dtype.itemsize)
        (copy,) = zeros_together([shape], self._base.dtype)
        for part, rows in zip(parts, copy.split(self._step), strict=True):
            rows.copy_(self._own(part))
        return copy

    def dora_gain(self, lora: Lora) -> Tensor:
        """The head's outputs are the tokens, and the embedding's are the columns."""
        assert lora.magnitude is not None
        by_token, by_column = (lora.b, lora.a) if self._path == HEAD else (lora.a.T, lora.b.T)
        squares = torch.zeros(len(lora.magnitude))
        for ids in self._tokens.split(self._step):
            rows = self._own(ids).float()
            rows.addmm_(by_token[ids].float(), by_column.float(), alpha=lora.scale).square_()
            if self._path == HEAD:
                squares[ids] = rows.sum(1)
            else:
                squares += rows.sum(0)
        return lora.magnitude.float() / squares.sqrt()

    def _own(self, ids: Tensor) -> Tensor:
        table = self._table
        places = self._places[ids]
        is_trained = places >= 0
        if table.token_rows is not None and is_trained.all():
            return table.token_rows[places].to(self._base.dtype)
        rows = self._original(ids) if table.matrix is None else table.matrix.index_select(0, ids)
        rows = rows.to(self._base.dtype)
        if table.token_rows is not None:
            rows[is_trained] = table.token_rows[places[is_trained]].to(rows.dtype)
        return rows

    def _original(self, ids: Tensor) -> Tensor:
        """A token that the base model lacks gets the last row, for the caller to replace."""
        base = self._base
        known = ids.clamp(max=base.config.vocab_size - 1).to(base.device)
        rows = self._head.index_select(0, known) if self._path == HEAD else base.embed(known, [])
        return rows.cpu()

    @cached_property
    def _head(self) -> Tensor:
        return self._base.head.dense_weight()

    def _require_memory(self, size: int) -> None:
        if size > (room := int(_SHARE_OF_FREE_MEMORY * free_memory())):
            raise AdapterRefused(
                "OutOfMemory",
                f"its own rows of {self._path} take {format_size(size)}, and the agent can spare "
                f"{format_size(max(room, 0))}: train fewer rows, with trainable_token_indices, "
                "or give agents more memory",
            )
