"""Maps an adapter's weights file, and hands out its tensors under the base model's names."""

import json
import math
import mmap
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorakeet_core.config.user_files import refuse_lfs_pointer
from lorakeet_core.errors import AdapterRefused, OverLimit, quoted
from lorakeet_core.protocol.digests import ADAPTER_WEIGHTS, adapter_weights
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.worker import run_in_worker
from lorakeet_node_agent.model.config import HEAD
from lorakeet_node_agent.model.misfit import Misfit
from lorakeet_node_agent.model.other_formats import GATHER_SHARDS
from lorakeet_node_agent.model.out_of_memory import is_out_of_memory
from lorakeet_node_agent.model.peft.pickle_index import (
    MAX_INDEX_BYTES,
    MAX_TENSORS,
    View,
    check_names,
    damaged,
    read_index,
)

# Whatever goes through a large tensor does so in pieces, since each step may copy its input.
PIECE_ELEMENTS = 2**20

_FILE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
# torch.compile, FSDP and activation checkpointing add these to a key, at any depth.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# PEFT, DDP, a value head, and a bare or multimodal model put these at the start of a key.
_OUTER = {"base_model", "model", "module", "pretrained_model", "language_model"}
_MATRICES = (".lora_A.weight", ".lora_B.weight")
_PARAMETER = re.compile(
    r"\.(?=lora_|base_layer\.|token_adapter\.|modules_to_save\.|original_module\.|(weight|bias)$)"
)

INDEX_CPU_SECONDS = 2.0
INDEX_MEMORY_BYTES = 128 * 1024**2


class WeightsFile(NamedTuple):
    tensors: dict[str, Tensor]
    offsets: dict[Tensor, int]
    """Where each tensor starts in the file, if it lies there in one piece and in order."""


