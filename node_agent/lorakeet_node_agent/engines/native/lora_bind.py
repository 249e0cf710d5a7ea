"""Turns a checked adapter into a slot's weights. DoRA and saved matrices need the base's."""

import torch
from torch import Tensor

from lorakeet_node_agent.engines.native.host_memory import zeros_together
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.lora import Extras, LoraWeights
from lorakeet_node_agent.engines.native.table_rows import TableRows
from lorakeet_node_agent.model.config import (
    EMBEDDING,
    FUSED_PROJECTIONS,
    HEAD,
    ModelConfig,
    layer_path,
)
from lorakeet_node_agent.model.peft.adapter import Lora, PeftAdapter
from lorakeet_node_agent.model.peft.embeddings import Table
from lorakeet_node_agent.model.peft.tensors import refuse_unless_finite

# Bounds the float32 copy that DoRA's norms make on the device.
_PIECE_ELEMENTS = 2**24


def bind(adapter: PeftAdapter, base: Llama) -> LoraWeights:
    """Every tensor is a copy, since the file's may be mapped."""
    model = base.config
    dtype = base.dtype
    shrink, expand = _stack_layers(adapter, model, dtype)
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
        shrink, expand, None if is_plain else extras, adapter.vocab_size, adapter.config.base_model
    )


def _stack_layers(
    adapter: PeftAdapter, model: ModelConfig, dtype: torch.dtype
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    adapted: dict[str, dict[int, Lora]] = {}
    shapes: list[tuple[int, ...]] = []
    for module, (outputs, inputs) in model.projection_shapes.items():
        paths = enumerate(layer_path(layer, module) for layer in range(model.layers))
        if loras := {layer: adapter.loras[path] for layer, path in paths if path in adapter.loras}:
            adapted[module] = loras
            rank = max(len(lora.a) for lora in loras.values())
            shapes += [(model.layers, rank, inputs), (model.layers, rank, outputs)]
    halves = zeros_together(shapes, dtype) if shapes else []
    shrink, expand = (dict(zip(adapted, halves[first::2], strict=True)) for first in (0, 1))
    for module, loras in adapted.items():
        for layer, lora in loras.items():
            shrink[module][layer, : len(lora.a)] = lora.a
            expand[module][layer, : len(lora.a)] = _scaled(lora)
    return shrink, expand


def _bind_projection(
    adapter: PeftAdapter, base: Llama, layer: int, fused: str, extras: Extras
) -> None:
    """The output has the base's bias in it when it is scaled, so the offset makes up for that."""
    projection = base.layers[layer][fused]
    shapes = base.config.projection_shapes
    width = base.config.fused_outputs(fused)
    base_bias = torch.zeros(width) if projection.bias is None else projection.bias.float().cpu()
    gain = torch.ones(width)
    bias = base_bias.clone()
    weight = None
    columns = slice(0, 0)
    for module in FUSED_PROJECTIONS[fused]:
        columns = slice(columns.stop, columns.stop + shapes[module][0])
        if (path := layer_path(layer, module)) in adapter.biases:
            bias[columns] = adapter.biases[path]
        if (lora := adapter.loras.get(path)) and lora.bias is not None:
            bias[columns] += lora.bias.float() * lora.scale
        if lora and lora.magnitude is not None:
            weight = projection.dense_weight() if weight is None else weight
            gain[columns] = _dora_gain(weight[columns], lora)
    dtype = base.dtype
    if weight is not None:
        extras.gains[layer_path(layer, fused)] = (gain - 1).to(dtype)
    if (offset := bias - gain * base_bias).any():
        extras.offsets[layer_path(layer, fused)] = offset.to(dtype)


def _bind_table(path: str, table: Table, lora: Lora | None, base: Llama, extras: Extras) -> None:
    dtype = base.dtype
    if lora:
        extras.shrink[path] = _copy(lora.a.T, dtype)
        extras.expand[path] = _copy(_scaled(lora), dtype)
    if lora and lora.bias is not None:
        extras.offsets[path] = (lora.bias.float() * lora.scale).to(dtype)
    uses_dora = lora is not None and lora.magnitude is not None
    if table.matrix is None and not table.token_ids and not uses_dora:
        return
    rows = TableRows(path, table, base, extras.vocab_size)
    if len(ids := rows.changed()):
        extras.token_ids[path] = ids
        extras.token_rows[path] = rows.copy(ids, extras.token_rows.get(HEAD))
    if lora and uses_dora:
        extras.gains[path] = (rows.dora_gain(lora) - 1).to(dtype)


def _dora_gain(weight: Tensor, lora: Lora) -> Tensor:
    """Each output's magnitude over the length of its row of W + sBA."""
    assert lora.magnitude is not None
    a, b = (half.to(weight.device, torch.float32) for half in (lora.a, lora.b))
    step = max(_PIECE_ELEMENTS // weight.shape[1], 1)
    lengths = [
        torch.addmm(rows.float(), b_rows, a, alpha=lora.scale).norm(dim=1)
        for rows, b_rows in zip(weight.split(step), b.split(step), strict=True)
    ]
    return lora.magnitude.float() / torch.cat(lengths).cpu()


def _scaled(lora: Lora) -> Tensor:
    return lora.b.T.float() * lora.scale


def _copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
