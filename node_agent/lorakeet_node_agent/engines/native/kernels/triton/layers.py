"""The decoder layers on a GPU: cuBLAS for the base weights, and Triton for all the rest."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from lorakeet_node_agent.engines.native.device import upload
from lorakeet_node_agent.engines.native.kernels.triton.attention import attend
from lorakeet_node_agent.engines.native.kernels.triton.elementwise import (
    add_and_norm,
    rotate_and_store,
    silu_multiply,
)
from lorakeet_node_agent.engines.native.kernels.triton.lora import FusedLora
from lorakeet_node_agent.engines.native.kernels.triton.plan import PackedPlan, StepPlan
from lorakeet_node_agent.engines.native.llama import Llama
from lorakeet_node_agent.engines.native.lora import ExtrasSpan
from lorakeet_node_agent.engines.native.scheduler import Chunk
from lorakeet_node_agent.engines.native.slots import PagedSlots
from lorakeet_node_agent.model.config import (
    ATTENTION_NORM,
    FUSED_PROJECTIONS,
    KEY_NORM,
    MLP_NORM,
    QUERY_NORM,
)
from lorakeet_node_agent.model.layout import layer_path


class TritonLayers:
    def __init__(self, model: Llama, blocks: Tensor, slots: PagedSlots) -> None:
        self.model = model
        self.blocks = blocks
        self.slots = slots
        self._loras = {fused: FusedLora(slots, fused) for fused in FUSED_PROJECTIONS}

    def run(self, hidden: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        packed = PackedPlan(chunks)
        extras_spans = self.slots.extras_of(chunks)
        # Triton launches on the thread's current device, wherever the tensors are.
        with torch.cuda.device_of(self.blocks):
            plan = packed.over(upload(packed.numbers, self.blocks.device, torch.int32))
            return self.forward(hidden, plan, extras_spans).index_select(0, plan.kept_rows)

    def forward(self, hidden: Tensor, plan: StepPlan, extras_spans: list[ExtrasSpan]) -> Tensor:
        """Return every row's result. The launches depend on the plan's sizes, not its values."""
        rotation = self.model.rotation(plan.positions)
        hidden = hidden.contiguous()
        update = None

        def project(inputs: Tensor, layer: int, fused: str) -> Tensor:
            outputs = self.model.layers[layer][fused](inputs)
            if len(plan.lora_tiles):
                self._loras[fused].add(outputs, inputs, layer, plan.lora_tiles)
            for extras, rows in extras_spans:
                extras.adjust(layer_path(layer, fused), outputs[rows])
            return outputs

        for layer, window in enumerate(self.model.config.windows):
            hidden, normed = self._norm(
                hidden, update, layer_path(layer, ATTENTION_NORM), extras_spans
            )
            queries = self._store_kv(
                project(normed, layer, "qkv"), layer, plan, rotation, extras_spans
            )
            update = project(attend(queries, self.blocks, layer, window, plan), layer, "out")
            hidden, normed = self._norm(hidden, update, layer_path(layer, MLP_NORM), extras_spans)
            update = project(silu_multiply(project(normed, layer, "gate_up")), layer, "down")
        return hidden if update is None else update.add_(hidden)

    def _norm(
        self, hidden: Tensor, update: Tensor | None, path: str, extras_spans: list[ExtrasSpan]
    ) -> tuple[Tensor, Tensor]:
        epsilon = self.model.config.norm_epsilon
        hidden, normed = add_and_norm(hidden, update, self.model.norms[path], epsilon)
        for extras, rows in extras_spans:
            if path in extras.norms:
                normed[rows] = rms_norm(hidden[rows], hidden.shape[1:], extras.norms[path], epsilon)
        return hidden, normed

    def _store_kv(
        self,
        qkv: Tensor,
        layer: int,
        plan: StepPlan,
        rotation: tuple[Tensor, Tensor],
        extras_spans: list[ExtrasSpan],
    ) -> Tensor:
        """Write the step's keys and values to their blocks, and return the rotated queries."""
        config = self.model.config
        base_norms = self.model.norms
        queries = qkv.new_empty((len(qkv), config.heads, config.head_size))
        paths = layer_path(layer, QUERY_NORM), layer_path(layer, KEY_NORM)

        def store(rows: slice, own_norms: dict[str, Tensor]) -> None:
            query_norm, key_norm = (own_norms.get(path, base_norms.get(path)) for path in paths)
            norms = (query_norm, key_norm)
            epsilon = config.norm_epsilon
            rotate_and_store(qkv, queries, self.blocks, layer, plan, rows, rotation, norms, epsilon)

        store(slice(0, len(qkv)), {})
        for extras, rows in extras_spans:
            if any(path in extras.norms for path in paths):
                store(rows, extras.norms)
        return queries
