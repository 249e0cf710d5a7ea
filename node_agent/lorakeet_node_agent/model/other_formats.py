"""What to tell the owner of a folder that PEFT did not write, or did not finish."""

from collections.abc import Collection

from lorakeet_core.protocol.digests import ADAPTER_WEIGHTS, PICKLED_WEIGHTS

FROM_MLX = (
    "was written by MLX, and only PEFT's format is served: convert it to that, or merge it with "
    "`mlx_lm.fuse` and serve the result as a pool's model"
)
GATHER_SHARDS = (
    "gather the weights before save_pretrained. With DeepSpeed ZeRO-3, set "
    "stage3_gather_16bit_weights_on_model_save, or run the checkpoint's zero_to_fp32.py. "
    "With FSDP, save a FULL_STATE_DICT"
)
_MLX_FILES = ("adapters.safetensors", "adapters.npz")
_SHARD_PREFIXES = ("global_step", "zero_to_fp32.py", "pytorch_model_fsdp")


def why_no_weights(names: Collection[str]) -> str:
    """Say what a folder lacks, given the names in it. The text follows the folder's own name."""
    lack = f"has no {ADAPTER_WEIGHTS} or {PICKLED_WEIGHTS}"
    if any(name in names for name in _MLX_FILES):
        return f"{lack}. It {FROM_MLX}"
    if any(name.startswith(_SHARD_PREFIXES) for name in names):
        return f"{lack}, only the checkpoint of sharded training: {GATHER_SHARDS}"
    return lack
