"""A base model's safetensors files: their tensors, and their identity."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorakeet_core.digests import digest_fields, hash_file
from lorakeet_core.errors import SetupError
from lorakeet_node_agent.engine.kv_cache import KV_FORMAT
from lorakeet_node_agent.engine.model_config import weight_files


def model_identity(folder: Path, dtype: torch.dtype) -> str:
    """All that decides a KV block's content but the adapter and the tokens."""
    fields = [
        ("lorakeet-model", b"1"),
        ("kv-format", str(KV_FORMAT).encode()),
        ("dtype", str(dtype).removeprefix("torch.").encode()),
    ]
    files = [(name, hash_file(folder / name)) for name in ("config.json", *weight_files(folder))]
    return digest_fields(fields + files)


class Checkpoint:
    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._unread = {}
        for name in weight_files(folder):
            try:
                file = safe_open(folder / name, "pt")
            except (OSError, SafetensorError) as error:
                raise SetupError(f"{name} cannot be read: {error}") from None
            self._unread.update(dict.fromkeys(file.keys(), file))

    def __contains__(self, key: str) -> bool:
        return key in self._unread

    def take(self, key: str, *shape: int) -> Tensor:
        if key not in self._unread:
            raise SetupError(f"the weights lack {key}")
        tensor: Tensor = self._unread.pop(key).get_tensor(key)
        if tensor.shape != shape:
            raise SetupError(f"{key} is {list(tensor.shape)}, and config.json says {list(shape)}")
        # Always a copy: the tensor maps a file that may be overwritten while we serve.
        return tensor.to(self._device, self._dtype, copy=True)

    def refuse_leftovers(self) -> None:
        # Old checkpoints store the rotary frequencies, which follow from the config.
        if unused := [key for key in self._unread if not key.endswith("rotary_emb.inv_freq")]:
            raise SetupError(f"the weights hold {unused[0]}, for which its config has no place")
