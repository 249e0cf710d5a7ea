"""A stand-in for the GPU kernel that runs experts with LoRA, which vLLM's CPU build lacks.

vLLM's workers import this, given --worker-extension-cls. It reads the LoRA weights from vLLM's own
slots, so the loading of an adapter, the routers and the rest of the model are the real ones.
"""

import torch
from torch.nn.functional import gelu, silu
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts


class Extension:
    """It adds nothing to the worker."""


def _apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **options):
    lora = self._lora_context
    slots = lora.punica_wrapper.token_lora_indices[: len(hidden_states)]
    result = torch.zeros_like(output)
    for expert in range(len(w1)):
        rows, choices = torch.where(topk_ids == expert)
        x = hidden_states[rows]
        updates = _updates(x, lora.w13_lora_a_stacked, lora.w13_lora_b_stacked, slots[rows], expert)
        gate, up = (x @ w1[expert].T + updates).chunk(2, -1)
        x = up * (silu(gate) if activation.value == "silu" else gelu(gate, approximate="tanh"))
        updates = _updates(x, lora.w2_lora_a_stacked, lora.w2_lora_b_stacked, slots[rows], expert)
        y = x @ w2[expert].T + updates
        if not options["apply_router_weight_on_input"]:
            y *= topk_weights[rows, choices, None]
        result.index_add_(0, rows, y)
    output.copy_(result)


def _updates(x, all_a, all_b, slots, expert):
    pairs = zip(all_a, all_b, strict=True)
    parts = [
        torch.einsum("ti,tri,tor->to", x, a[slots, expert], b[slots, expert]) for a, b in pairs
    ]
    return torch.cat(parts, -1) * (slots >= 0)[:, None]


TritonExperts.apply = _apply
