"""Reads and checks a whole adapter. It needs the base model's config, but not its weights."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from lorakeet_core.errors import AdapterRefused
from lorakeet_node_agent.model.config import EMBEDDING, FUSED_PROJECTIONS, HEAD, ModelShapes
from lorakeet_node_agent.model.layout import (
    STACKED_DOWN,
    STACKED_GATE_UP,
    Layout,
    Modules,
    layer_path,
    module_name,
)
from lorakeet_node_agent.model.misfit import Misfit
from lorakeet_node_agent.model.peft.activation import refuse_unless_activatable
from lorakeet_node_agent.model.peft.config import PeftConfig, read_peft_config
from lorakeet_node_agent.model.peft.embeddings import EmbeddingTable, read_tables, read_vocab_size
from lorakeet_node_agent.model.peft.selection import Selection, select
from lorakeet_node_agent.model.peft.tensors import Tensors, read_tensors, refuse_unless_finite


@dataclass(frozen=True)
class Lora:
    """One module's LoRA weights. Only DoRA has a `magnitude`.

    For stacked experts, both matrices have a first axis more, which is the expert.
    """

    a: Tensor
    """The matrix A, as [rank, inputs]. The embedding's inputs are the tokens."""
    b: Tensor
    """The matrix B, as [outputs, rank]."""
    scale: float
    bias: Tensor | None
    magnitude: Tensor | None

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


@dataclass(frozen=True)
class PeftAdapter:
    """A checked adapter. Its tensors are as the file has them, by module path."""

    config: PeftConfig
    vocab_size: int
    loras: dict[str, Lora]
    tables: dict[str, EmbeddingTable]
    norms: dict[str, Tensor]
    biases: dict[str, Tensor]
    """The biases that replace the base model's, as `norms` replace its norms."""
    offsets: dict[Tensor, int]
    """Where tensors start in the weights file."""
    has_no_effect: bool = False
    """Whether its weights are sure to leave the base model's output as it is."""


def read_peft(folder: Path, model: ModelShapes, max_rank: int, dtype: torch.dtype) -> PeftAdapter:
    """Read an adapter's folder, or raise AdapterRefused. Values are read only once shapes pass."""
    config = read_peft_config(folder)
    try:
        return _read_weights(folder, config, model, max_rank, dtype)
    except Misfit as misfit:
        misfit.named_base = config.base_model
        raise


def _read_weights(
    folder: Path, config: PeftConfig, model: ModelShapes, max_rank: int, dtype: torch.dtype
) -> PeftAdapter:
    layout = model.layout
    separate_experts = layout.separate_experts
    file = read_tensors(folder, more=2 * len(separate_experts))
    tensors = Tensors(file.tensors, dtype)
    tensors.take_untrained(layout.unused)
    tensors.refuse_ungathered()
    shapes = dict(layout.linears)
    # transformers 4 has a module for each expert, which target_modules then selects.
    is_stacked = tensors.paths.isdisjoint(separate_experts)
    if not is_stacked:
        shapes |= separate_experts
    selection = select(config, model, shapes, max_rank, tensors.trainer_paths)
    _refuse_whole_model(tensors, layout)
    vocab_size = read_vocab_size(tensors, selection, model)
    shapes |= {EMBEDDING: (model.hidden_size, vocab_size), HEAD: (vocab_size, model.hidden_size)}
    tensors.refuse_unless_in({*shapes, *(layout.experts if is_stacked else ()), *model.norm_sizes})
    loras = {
        path: _read_lora(tensors, config, selection, path, shapes)
        if path in shapes
        else _read_stacked(tensors, selection, path, layout)
        for path in selection.adapted
    }
    if selection.tied and EMBEDDING in loras and HEAD in loras:
        head = loras[HEAD]
        for ours, theirs in ((head.a, loras[EMBEDDING].b), (head.b, loras[EMBEDDING].a)):
            tensors.expect_copy(f"the LoRA of {HEAD}", ours, f"that of {EMBEDDING}", theirs.T)
    adapter = PeftAdapter(
        config,
        vocab_size,
        loras,
        read_tables(tensors, selection, model, vocab_size),
        _read_norms(tensors, selection, model),
        _read_biases(tensors, selection, model),
        file.offsets,
    )
    tensors.refuse_leftovers()
    if config.invocation:
        refuse_unless_activatable(config.invocation, features(adapter, model), loras, model)
    tensors.check_values()
    has_effect = _may_differ_beyond_lora(adapter)
    for path, lora in loras.items():
        a, b = (tensors.peaks[_key(path, half, selection)] for half in "AB")
        has_effect |= bool(a and b and lora.scale)
        factor = lora.scale * max(a, 1)
        if not b * abs(factor) <= torch.finfo(dtype).max:
            refuse_unless_finite(f"the update to {path}", lora.b, dtype, factor)
    return replace(adapter, has_no_effect=not has_effect)


