"""Reads an adapter's weights file as tensors and nothing else."""

import pickletools
import re
import warnings
import zipfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from lorakeet_core.digests import ADAPTER_WEIGHTS, adapter_weights
from lorakeet_core.errors import AdapterRefused, quoted
from lorakeet_core.user_files import refuse_lfs_pointer

MAX_PICKLE_BYTES = 16 * 1024**2
# Tied tensors share their bytes, and PEFT saves an embedding under up to three keys.
_MOST_VIEWS = 8
_TENSOR_GLOBALS = re.compile(
    r"collections OrderedDict|torch \w+Storage|torch\._utils _rebuild_(tensor_v2|parameter)"
)
_CURE = "save it as safetensors"


def read_tensors(folder: Path) -> dict[str, Tensor]:
    path = adapter_weights(folder)
    try:
        refuse_lfs_pointer(path)
    except ValueError as error:
        raise AdapterRefused("InvalidWeights", str(error)) from None
    try:
        return load_file(path) if path.name == ADAPTER_WEIGHTS else _unpickle(path)
    except AdapterRefused:
        raise
    except Exception as error:  # Each layer of a damaged archive fails in its own way.
        cause = " ".join(str(error).split())[:200]
        raise AdapterRefused(
            "InvalidWeights", f"{path.name} is truncated or damaged ({cause}): copy it again"
        ) from None


def _unpickle(path: Path) -> dict[str, Tensor]:
    size = path.stat().st_size
    for pickled in _pickles(path, size):
        _refuse_code(path, pickled)
    with warnings.catch_warnings(action="ignore"):
        content = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(content, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items()
    ):
        raise AdapterRefused("InvalidWeights", f"{path.name} is not a mapping of names to tensors")
    if sum(tensor.nbytes for tensor in content.values()) > _MOST_VIEWS * size:
        raise AdapterRefused("InvalidWeights", f"{path.name} claims more than it holds: {_CURE}")
    return {key: tensor.detach() for key, tensor in content.items()}


def _pickles(path: Path, size: int) -> list[bytes]:
    with path.open("rb") as file:
        if (start := file.read(2)) != b"PK":
            _refuse_code(path, start + file.read(MAX_PICKLE_BYTES))
            raise AdapterRefused("InvalidWeights", f"{path.name} predates torch 1.6: {_CURE}")
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        pickles = [entry for entry in entries if entry.filename.lower().endswith(".pkl")]
        if sum(entry.file_size for entry in entries) > size:
            raise AdapterRefused("InvalidWeights", f"{path.name} is compressed: {_CURE}")
        if sum(entry.file_size for entry in pickles) > MAX_PICKLE_BYTES:
            raise AdapterRefused("InvalidWeights", f"{path.name} has too large an index: {_CURE}")
        return [archive.read(entry) for entry in pickles]


def _refuse_code(path: Path, pickled: bytes) -> None:
    """torch would run none of it, but its error names no cause, and it allows more than tensors."""
    texts = ["", ""]
    for operation, argument, _ in pickletools.genops(pickled):
        if operation.name in ("GLOBAL", "INST", "STACK_GLOBAL"):
            name = argument or " ".join(texts)
            if not _TENSOR_GLOBALS.fullmatch(name):
                raise AdapterRefused(
                    "InvalidWeights",
                    f"{path.name} holds code, not only tensors: it calls "
                    f"{quoted(name.replace(' ', '.'))}. Nothing was run; {_CURE}",
                )
        elif isinstance(argument, str):
            texts = [texts[1], argument]
