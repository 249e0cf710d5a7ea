"""Checks an adapter for vLLM, and rewrites it as the plainest LoRA.

That way vLLM reads none of a tenant's own bytes, and is left no option that it could ignore.
"""

import json
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save
from torch.nn.functional import pad

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.protocol.digests import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from lorakeet_core.protocol.footprint import ONE_SLOT, Footprint
from lorakeet_core.quantities import format_size
from lorakeet_node_agent.engines.vllm.lora_layout import in_vllm_layout
from lorakeet_node_agent.model.config import ModelShapes
from lorakeet_node_agent.model.layout import Layout, module_name
from lorakeet_node_agent.model.peft.adapter import Lora, PeftAdapter, adapted_modules, features

NAME_PREFIX = "lorakeet-"
# These only choose modules, ranks and scales, which the rewritten files spell out. The last is
# left out of the files, and each request says where the adapter comes on.
_APPLIED_FEATURES = {
    *("use_rslora", "rank_pattern", "alpha_pattern", "exclude_modules", "layers_to_transform"),
    *("ensure_weight_tying", "target_parameters"),
    "alora_invocation_tokens",
}


@dataclass(frozen=True)
class PlainLora:
    digest: str
    """The digest of the revision that this was made from."""
    config: str
    weights: bytes
    vocab_size: int
    base_model: str | None = None
    footprint: Footprint = ONE_SLOT
    invocation: tuple[int, ...] = ()
    has_no_effect: bool = False

    @property
    def name(self) -> str:
        """The name for vLLM, which keys its cache by name, so other weights must never share it."""
        return vllm_name(self.digest)

    @property
    def nbytes(self) -> int:
        return len(self.weights)

    def write(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / ADAPTER_WEIGHTS).write_bytes(self.weights)
        (folder / ADAPTER_CONFIG).write_text(self.config)


def vllm_name(digest: str) -> str:
    return NAME_PREFIX + digest.replace(":", "-")


def refuse_unless_plain(
    adapter: PeftAdapter, model: ModelShapes, modules: Collection[str] | None = None
) -> None:
    """Refuse an adapter that vLLM would apply only in part.

    It applies LoRA on `modules`, or on all of the model's layers if no trial has shown otherwise.
    """
    layout = model.layout
    if modules is None:
        modules = set(map(module_name, layout.modules))
    applied = {*modules, *_expert_module_names(layout, modules)}
    faults = [name for name in features(adapter, model) if name not in _APPLIED_FEATURES]
    faults += [f"LoRA on {m}" for m in adapted_modules(adapter) if m not in applied]
    if faults:
        raise AdapterRefused(
            "UnsupportedOption",
            f"it uses {', '.join(faults)}, which this pool's vLLM does not apply: "
            "train without that, or use a pool with engine: torch if that runs the model",
        )


def _expert_module_names(layout: Layout, modules: Collection[str]) -> set[str]:
    """Return the names of single experts' modules, if `modules` has both of the stacked weights."""
    if not all(module_name(path) in modules for path in layout.stacked_experts):
        return set()
    return {f"experts.{name}" for experts in layout.experts.values() for name in experts.names}


def refuse_huge_padding(adapter: PeftAdapter, model: ModelShapes, ram_size: int) -> None:
    """Refuse a small adapter that one rank for all modules, and all experts, would make huge."""
    loras = adapter.loras
    rank = max(lora.rank for lora in loras.values())
    own = sum(lora.a.nbytes + lora.b.nbytes for lora in loras.values())
    padded = sum(
        rank * (lora.a.shape[-1] + len(lora.b)) * lora.a.element_size()
        for _, lora in in_vllm_layout(loras, model)
    )
    if padded > 2 * own + ram_size:
        raise AdapterRefused(
            "OutOfMemory",
            f"vLLM needs one rank for all modules and all of a layer's experts, which makes it "
            f"{format_size(padded)}: train with one rank, or raise the pool's adapters.ramSize",
        )


def plain_lora(
    digest: str, loras: Mapping[str, Lora], model: ModelShapes, base_model: str | None = None
) -> PlainLora:
    """Give all modules one rank and one scale: zeros pad the ranks, and B takes any other scale."""
    rank = max(lora.rank for lora in loras.values())
    scales = {x.scale for x in loras.values()}
    scale = min(scales) if len(scales) == 1 else 1.0
    tensors: dict[str, torch.Tensor] = {}
    modules = set()
    for path, lora in in_vllm_layout(loras, model):
        modules.add(path.rpartition(".")[2])
        b = lora.b if lora.scale == scale else lora.b.float() * lora.scale
        # `pad` copies, and a pickle's tensors may share memory, which safetensors refuses.
        halves = pad(lora.a, (0, 0, 0, rank - lora.rank)), pad(b, (0, rank - lora.rank))
        for half, tensor in zip("AB", halves, strict=True):
            tensors[f"base_model.model.{path}.lora_{half}.weight"] = tensor.contiguous()
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": scale * rank,
        "target_modules": sorted(modules),
    }
    return PlainLora(digest, json.dumps(config), save(tensors), model.vocab_size, base_model)