def _may_differ_beyond_lora(adapter: PeftAdapter) -> bool:
    """Only the base weights could show that saved weights or DoRA's magnitudes change nothing."""
    has_rows = any(table.matrix is not None or table.token_ids for table in adapter.tables.values())
    has_bias = any(lora.bias is not None and lora.bias.any() for lora in adapter.loras.values())
    return bool(has_rows or has_bias or adapter.config.use_dora or adapter.norms or adapter.biases)


def _refuse_whole_model(tensors: Tensors, layout: Layout) -> None:
    """Name this common slip, which would otherwise be reported as a missing tensor."""
    paths = [path for path in layout.linears if path.startswith(layer_path(0, ""))]
    if all(f"{path}.weight" in tensors or f"{path}.base_layer.weight" in tensors for path in paths):
        raise AdapterRefused(
            "UnusedTensor",
            f"its weights file holds a whole model, with the base weights of {paths[0]}: "
            "save only the adapter, with PEFT's save_pretrained",
        )


def _read_lora(
    tensors: Tensors, config: PeftConfig, selection: Selection, path: str, shapes: Modules
) -> Lora:
    rank, scale = selection.adapted[path]
    outputs, inputs = shapes[path]
    return Lora(
        tensors.take(_key(path, "A", selection), rank, inputs),
        tensors.take(_key(path, "B", selection), outputs, rank),
        scale,
        tensors.take(f"{path}.lora_B.bias", outputs) if config.lora_bias else None,
        tensors.take(f"{path}.lora_magnitude_vector", outputs) if config.use_dora else None,
    )


def _read_stacked(tensors: Tensors, selection: Selection, path: str, layout: Layout) -> Lora:
    """Read the LoRA of stacked experts. A's rows go by expert first, and B's columns by rank."""
    rank, scale = selection.adapted[path]
    owner, _, name = path.rpartition(".")
    experts = layout.experts[owner]
    outputs, inputs = experts.stacked[name]
    a = tensors.take(_key(path, "A", selection), experts.number * rank, inputs)
    b = tensors.take(_key(path, "B", selection), outputs, rank * experts.number)
    b = b.unflatten(1, (rank, experts.number)).permute(2, 0, 1)
    return Lora(a.unflatten(0, (experts.number, rank)), b, scale, None, None)


def _key(path: str, half: str, selection: Selection) -> str:
    if path == EMBEDDING:
        return f"{path}.lora_embedding_{half}"
    owner, _, name = path.rpartition(".")
    if owner.endswith(".experts"):
        # The key omits the weight's name. With both weights, down_proj's wrapper is the outer one.
        is_inner = name == STACKED_GATE_UP and f"{owner}.{STACKED_DOWN}" in selection.adapted
        path = f"{owner}.base_layer" if is_inner else owner
    return f"{path}.lora_{half}.weight"


def _read_norms(tensors: Tensors, selection: Selection, model: ModelShapes) -> dict[str, Tensor]:
    """Take every norm in the file, since PEFT loads even those that modules_to_save omits."""
    norms = {}
    for path, size in model.norm_sizes.items():
        keys = [f"{path}.weight", f"{path}.modules_to_save.weight"]
        take = tensors.take_one_of if path in selection.saved else tensors.take_any
        if (weight := take(keys, size)) is not None:
            norms[path] = weight
    return norms


def _read_biases(tensors: Tensors, selection: Selection, model: ModelShapes) -> dict[str, Tensor]:
    biases = {}
    for module in (module for fused in model.biased for module in FUSED_PROJECTIONS[fused]):
        for path in (layer_path(layer, module) for layer in range(model.layers)):
            key = f"{path}.base_layer.bias" if path in selection.adapted else f"{path}.bias"
            if key in tensors:
                biases[path] = tensors.take(key, model.projection_shapes[module][0])
    return biases


def adapted_modules(adapter: PeftAdapter) -> list[str]:
    return list(dict.fromkeys(map(module_name, adapter.loras)))


def highest_rank(adapter: PeftAdapter) -> int:
    return max(lora.rank for lora in adapter.loras.values())


def features(adapter: PeftAdapter, model: ModelShapes) -> list[str]:
    """Return what an adapter uses beyond plain LoRA, in the words of its config."""
    config = adapter.config
    tables = adapter.tables.values()
    used = {
        "alora_invocation_tokens": config.invocation,
        "use_rslora": config.use_rslora,
        "use_dora": config.use_dora,
        "lora_bias": config.lora_bias,
        "bias": adapter.biases,
        "target_parameters": config.parameters,
        "rank_pattern": config.rank_pattern,
        "alpha_pattern": config.alpha_pattern,
        "exclude_modules": config.excluded,
        "layers_to_transform": config.layers,
        "modules_to_save": config.saved_modules or adapter.norms,
        "trainable_token_indices": config.trainable_tokens,
        "ensure_weight_tying": config.ensure_weight_tying,
        "saved embeddings": any(table.matrix is not None for table in tables),
        "resized vocabulary": adapter.vocab_size != model.vocab_size,
    }
    return [name for name, is_used in used.items() if is_used]
