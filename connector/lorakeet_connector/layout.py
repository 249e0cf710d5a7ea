"""Finds out whether the tiers can hold vLLM's KV cache, and what a block's bytes depend on."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import vllm

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig


class UnsupportedCache(Exception):
    pass


def check(config: "VllmConfig", managers: Sequence[object]) -> None:
    """Raise UnsupportedCache unless a block has every layer's KV for all of its tokens.

    `managers` allocate each group's blocks. Their classes change less than the layers' specs do.
    """
    kinds = [type(manager).__name__ for manager in managers]
    if "MambaManager" in kinds:
        raise UnsupportedCache("the model has state-space or linear-attention layers")
    if len(kinds) > 1:
        raise UnsupportedCache(
            "vLLM drops the KV outside some layers' windows: to keep it, which takes more of the "
            "device's memory, give vLLM --disable-hybrid-kv-cache-manager"
        )
    if kinds != ["FullAttentionManager"]:
        raise UnsupportedCache(f"vLLM does not keep every token's KV in its {kinds[0]}")
    transfer = config.kv_transfer_config
    if (transfer.kv_role, transfer.kv_load_failure_policy) != ("kv_both", "recompute"):
        raise UnsupportedCache("--kv-transfer-config is not as `lorakeet connector` prints it")
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        raise UnsupportedCache("vLLM is context parallel")


def cause_of(error: Exception) -> str:
    if isinstance(error, UnsupportedCache):
        return str(error)
    return f"the connector does not fit this vLLM: {error!r}"


def block_views(cache: "KVCacheConfig", layers: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """Return the cache as bytes, in few tensors whose first dimension is the block."""
    views = []
    for tensor in cache.kv_cache_tensors:
        group = [layers[name] for name in tensor.layers]
        first = group[0].view(torch.uint8)
        if first.device.type not in ("cpu", "cuda"):
            raise UnsupportedCache(f"the KV cache is on a device of type {first.device.type}")
        starts = [first.data_ptr() + at * tensor.layer_stride for at in range(len(group))]
        if [layer.data_ptr() for layer in group] != starts or len(first) % cache.num_blocks:
            raise UnsupportedCache("vLLM has laid its KV cache out in an unknown way")
        # A kernel may split each of the scheduler's blocks into several of its own.
        first = first.unflatten(0, (cache.num_blocks, -1))
        shape = (*first.shape, len(group))
        view = first.as_strided(shape, (*first.stride(), tensor.layer_stride))
        # In the order of memory, a block is copied in the longest possible pieces.
        inner = sorted(range(1, view.dim()), key=lambda dim: -view.stride(dim))
        views.append(view.permute(0, *inner))
    return views


def describe(config: "VllmConfig", cache: "KVCacheConfig", views: list[torch.Tensor]) -> str:
    """Return the layout's identity. A block saved under another one is never loaded."""
    model = config.model_config
    layers = config.compilation_config.static_forward_context
    names = cache.kv_cache_groups[0].layer_names
    device = views[0].device
    # Kernels arrange the inside of a block to suit the instruction set or the GPU's generation.
    if device.type == "cuda":
        hardware = str(torch.cuda.get_device_capability(device))
    else:
        hardware = f"{torch.backends.cpu.get_cpu_capability()} {torch.cpu._is_amx_tile_supported()}"
    # LongRoPE picks its factors, for every position, by the longest context.
    rope = str(getattr(model.hf_text_config, "rope_parameters", None))
    facts = {
        "vllm": vllm.__version__,
        "hardware": hardware,
        "backends": sorted({layers[name].get_attn_backend().get_name() for name in names}),
        "layout": cache.kv_cache_layout,
        "shapes": [[size for size in view.shape[1:] if size > 1] for view in views],
        "dtype": [model.dtype, config.cache_config.cache_dtype],
        "quantization": model.quantization,
        "context": model.max_model_len if "longrope" in rope else None,
        "overrides": model.hf_overrides,
    }
    return json.dumps(facts, default=str, sort_keys=True)