def read_tensors(folder: Path, more: int = 0) -> WeightsFile:
    """Map a folder's weights file. Only its index is read, so its size costs nothing.

    A safetensors file may have `more` tensors than the usual limit, for a model's many experts.
    """
    path = adapter_weights(folder)
    try:
        refuse_lfs_pointer(path)
    except ValueError as error:
        raise AdapterRefused("InvalidWeights", str(error)) from None
    try:
        if path.name == ADAPTER_WEIGHTS:
            return _map_safetensors(path, MAX_TENSORS + more)
        return _map_pickled(path)
    except ValueError as error:
        fault = str(error)
    except OverLimit as error:
        fault = f"has an index that {error}: save it as safetensors"
    except (SafetensorError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        fault = damaged(error)
    raise AdapterRefused("InvalidWeights", f"{path.name} {fault}")


class Tensors:
    """An adapter's tensors. Each must be taken exactly once, or the adapter is refused.

    Taking one looks only at its name, shape and type. No value is read until `check_values`.
    """

    def __init__(self, saved: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        """Index the saved tensors, which will run in `dtype`."""
        self.trainer_paths: dict[str, str] = {}
        """The path by which the trainer knew each module, where that differs from ours."""
        self.peaks: dict[str, float] = {}
        """The largest magnitude in each tensor, once the values are checked."""
        self._dtype = dtype
        self._taken: dict[str, Tensor] = {}
        self._copies: list[tuple[str, Tensor, str, Tensor]] = []
        self._untrained: dict[str, Tensor] = {}
        self._paths: dict[str, str] = {}
        self._unread: dict[str, tuple[str, Tensor]] = {}
        for written, tensor in saved.items():
            trainer_path, path, parameter = _split(written)
            if (key := f"{path}.{parameter}") in self._unread:
                raise AdapterRefused(
                    "UnusedTensor",
                    f"{quoted(written)} and {quoted(self._unread[key][0])} are the same weight: "
                    "save one adapter, with PEFT's save_pretrained",
                )
            self._unread[key] = (written, tensor)
            self._paths[key] = path
            if trainer_path != path:
                self.trainer_paths[path] = trainer_path

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    @property
    def paths(self) -> set[str]:
        """The modules of which the file has any tensor."""
        return set(self._paths.values())

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._unread[key][1].shape)

    def take(self, key: str, *shape: int) -> Tensor:
        if key not in self._unread:
            raise Misfit("MissingTensor", f"the weights lack {key}, which the config selects")
        _, tensor = self._unread.pop(key)
        if tensor.shape != shape:
            raise Misfit(
                "WrongShape",
                f"{key} has shape {quoted(list(tensor.shape))}, and its config and the base model "
                f"call for {list(shape)}",
            )
        if tensor.dtype not in _FILE_DTYPES:
            raise AdapterRefused(
                "InvalidWeights", f"{key} is {tensor.dtype}: save it in fp32, fp16 or bf16"
            )
        self._taken[key] = tensor
        return tensor

    def take_any(self, keys: list[str], *shape: int) -> Tensor | None:
        """Take a weight that PEFT may save under several keys, or return None if it has none."""
        found = {key: self.take(key, *shape) for key in keys if key in self}
        first = next(iter(found), "")
        for key, tensor in found.items():
            self.expect_copy(key, tensor, first, found[first])
        return found.get(first)

    def take_one_of(self, keys: list[str], *shape: int) -> Tensor:
        """Do as `take_any`, but refuse the adapter if it has none of the keys."""
        found = self.take_any(keys, *shape)
        return self.take(keys[0], *shape) if found is None else found

    def take_untrained(self, modules: tuple[str, ...]) -> None:
        """Take the LoRA in modules that no text passes through, whose B must still be zero.

        A name such as q_proj selects a vision tower's modules too, and text leaves them untrained.
        """
        starts = tuple(f"{module}." for module in modules)
        for key in [key for key in self._unread if key.startswith(starts)]:
            written, tensor = self._unread.pop(key)
            if not key.endswith(_MATRICES):
                raise _not_for_text(written)
            if key.endswith(".lora_B.weight"):
                self._untrained[written] = tensor

    def expect_copy(self, key: str, tensor: Tensor, original_key: str, original: Tensor) -> None:
        """Have `check_values` refuse the adapter unless the two tensors are equal."""
        if tensor is not original:
            self._copies.append((key, tensor, original_key, original))

    def check_values(self) -> None:
        for written, tensor in self._untrained.items():
            if tensor.dtype not in _FILE_DTYPES or tensor.any():
                raise _not_for_text(written)
        for key, tensor in self._taken.items():
            self.peaks[key] = refuse_unless_finite(key, tensor, self._dtype)
        for key, tensor, original_key, original in self._copies:
            pairs = zip(pieces(tensor), pieces(original), strict=True)
            if tensor.shape != original.shape or not all(
                torch.equal(ours, theirs.to(ours.dtype)) for ours, theirs in pairs
            ):
                raise AdapterRefused(
                    "UnusedTensor",
                    f"{key} differs from {original_key}, and PEFT keeps only one of the two. To "
                    "train a tied embedding and head apart, use modules_to_save without "
                    "ensure_weight_tying",
                )

    def refuse_ungathered(self) -> None:
        """Refuse what one rank of sharded training saves: no tensors, or empty or flat ones."""
        cause = f"as when sharded training saves one rank's part: {GATHER_SHARDS}"
        if not self._paths:
            raise AdapterRefused("MissingTensor", f"its weights file has no tensors, {cause}")
        for key, (_, tensor) in self._unread.items():
            if key.endswith(_MATRICES) and (tensor.dim() == 1 or not tensor.numel()):
                shape = quoted(list(tensor.shape))
                raise AdapterRefused("WrongShape", f"{quoted(key)} has shape {shape}, {cause}")

    def refuse_unless_in(self, paths: set[str]) -> None:
        """Refuse tensors of other modules. Call it first: a stray key says more than a lack."""
        self._refuse([key for key in self._unread if self._paths[key] not in paths])

    def refuse_leftovers(self) -> None:
        self._refuse(list(self._unread))

    def _refuse(self, keys: list[str]) -> None:
        if keys:
            raise Misfit(
                "UnusedTensor",
                f"{len(keys)} tensor(s) would go unused, such as "
                f"{quoted(self._unread[min(keys)][0])}: the base model has no such weight, or the "
                "config does not select it. Remove what is no part of the adapter",
            )


def pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Split a tensor into runs of whole rows, of about `PIECE_ELEMENTS` each."""
    if tensor.numel() <= PIECE_ELEMENTS:
        return (tensor,)
    return tuple(tensor.split(max(PIECE_ELEMENTS // tensor[0].numel(), 1)))


def refuse_unless_finite(name: str, tensor: Tensor, dtype: torch.dtype, scale: float = 1) -> float:
    """Refuse a tensor that overflows `dtype` once scaled, or return its largest magnitude."""
    peak = 0.0
    for piece in pieces(tensor) if tensor.numel() else ():
        low, high = map(float, piece.aminmax())
        is_finite = math.isfinite(low) and math.isfinite(high)
        peak = max(peak, -low, high)
        if not (is_finite and peak * abs(scale) <= torch.finfo(dtype).max):
            fault = f"overflows {dtype}" if is_finite else "holds NaN or infinity"
            raise AdapterRefused("InvalidWeights", f"{name} {fault}: use an earlier checkpoint")
    return peak


def _not_for_text(written: str) -> AdapterRefused:
    return AdapterRefused(
        "UnusedTensor",
        f"{quoted(written, 200)} is trained, but only text is served, and none passes through that "
        "module: remove its tensors, or train with exclude_modules",
    )


def _split(key: str) -> tuple[str, str, str]:
    """Return the trainer's path for a key's module, our path, and the parameter's name."""
    unwrapped = ".".join(part for part in key.split(".") if part not in _WRAPPERS)
    cut = _PARAMETER.search(unwrapped)
    module, parameter = (unwrapped[: cut.start()], unwrapped[cut.end() :]) if cut else (key, "")
    parts = module.split(".")
    inner = next((index for index, part in enumerate(parts) if part not in _OUTER), 0)
    # transformers 5 renamed this module of Mixtral.
    path = ".".join(parts[inner:]).replace(".block_sparse_moe.", ".mlp.")
    parameter = ".".join(part for part in parameter.split(".") if part != "default")
    return (
        module.rpartition("base_model.model.")[2],
        path if path == HEAD else f"model.{path}",
        parameter.replace("lora_magnitude_vector.weight", "lora_magnitude_vector"),
    )


def _map_safetensors(path: Path, most: int) -> WeightsFile:
    most_bytes = MAX_INDEX_BYTES * most // MAX_TENSORS
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
    # A header that is longer than the file is damage, which the library names.
    if most_bytes < header_bytes < path.stat().st_size:
        raise ValueError(f"has a header of over {format_size(most_bytes)}")
    with safe_open(path, "pt") as opened:
        check_names(names := opened.keys(), most)
        tensors = {name: opened.get_tensor(name) for name in names}
    # The library has checked the header, but does not tell the offsets.
    with path.open("rb") as file:
        header = json.loads(file.read(8 + header_bytes)[8:])
    starts = (8 + header_bytes + header[name]["data_offsets"][0] for name in tensors)
    return WeightsFile(tensors, dict(zip(tensors.values(), starts, strict=True)))


def _map_pickled(path: Path) -> WeightsFile:
    views = run_in_worker(
        read_index, path, memory=INDEX_MEMORY_BYTES, cpu_seconds=INDEX_CPU_SECONDS
    )
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    try:
        tensors = {name: _tensor(mapping, view) for name, view in views.items()}
    except ValueError as error:
        raise ValueError(damaged(error)) from None
    offsets = {
        tensor: view.storage[1] + view.offset * tensor.itemsize
        for tensor, view in zip(tensors.values(), views.values(), strict=True)
        if tensor.is_contiguous()
    }
    return WeightsFile(tensors, offsets)


def _tensor(mapping: mmap.mmap, view: View) -> Tensor:
    """Map one tensor. torch checks that its storage lies in the file, and its view in that."""
    kind, start, elements = view.storage
    dtype = getattr(torch, kind.dtype)
    if not elements:
        return torch.empty(view.shape, dtype=dtype)
    storage = torch.frombuffer(mapping, dtype=dtype, count=elements, offset=start)
    return storage.as_strided(view.shape, view.strides, view.offset)
