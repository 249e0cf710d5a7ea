"""What an adapter changes besides adding LoRA to projections. Most adapters have none of it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad

from lorakeet_node_agent.engine.model_config import EMBEDDING, HEAD

Product = Callable[[Tensor, Tensor], Tensor]
"""Inputs times a transposed matrix."""


@dataclass(frozen=True)
class Extras:
    """Each mapping is by the path of a fused projection, a norm, the embedding or the head."""

    vocab_size: int
    gains: dict[str, Tensor] = field(default_factory=dict)
    """DoRA's factor for each output, less one, since half-width floats are coarse near one."""
    offsets: dict[str, Tensor] = field(default_factory=dict)
    norms: dict[str, Tensor] = field(default_factory=dict)
    token_ids: dict[str, Tensor] = field(default_factory=dict)
    """In order, the tokens whose rows are not the base model's."""
    token_rows: dict[str, Tensor] = field(default_factory=dict)
    shrink: dict[str, Tensor] = field(default_factory=dict)
    """A transposed, as [inputs, rank]. The embedding's inputs are the tokens."""
    expand: dict[str, Tensor] = field(default_factory=dict)
    """B, transposed and scaled, as [rank, outputs]."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    @property
    def changes_head(self) -> bool:
        return any(HEAD in group for group in self._groups().values())

    def to(self, device: torch.device) -> "Extras":
        copies = {tensor: tensor.to(device, non_blocking=True) for tensor in self.tensors()}
        moved = {
            name: {path: copies[tensor] for path, tensor in group.items()}
            for name, group in self._groups().items()
        }
        return replace(self, vocab_size=self.vocab_size, **moved)

    def adjust(self, path: str, outputs: Tensor) -> None:
        if path in self.gains:
            outputs.addcmul_(outputs, self.gains[path])
        if path in self.offsets:
            outputs.add_(self.offsets[path])

    def embed(self, tokens: Tensor, hidden: Tensor) -> None:
        """`hidden` comes with the base model's rows."""
        if (ids := self.token_ids.get(EMBEDDING)) is not None:
            places = torch.searchsorted(ids, tokens).clamp_(max=len(ids) - 1)
            is_own = (ids[places] == tokens)[:, None]
            hidden.copy_(torch.where(is_own, self.token_rows[EMBEDDING][places], hidden))
        if EMBEDDING in self.shrink:
            hidden.addmm_(self.shrink[EMBEDDING][tokens], self.expand[EMBEDDING])
        self.adjust(EMBEDDING, hidden)

    def logits(self, base_logits: Tensor, hidden: Tensor, linear: Product) -> Tensor:
        logits = pad(base_logits, (0, self.vocab_size - base_logits.shape[1]))
        if HEAD in self.token_ids:
            logits.index_copy_(1, self.token_ids[HEAD], linear(hidden, self.token_rows[HEAD]))
        if HEAD in self.shrink:
            logits.addmm_(hidden @ self.shrink[HEAD], self.expand[HEAD])
        self.adjust(HEAD, logits)
        return logits

    def tensors(self) -> set[Tensor]:
        """Each once: a tied embedding and head may share their rows."""
        return {tensor for group in self._groups().values() for tensor in group.values()}

    def _groups(self) -> dict[str, dict[str, Tensor]]:
        return {name: group for name, group in vars(self).items() if isinstance(group, dict)}


Stretch = tuple[Extras, slice]
"""Neighbouring rows of a batch that belong to one adapter."""


def stretches(segments: Iterable[tuple[Extras | None, int]]) -> list[Stretch]:
    """From the extras and the number of rows of each sequence in turn."""
    found, row = [], 0
    for _, group in groupby(segments, key=lambda segment: id(segment[0])):
        (extras, *_), sizes = zip(*group, strict=True)
        if extras is not None:
            found.append((extras, slice(row, row + sum(sizes))))
        row += sum(sizes)
    return found


def split_logits(
    base_logits: Tensor, hidden: Tensor, changed: list[Stretch], linear: Product
) -> list[Tensor]:
    """Each piece has its own vocabulary's width, so that a seeded draw is the same in any batch.

    Rows of the base model's width stay in `base_logits`, where they are sampled together.
    """
    pieces = []
    row = 0
    for extras, rows in changed:
        if extras.vocab_size != base_logits.shape[1]:
            own = extras.logits(base_logits[rows], hidden[rows], linear)
            pieces += [base_logits[row : rows.start], own]
            row = rows.stop
        elif extras.changes_head:
            base_logits[rows] = extras.logits(base_logits[rows], hidden[rows], linear)
    return [piece for piece in (*pieces, base_logits[row:]) if len(piece)]
