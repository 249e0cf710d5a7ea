"""Reads a base model's safetensors files, and computes the model's identity."""

import math
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorakeet_core.errors import SetupError
from lorakeet_core.protocol.digests import digest_fields, hash_file
from lorakeet_node_agent.engines.native.kv_cache import KV_FORMAT
from lorakeet_node_agent.model.config import weight_files

_HALF_WIDTH = {"BF16": torch.bfloat16, "F16": torch.float16}


def model_identity(folder: Path, dtype: torch.dtype) -> str:
    """Return a digest of all that decides a KV block's content, besides adapter and tokens."""
    fields = [
        ("lorakeet-model", b"1"),
        ("kv-format", str(KV_FORMAT).encode()),
        ("dtype", str(dtype).removeprefix("torch.").encode()),
    ]
    files = [(name, hash_file(folder / name)) for name in ("config.json", *weight_files(folder))]
    return digest_fields(fields + files)


class Checkpoint:
    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self.matrix_dtype = dtype
        """The type that `take` gives matrices. The loader may narrow it to the files' own."""
        self.parameters = 0
        self._unread: dict[str, Path] = {}
        self._stored_as: set[str] = set()
        for name in weight_files(folder):
            with _opened(folder / name) as file:
                keys = file.keys()
                self._unread.update(dict.fromkeys(keys, folder / name))
                tensors = [file.get_slice(key) for key in keys]
                self.parameters += sum(math.prod(tensor.get_shape()) for tensor in tensors)
                self._stored_as |= {t.get_dtype() for t in tensors if len(t.get_shape()) == 2}

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    @property
    def exact_matrix_dtype(self) -> torch.dtype:
        """The narrowest type that holds every matrix as exactly as `dtype` would."""
        if self.dtype == torch.float32 and len(self._stored_as) == 1:
            return _HALF_WIDTH.get(min(self._stored_as), self.dtype)
        return self.dtype

    def take(self, key: str, *shape: int) -> Tensor:
        if key not in self._unread:
            raise SetupError(f"the weights lack {key}")
        # The file is reopened each time, or all that was read would stay resident until the end.
        with _opened(self._unread.pop(key)) as file:
            tensor: Tensor = file.get_tensor(key)
        if tensor.shape != shape:
            raise SetupError(f"{key} is {list(tensor.shape)}, and config.json says {list(shape)}")
        dtype = self.matrix_dtype if len(shape) == 2 else self.dtype
        # Always copy, since the tensor maps a file that may be overwritten while we serve.
        return tensor.to(self.device, dtype, copy=True)

    def refuse_leftovers(self) -> None:
        # Old checkpoints store the rotary frequencies, which follow from the config.
        if unused := [key for key in self._unread if not key.endswith("rotary_emb.inv_freq")]:
            raise SetupError(f"the weights hold {unused[0]}, for which its config has no place")


def _opened(path: Path) -> safe_open:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise SetupError(f"{path.name} cannot be read: {error}") from None
