"""Reads adapter_config.json. Each option is applied, known to be harmless, or refused."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from lorakeet_core.config.user_files import read_json_object
from lorakeet_core.errors import AdapterRefused, quoted
from lorakeet_core.protocol.digests import ADAPTER_CONFIG
from lorakeet_node_agent.model.config import EMBEDDING
from lorakeet_node_agent.model.other_formats import FROM_MLX

MAX_CONFIG_BYTES = 2 * 1024**2
MAX_NAMES = 4096
MAX_BASE_MODEL_CHARACTERS = 1024
# Every prompt is searched for an invocation, and every router is sent it.
MAX_INVOCATION_TOKENS = 256

T = TypeVar("T")

_APPLIED = {
    "alora_invocation_tokens",
    "alpha_pattern",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "exclude_modules",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_bias",
    "modules_to_save",
    "r",
    "rank_pattern",
    "target_modules",
    "target_parameters",
    "trainable_token_indices",
    "use_dora",
    "use_rslora",
}
_NO_EFFECT_ON_INFERENCE = {
    "astra_config",
    "auto_mapping",
    "corda_config",
    "eva_config",
    "fan_in_fan_out",  # PEFT corrects it to false on linear layers.
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "merge_weights",  # The first releases of PEFT wrote this.
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "unsloth_training_method",
}
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": ("none", "all", "lora_only"),
    # The other initialisations rewrite the base weights, which every adapter shares.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_UNSET: tuple[object, ...] = (None, "", [], {})
_OTHER_METHOD = "it serves peft_type LORA, with task_type CAUSAL_LM"
_OTHER_OPTION = "train without it or, if it is only a trainer's note, remove the key"
_MERGE = "merge it into the base model, and serve that as a pool"

Names = tuple[str, ...] | str
"""A choice of modules: the ends of their paths, or a regular expression for whole paths."""


@dataclass(frozen=True)
class PeftConfig:
    rank: int
    alpha: float
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]
    targets: Names
    parameters: tuple[str, ...]
    excluded: Names
    layers: frozenset[int]
    layers_patterns: tuple[str, ...]
    saved_modules: tuple[str, ...]
    trainable_tokens: dict[str, tuple[int, ...]]
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    ensure_weight_tying: bool
    base_model: str | None
    invocation: tuple[int, ...]
    """The tokens that turn on an activated adapter. Any other adapter has none."""


def read_peft_config(folder: Path) -> PeftConfig:
    try:
        raw = read_json_object(folder / ADAPTER_CONFIG, MAX_CONFIG_BYTES)
    except ValueError as error:
        raise AdapterRefused("InvalidConfig", str(error)) from None
    if raw.get("lora_parameters"):
        raise AdapterRefused("InvalidConfig", f"{ADAPTER_CONFIG} {FROM_MLX}")
    if "peft_type" not in raw:
        raise AdapterRefused("InvalidConfig", f"{ADAPTER_CONFIG} has no peft_type")
    for key, value in raw.items():
        _refuse_unless_applied(key, value)
    if raw.get("use_dora") and raw.get("lora_bias"):
        raise AdapterRefused("InvalidConfig", "PEFT does not allow use_dora with lora_bias")
    tokens = raw.get("trainable_token_indices")
    base_model = _text("base_model_name_or_path", raw.get("base_model_name_or_path") or "")
    parameters = _texts("target_parameters", raw.get("target_parameters") or [])
    return PeftConfig(
        rank=_rank("r", raw.get("r", 8)),
        alpha=_alpha("lora_alpha", raw.get("lora_alpha", 8)),
        rank_pattern=_mapping("rank_pattern", raw.get("rank_pattern"), _rank),
        alpha_pattern=_mapping("alpha_pattern", raw.get("alpha_pattern"), _alpha),
        # This is PEFT's default for every family that we run.
        targets=_names("target_modules", raw, default=[] if parameters else ["q_proj", "v_proj"]),
        parameters=parameters,
        excluded=_names("exclude_modules", raw, default=[]),
        layers=frozenset(_indices("layers_to_transform", _listed(raw.get("layers_to_transform")))),
        layers_patterns=_texts("layers_pattern", _listed(raw.get("layers_pattern") or None)),
        saved_modules=_texts("modules_to_save", raw.get("modules_to_save") or []),
        trainable_tokens=_mapping(
            "trainable_token_indices",
            {EMBEDDING: tokens} if tokens and isinstance(tokens, list) else tokens,
            _indices,
        ),
        use_rslora=bool(raw.get("use_rslora")),
        use_dora=bool(raw.get("use_dora")),
        lora_bias=bool(raw.get("lora_bias")),
        ensure_weight_tying=bool(raw.get("ensure_weight_tying")),
        base_model=base_model[:MAX_BASE_MODEL_CHARACTERS] or None,
        invocation=_invocation("alora_invocation_tokens", raw),
    )


def _invocation(key: str, raw: dict[str, Any]) -> tuple[int, ...]:
    if (value := raw.get(key)) is None:
        return ()
    if not 0 < len(tokens := _indices(key, value)) <= MAX_INVOCATION_TOKENS:
        raise _invalid(key, f"null or a list of 1 to {MAX_INVOCATION_TOKENS} token ids", value)
    if raw.get("task_type") is None:
        raise AdapterRefused(
            "InvalidConfig",
            f"{key} needs task_type CAUSAL_LM, without which PEFT never turns the adapter on",
        )
    return tokens


def _refuse_unless_applied(key: str, value: Any) -> None:
    if key in _APPLIED or key in _NO_EFFECT_ON_INFERENCE:
        return
    if key in _ALLOWED_VALUES:
        if ("gaussian" if str(value).lower() == "gaussian" else value) in _ALLOWED_VALUES[key]:
            return
    elif value is False or value in _UNSET:
        return
    remedy = _OTHER_METHOD if key in ("peft_type", "task_type") else _OTHER_OPTION
    if key == "init_lora_weights":
        convert = "save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
        remedy = f"that changes the base weights, so {_MERGE if value == 'loftq' else convert}"
    raise AdapterRefused(
        "UnsupportedOption",
        f"{ADAPTER_CONFIG} sets {quoted(key, 80)[1:-1]} to {quoted(value)}, "
        f"which Lorakeet does not apply: {remedy}",
    )


def _invalid(key: str, wanted: str, value: object) -> AdapterRefused:
    return AdapterRefused("InvalidConfig", f"{key} should be {wanted}, not {quoted(value)}")


def _rank(key: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise _invalid(key, "a positive integer", value)
    return value


def _alpha(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise _invalid(key, "a number between -1e30 and 1e30", value)
    return float(value)


def _text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise _invalid(key, "text", value)
    return value.encode(errors="replace").decode()  # JSON can spell half a character.


def _listed(value: object) -> object:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _indices(key: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, list) or not all(type(n) is int and 0 <= n < 2**31 for n in value):
        raise _invalid(key, "a list of whole numbers", value)
    return tuple(value)


def _texts(key: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or len(value) > MAX_NAMES:
        raise _invalid(key, f"a list of up to {MAX_NAMES} names", value)
    return tuple(_text(f"each of {key}", name) for name in value)


def _names(key: str, raw: dict[str, Any], default: list[str]) -> Names:
    value = default if raw.get(key) is None else raw[key]
    return _text(key, value) if isinstance(value, str) else _texts(key, value)


def _mapping(key: str, value: object, check: Callable[[str, Any], T]) -> dict[str, T]:
    """Check a mapping, and keep the file's order, since the first pattern that matches wins."""
    if not isinstance(value := value or {}, dict) or len(value) > MAX_NAMES:
        raise _invalid(key, f"a mapping of up to {MAX_NAMES} entries", value)
    return {_text(key, name): check(f"{key}[{quoted(name)}]", value[name]) for name in value}
