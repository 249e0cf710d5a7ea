"""Reads adapter_config.json. Each option is applied, known to be harmless, or refused."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorakeet_core.digests import ADAPTER_CONFIG
from lorakeet_core.errors import AdapterRefused, quoted
from lorakeet_core.json_files import read_json_object

_APPLIED = {"lora_alpha", "r", "target_modules", "use_rslora"}
_NO_EFFECT_ON_INFERENCE = {
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "eva_config",
    "fan_in_fan_out",  # PEFT corrects it to false on linear layers.
    "inference_mode",
    "layers_pattern",  # Matters only with layers_to_transform.
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
}
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": ("none",),
    # The other initialisations rewrite the base weights, which every adapter shares.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_UNSET: tuple[object, ...] = (None, "", [], {})


@dataclass(frozen=True)
class PeftConfig:
    rank: int
    scale: float
    targets: tuple[str, ...] | None
    """None for every linear module of every layer."""

    def selects(self, module_path: str) -> bool:
        return self.targets is None or f".{module_path}".endswith(
            tuple(f".{target}" for target in self.targets)
        )


def read_peft_config(folder: Path, max_rank: int) -> PeftConfig:
    try:
        raw = read_json_object(folder / ADAPTER_CONFIG)
    except ValueError as error:
        raise AdapterRefused("InvalidConfig", str(error)) from None
    if "peft_type" not in raw:
        raise AdapterRefused("InvalidConfig", f"{ADAPTER_CONFIG} has no peft_type")
    for key, value in raw.items():
        _refuse_unless_applied(key, value)
    rank, alpha = raw.get("r", 8), raw.get("lora_alpha", 8)
    if type(rank) is not int or rank < 1:
        raise AdapterRefused("InvalidConfig", f"r should be a positive integer, not {quoted(rank)}")
    if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
        raise AdapterRefused("InvalidConfig", f"lora_alpha should be a number, not {quoted(alpha)}")
    if rank > max_rank:
        raise AdapterRefused(
            "RankTooHigh", f"its rank, {quoted(rank)}, is above the pool's maxRank of {max_rank}"
        )
    scale = alpha / (math.sqrt(rank) if raw.get("use_rslora") else rank)
    return PeftConfig(rank, scale, _targets(raw.get("target_modules")))


def _refuse_unless_applied(key: str, value: Any) -> None:
    if key in _APPLIED or key in _NO_EFFECT_ON_INFERENCE:
        return
    if key in _ALLOWED_VALUES:
        if value in _ALLOWED_VALUES[key]:
            return
    elif value is False or value in _UNSET:  # Zero is set: it names a layer.
        return
    message = f"{ADAPTER_CONFIG} sets {key[:80]} to {quoted(value)}, which Lorakeet does not apply"
    if key == "init_lora_weights":
        message += ": it changes the base weights. PEFT can save most such adapters as plain LoRA"
        message += ", with path_initial_model_for_weight_conversion"
    raise AdapterRefused("UnsupportedOption", message)


def _targets(value: Any) -> tuple[str, ...] | None:
    if value is None:
        return ("q_proj", "v_proj")  # PEFT's default for Llama.
    if value == "all-linear":
        return None
    if isinstance(value, list) and all(isinstance(target, str) for target in value):
        return tuple(value)
    raise AdapterRefused(
        "UnsupportedOption",
        f"target_modules is {quoted(value)}; Lorakeet applies a list of names, or 'all-linear'",
    )
