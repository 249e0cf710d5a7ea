"""Moves LoRA weights from transformers' modules to vLLM's, where the two differ.

vLLM rearranges some base weights as it loads them, and does not do the same for an adapter.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from lorakeet_node_agent.model.config import ModelShapes
from lorakeet_node_agent.model.layout import STACKED_DOWN, STACKED_GATE_UP, Experts, Layout, Shape
from lorakeet_node_agent.model.peft.adapter import Lora

Placed = Iterator[tuple[str, Lora]]


def in_vllm_layout(loras: Mapping[str, Lora], model: ModelShapes) -> Placed:
    """Yield each of vLLM's paths with its weights. Some of them share memory."""
    layout = model.layout
    for path, lora in (*_linears(loras, model), *_experts(loras, layout)):
        if layout.model_type == "mixtral":
            path = path.replace(".mlp.", ".block_sparse_moe.")
        yield _prefix(layout) + path.removeprefix("model."), lora


def _prefix(layout: Layout) -> str:
    """Return the path of the text part. Under another, vLLM loads an adapter and ignores it."""
    if not layout.is_multimodal:
        return "model."
    is_llama4 = layout.model_type == "llama4_text"
    return "language_model.model." if is_llama4 else "model.language_model."


def _linears(loras: Mapping[str, Lora], model: ModelShapes) -> Placed:
    layout = model.layout
    for path, lora in loras.items():
        if path not in layout.linears:
            continue
        owner, _, name = path.rpartition(".")
        if layout.model_type == "llama4_text" and name in ("q_proj", "k_proj"):
            # transformers rotates neighbouring outputs of a head together, and vLLM its two halves.
            pairs = lora.b.unflatten(0, (-1, model.head_size // 2, 2))
            lora = replace(lora, b=pairs.transpose(1, 2).flatten(0, 2))
        yield path, lora
        if name == "k_proj" and f"{owner}.v_proj" not in layout.linears:
            # Some of Gemma 4's layers take their values from k_proj, of which vLLM makes a copy.
            yield f"{owner}.v_proj", lora
        if name == "in_proj_z" and (first := f"{owner}.in_proj_qkv") not in loras:
            # vLLM fuses these two of Qwen3.5's, and cannot place the second without the first.
            yield first, _zero(lora, layout.linears[first])


def _experts(loras: Mapping[str, Lora], layout: Layout) -> Placed:
    """Yield LoRA for all the experts of a layer that has any, since vLLM takes no fewer."""
    for owner, experts in layout.experts.items():
        start = f"{owner}."
        own = {path.removeprefix(start): x for path, x in loras.items() if path.startswith(start)}
        if not own:
            continue
        like = next(iter(own.values()))
        own |= _unstacked(own, experts)
        for name, shape in experts.separate.items():
            yield start + name, own.get(name) or _zero(like, shape)


def _unstacked(loras: Mapping[str, Lora], experts: Experts) -> dict[str, Lora]:
    gate, up, down = experts.names
    shares = (
        (gate, STACKED_GATE_UP, slice(experts.width)),
        (up, STACKED_GATE_UP, slice(experts.width, None)),
        (down, STACKED_DOWN, slice(None)),
    )
    return {
        f"{expert}.{name}": replace(lora, a=lora.a[expert], b=lora.b[expert, rows])
        for name, stack, rows in shares
        if (lora := loras.get(stack))
        for expert in range(experts.number)
    }


def _zero(like: Lora, shape: Shape) -> Lora:
    outputs, inputs = shape
    a = torch.zeros(1, inputs, dtype=like.a.dtype)
    return replace(like, a=a, b=a.new_zeros(outputs, 1))
