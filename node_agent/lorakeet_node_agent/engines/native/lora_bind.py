"""Turns a checked PEFT adapter into a slot's weights. DoRA and saved matrices need the base's."""

from functools import cached_property

import torch
from torch import Tensor

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.free_memory import free_memory
from lorakeet_node_agent.engines.native.dora import dora_gains
from lorakeet_node_agent.engines.native.host_memory import contiguous_zeros
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.lora import Extras, LoraWeights
from lorakeet_node_agent.engines.native.lora_stacks import StackLayout
from lorakeet_node_agent.model.config import EMBEDDING, FUSED_PROJECTIONS, HEAD
from lorakeet_node_agent.model.layout import layer_path
from lorakeet_node_agent.model.peft.adapter import Lora, PeftAdapter
from lorakeet_node_agent.model.peft.embeddings import EmbeddingTable
from lorakeet_node_agent.model.peft.tensors import PIECE_ELEMENTS, refuse_unless_finite

# Two adapters may be read at once, and running requests need memory too.
_SHARE_OF_FREE_MEMORY = 0.4


def bind(adapter: PeftAdapter, base: Llama) -> LoraWeights:
    """Return an adapter's weights for a slot. All are copies, since its file may be mapped."""
    model = base.config
    dtype = base.dtype
    layout = StackLayout.of(adapter, model, dtype)
    stacks, checksum = layout.gather(adapter.loras)
    extras = Extras(adapter.vocab_size)
    extras.norms.update({path: _copy(norm, dtype) for path, norm in adapter.norms.items()})
    if adapter.config.use_dora or adapter.config.lora_bias or adapter.biases:
        for layer in range(model.layers):
            for fused in FUSED_PROJECTIONS:
                _bind_projection(adapter, base, layer, fused, extras)
    # The base model's head may have to be unpacked, so it comes while the least is held.
    for path in (HEAD, EMBEDDING):
        _bind_table(path, adapter.tables[path], adapter.loras.get(path), base, extras)
    for path, factors in (*extras.gains.items(), *extras.offsets.items()):
        refuse_unless_finite(f"DoRA's factor or the bias of {path}", factors, dtype)
    is_plain = not extras.nbytes and adapter.vocab_size == model.vocab_size
    return LoraWeights(
        stacks.shrink,
        stacks.expand,
        None if is_plain else extras,
        adapter.vocab_size,
        adapter.config.base_model,
        origin=(layout, checksum) if layout.can_read else None,
        has_no_effect=adapter.has_no_effect,
    )


def _bind_projection(
    adapter: PeftAdapter, base: Llama, layer: int, fused: str, extras: Extras
) -> None:
    """Add a projection's DoRA gain and bias offset. The offset undoes the gain on the base bias."""
    projection = base.layers[layer][fused]
    shapes = base.config.projection_shapes
    width = base.config.fused_outputs(fused)
    base_bias = torch.zeros(width) if projection.bias is None else projection.bias.float().cpu()
    gain = torch.ones(width)
    bias = base_bias.clone()
    with_dora = []
    columns = slice(0, 0)
    for module in FUSED_PROJECTIONS[fused]:
        columns = slice(columns.stop, columns.stop + shapes[module][0])
        if (path := layer_path(layer, module)) in adapter.biases:
            bias[columns] = adapter.biases[path]
        if (lora := adapter.loras.get(path)) and lora.bias is not None:
            bias[columns] += lora.bias.float() * lora.scale
        if lora and lora.magnitude is not None:
            with_dora.append((columns, lora))
    dtype = base.dtype
    if with_dora:
        dora_gains(projection, with_dora, gain)
        extras.gains[layer_path(layer, fused)] = (gain - 1).to(dtype)
    if (offset := bias - gain * base_bias).any():
        extras.offsets[layer_path(layer, fused)] = offset.to(dtype)


def _bind_table(
    path: str, table: EmbeddingTable, lora: Lora | None, base: Llama, extras: Extras
) -> None:
    dtype = base.dtype
    if lora:
        extras.shrink[path] = _copy(lora.a.T, dtype)
        extras.expand[path] = _copy(_scaled(lora), dtype)
    if lora and lora.bias is not None:
        extras.offsets[path] = (lora.bias.float() * lora.scale).to(dtype)
    uses_dora = lora is not None and lora.magnitude is not None
    if table.matrix is None and not table.token_ids and not uses_dora:
        return
    rows = _TableRows(path, table, base, extras.vocab_size)
    if len(ids := rows.changed()):
        extras.token_ids[path] = ids
        extras.token_rows[path] = rows.copy(ids, extras.token_rows.get(HEAD))
    if lora and uses_dora:
        extras.gains[path] = (rows.dora_gain(lora) - 1).to(dtype)


def _scaled(lora: Lora) -> Tensor:
    return lora.b.T.float() * lora.scale


def _copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


class _TableRows:
    """Reads an adapter's embedding or head in pieces, so that only changed rows are copied."""

    def __init__(self, path: str, table: EmbeddingTable, base: Llama, vocab_size: int) -> None:
        self._path = path
        self._table = table
        self._base = base
        self._tokens = torch.arange(vocab_size)
        self._step = max(PIECE_ELEMENTS // base.config.hidden_size, 1)
        # Each token maps to its index among the trainable tokens, or else to -1.
        self._places = torch.full((vocab_size,), -1)
        self._places[list(table.token_ids)] = torch.arange(len(table.token_ids))

    def changed(self) -> Tensor:
        """Return the tokens whose rows differ. PEFT saves whole matrices that it never trained."""
        if self._table.matrix is None:
            return self._tokens[self._places >= 0]
        differs = self._tokens >= self._base.config.vocab_size
        for ids in self._tokens[~differs].split(self._step):
            differs[ids] = (self._own(ids) != self._original(ids)).any(1)
        return self._tokens[differs]

    def copy(self, ids: Tensor, tied: Tensor | None) -> Tensor:
        """Return a copy of these tokens' rows, or `tied` itself if it has the same values."""
        parts = ids.split(self._step)
        if tied is not None and len(tied) == len(ids):
            pairs = zip(parts, tied.split(self._step), strict=True)
            if all(torch.equal(self._own(part), rows) for part, rows in pairs):
                return tied
        shape = (len(ids), self._base.config.hidden_size)
        self._require_memory(shape[0] * shape[1] * self._base.dtype.itemsize)
        (copy,) = contiguous_zeros([shape], self._base.dtype)
        for part, rows in zip(parts, copy.split(self._step), strict=True):
            rows.copy_(self._own(part))
        return copy

    def dora_gain(self, lora: Lora) -> Tensor:
        """Return DoRA's factor for each output: a token of the head, a column of the embedding."""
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
        """Return the base model's rows. A token that it lacks gets the last row, as a filler."""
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
