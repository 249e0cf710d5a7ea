"""Reads a PEFT adapter's tensors into host RAM. Every tensor is used, or it is refused."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lorakeet_core.digests import ADAPTER_WEIGHTS
from lorakeet_core.errors import AdapterRefused, quoted
from lorakeet_node_agent.engine.lora_slots import LoraWeights
from lorakeet_node_agent.engine.model_config import ModelConfig
from lorakeet_node_agent.engine.peft_config import read_peft_config

_FILE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def read_lora(folder: Path, model: ModelConfig, max_rank: int, dtype: torch.dtype) -> LoraWeights:
    config = read_peft_config(folder, max_rank)
    tensors = _read_tensors(folder / ADAPTER_WEIGHTS)
    rank, shapes = config.rank, model.projection_shapes
    selected = {
        f"base_model.model.{path}": (module, layer)
        for module in shapes
        for layer in range(model.layers)
        if config.selects(path := f"model.layers.{layer}.{module}")
    }
    shrink: dict[str, Tensor] = {}
    expand: dict[str, Tensor] = {}
    _refuse_unused(tensors, {f"{stem}.lora_{half}.weight" for stem in selected for half in "AB"})
    for stem, (module, layer) in selected.items():
        outputs, inputs = shapes[module]
        if module not in shrink:
            shrink[module] = torch.zeros((model.layers, rank, inputs), dtype=dtype)
            expand[module] = torch.zeros((model.layers, rank, outputs), dtype=dtype)
        shrink[module][layer] = _checked(tensors, f"{stem}.lora_A.weight", rank, inputs)
        lora_b = _checked(tensors, f"{stem}.lora_B.weight", outputs, rank)
        expand[module][layer] = lora_b.T.float() * config.scale
    if not selected:
        raise AdapterRefused("InvalidConfig", "target_modules names no module of the base model")
    for module in shrink:
        if not (shrink[module].isfinite().all() and expand[module].isfinite().all()):
            raise AdapterRefused("InvalidWeights", f"the weights of {module} hold NaN or infinity")
    return LoraWeights(rank, shrink, expand)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            if file.read(24).startswith(b"version https://git-lfs"):
                raise AdapterRefused(
                    "InvalidWeights", f"{path.name} is a Git LFS pointer: run `git lfs pull`"
                )
        return load_file(path)
    except (OSError, SafetensorError, RuntimeError, ValueError, KeyError) as error:
        raise AdapterRefused(
            "InvalidWeights", f"{path.name} is truncated or damaged: {str(error)[:200]}"
        ) from None


def _refuse_unused(tensors: dict[str, Tensor], expected: set[str]) -> None:
    if unused := sorted(tensors.keys() - expected):
        raise AdapterRefused(
            "UnusedTensor",
            f"{len(unused)} tensor(s) would go unused, such as {quoted(unused[0])}: Lorakeet "
            "applies LoRA to the base model's attention and MLP projections that target_modules "
            "selects. Was it trained on another base model?",
        )


def _checked(tensors: dict[str, Tensor], key: str, *shape: int) -> Tensor:
    tensor = tensors.get(key)
    if tensor is None:
        raise AdapterRefused(
            "MissingTensor",
            f"{ADAPTER_WEIGHTS} lacks {key}, which target_modules selects. "
            "Was it trained on another base model?",
        )
    if tensor.shape != shape:
        raise AdapterRefused(
            "WrongShape",
            f"{key} has shape {quoted(list(tensor.shape))}, and r and the base model call for "
            f"{list(shape)}. Was it trained on another base model?",
        )
    if tensor.dtype not in _FILE_DTYPES:
        raise AdapterRefused("InvalidWeights", f"{key} is {tensor.dtype}, not a 16 to 64-bit float")
    return tensor
