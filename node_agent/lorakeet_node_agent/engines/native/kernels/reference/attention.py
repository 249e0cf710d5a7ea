"""Paged attention in plain torch, which gathers a copy of each sequence's context."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_node_agent.engines.native.device import upload
from lorakeet_node_agent.engines.native.scheduler import Chunk, blocks_for
from lorakeet_node_agent.model.config import ModelConfig

# This bounds the copy that attention makes of one layer's keys, for a group of decoding sequences.
_GROUP_BYTES = 2 * 1024**2


@dataclass(frozen=True)
class _Group:
    """Sequences that one attention call serves: one prefilling, or several decoding."""

    rows: slice | Tensor
    sequences: int
    pages: Tensor
    length: int
    masks: dict[int | None, Tensor | None]
    """The attention mask for each sliding window size among the layers."""


@dataclass(frozen=True)
class AttentionPlan:
    """A step's indices for the first layer. Other layers use them on a shifted view."""

    write_to: Tensor
    decoding: list[_Group]
    prefilling: list[_Group]


class Attention:
    def __init__(self, config: ModelConfig, blocks: Tensor) -> None:
        self.blocks = blocks
        self._config = config
        self._upload = partial(upload, device=blocks.device)
        self._pages_per_block = 2 * config.layers
        # A page is the keys, or the values, of one layer of one block.
        self._pages = self.blocks.view(len(blocks) * self._pages_per_block, -1)
        self._tokens = self.blocks.view(-1, config.kv_heads, config.head_size)

    def prepare(self, chunks: Sequence[Chunk]) -> AttentionPlan:
        """Plan a step whose rows are the chunks' tokens, in order."""
        write_to: list[int] = []
        decoding: list[tuple[int, Chunk]] = []
        prefilling = []
        for chunk in chunks:
            row = len(write_to)
            table = chunk.sequence.blocks
            for position in range(chunk.start, chunk.end):
                block, offset = divmod(position, BLOCK_TOKENS)
                write_to.append(table[block] * self._pages_per_block * BLOCK_TOKENS + offset)
            if 0 < chunk.end % BLOCK_TOKENS <= chunk.size:
                # Masking does not hide a NaN that an earlier owner left in the unused part.
                last, used = divmod(chunk.end, BLOCK_TOKENS)
                self.blocks[table[last], :, :, used:].zero_()
            if chunk.size == 1:
                decoding.append((row, chunk))
            else:
                prefilling.append(self._prefill_group(row, chunk))
        return AttentionPlan(self._upload(write_to), self._decode_groups(decoding), prefilling)

    def attend(
        self, layer: int, plan: AttentionPlan, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Store the keys and values, then attend. All are [rows, heads, head size]."""
        self._tokens[2 * layer * BLOCK_TOKENS :].index_copy_(0, plan.write_to, keys)
        self._tokens[(2 * layer + 1) * BLOCK_TOKENS :].index_copy_(0, plan.write_to, values)
        window = self._config.windows[layer]
        attended = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for group in plan.decoding:
            # The query heads that share a KV head stand in as positions, so KV is read once.
            shared = queries[group.rows].unflatten(1, (self._config.kv_heads, -1))
            attended[group.rows] = scaled_dot_product_attention(
                shared, *self._gather(layer, group), attn_mask=group.masks[window]
            ).flatten(1, 2)
        for group in plan.prefilling:
            attended[group.rows] = scaled_dot_product_attention(
                queries[group.rows].transpose(0, 1)[None],
                *self._gather(layer, group),
                attn_mask=group.masks[window],
                is_causal=group.masks[window] is None,
                enable_gqa=True,
            )[0].transpose(0, 1)
        return attended.flatten(1)

    def _gather(self, layer: int, group: _Group) -> tuple[Tensor, Tensor]:
        shape = (group.sequences, -1, self._config.kv_heads, self._config.head_size)
        keys, values = (
            self._pages[page:].index_select(0, group.pages).view(shape)[:, : group.length]
            for page in (2 * layer, 2 * layer + 1)
        )
        return keys.transpose(1, 2), values.transpose(1, 2)

    def _prefill_group(self, row: int, chunk: Chunk) -> _Group:
        masks = self._masks(range(chunk.start + 1, chunk.end + 1), needed=chunk.start > 0)
        pages = self._page_table([chunk], chunk.end)
        return _Group(slice(row, row + chunk.size), 1, pages, chunk.end, masks)

    def _decode_groups(self, decoding: list[tuple[int, Chunk]]) -> list[_Group]:
        """Group sequences of like length, since each is padded to its group's longest."""
        pending = sorted(decoding, key=lambda entry: entry[1].end)
        groups = []
        while pending:
            longest = pending[-1][1].end
            room = _GROUP_BYTES // (longest * self._tokens[0].nbytes)
            members = [pending.pop()]
            while pending and len(members) < room and pending[-1][1].end + 64 >= longest // 2:
                members.append(pending.pop())
            chunks = [chunk for _, chunk in members]
            lengths = [chunk.end for chunk in chunks]
            masks = self._masks(lengths, needed=lengths[-1] < longest)
            masks = {w: m if m is None else m[:, None, None] for w, m in masks.items()}
            rows = self._upload([row for row, _ in members])
            pages = self._page_table(chunks, longest)
            groups.append(_Group(rows, len(members), pages, longest, masks))
        return groups

    def _page_table(self, chunks: list[Chunk], length: int) -> Tensor:
        blocks: list[int] = []
        for chunk in chunks:
            own = chunk.sequence.blocks[: blocks_for(chunk.end)]
            # A sequence is padded with its own block, so that it never reads another's memory.
            blocks += own + own[:1] * (blocks_for(length) - len(own))
        return self._upload(blocks) * self._pages_per_block

    def _masks(self, lengths: Sequence[int], *, needed: bool) -> dict[int | None, Tensor | None]:
        """Return a mask by window. Unless `needed`, only a window that hides a token gets one."""
        longest = max(lengths)
        return {
            window: self._mask(lengths, window) if needed or (window or longest) < longest else None
            for window in set(self._config.windows)
        }

    def _mask(self, lengths: Sequence[int], window: int | None) -> Tensor:
        """Return a row for each length, which hides all but the window that ends there."""
        positions = torch.arange(max(lengths), device=self.blocks.device)
        ends = self._upload(lengths)[:, None]
        hidden = positions >= ends
        if window:
            hidden |= positions < ends - window
        return self.blocks.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
