"""Maps an adapter's weights file as tensors. Only its index is read, so its size costs nothing."""

import mmap
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorakeet_core.digests import ADAPTER_WEIGHTS, adapter_weights
from lorakeet_core.errors import AdapterRefused, OverLimit
from lorakeet_core.quantities import format_size
from lorakeet_core.user_files import refuse_lfs_pointer
from lorakeet_core.workers import run_apart
from lorakeet_node_agent.engine.out_of_memory import is_out_of_memory
from lorakeet_node_agent.engine.peft.pickle_index import (
    MAX_INDEX_BYTES,
    View,
    check_names,
    damaged,
    read_index,
)

INDEX_CPU_SECONDS = 2.0
INDEX_MEMORY_BYTES = 128 * 1024**2


def read_tensors(folder: Path) -> dict[str, Tensor]:
    path = adapter_weights(folder)
    try:
        refuse_lfs_pointer(path)
    except ValueError as error:
        raise AdapterRefused("InvalidWeights", str(error)) from None
    try:
        return _map_safetensors(path) if path.name == ADAPTER_WEIGHTS else _map_pickled(path)
    except ValueError as error:
        fault = str(error)
    except OverLimit as error:
        fault = f"has an index that {error}: save it as safetensors"
    except (SafetensorError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        fault = damaged(error)
    raise AdapterRefused("InvalidWeights", f"{path.name} {fault}")


def _map_safetensors(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
    # A header that is longer than the file is damage, which the library names.
    if MAX_INDEX_BYTES < header_bytes < path.stat().st_size:
        raise ValueError(f"has a header of over {format_size(MAX_INDEX_BYTES)}")
    with safe_open(path, "pt") as opened:
        check_names(names := opened.keys())
        return {name: opened.get_tensor(name) for name in names}


def _map_pickled(path: Path) -> dict[str, Tensor]:
    views = run_apart(read_index, path, memory=INDEX_MEMORY_BYTES, cpu_seconds=INDEX_CPU_SECONDS)
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    try:
        return {name: _tensor(mapping, view) for name, view in views.items()}
    except ValueError as error:
        raise ValueError(damaged(error)) from None


def _tensor(mapping: mmap.mmap, view: View) -> Tensor:
    """torch checks that the storage lies within the file, and the view within the storage."""
    kind, start, elements = view.storage
    dtype = getattr(torch, kind.dtype)
    if not elements:
        return torch.empty(view.shape, dtype=dtype)
    storage = torch.frombuffer(mapping, dtype=dtype, count=elements, offset=start)
    return storage.as_strided(view.shape, view.strides, view.offset)
