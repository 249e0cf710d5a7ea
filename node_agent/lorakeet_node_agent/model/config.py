"""Reads a base model's config.json, RoPE scaling included, and refuses what cannot be run."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorakeet_core.config.user_files import read_json_object
from lorakeet_core.errors import SetupError, quoted
from lorakeet_node_agent.model.layout import Layout, layer_path, read_layout

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
FINAL_NORM = "model.norm"
ATTENTION_NORM = "input_layernorm"
MLP_NORM = "post_attention_layernorm"
QUERY_NORM = "self_attn.q_norm"
KEY_NORM = "self_attn.k_norm"
# The projections that share an input run as one matrix product, their outputs side by side.
FUSED_PROJECTIONS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
MODULES = [module for modules in FUSED_PROJECTIONS.values() for module in modules]

_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
# These are transformers' defaults for a key that config.json leaves out.
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}
_GEMMA4 = _GEMMA | {"vocab_size": 262144, "num_hidden_layers": 30, "attention_k_eq_v": False}
# Likewise for families that only vLLM runs. Gemma 3's checkpoints leave out most of their sizes.
_OTHER_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3_text": _GEMMA | {"vocab_size": 262208, "num_hidden_layers": 26},
    "gemma4_text": _GEMMA4 | {"hidden_size_per_layer_input": 256},
    "gemma4_unified_text": _GEMMA4,
}
# The multimodal families whose text part is served, each with that part's usual type.
_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "llama4": "llama4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_REQUIRED_VALUES = {"hidden_act": "silu", "rope_interleaved": False}
_OR_VLLM = " (or try engine: vllm)"


@dataclass(frozen=True)
class Rope:
    theta: float
    multipliers: tuple[float, ...]
    """The factor by which scaling multiplies each rotary frequency, the fastest first."""
    amplitude: float = 1.0
    reach: int = 0
    """The context length that the scaling is for, or 0 if the config does not state it."""


@dataclass(frozen=True)
class ModelShapes:
    """The sizes of a base model, which are all that it takes to check an adapter."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    tied_embeddings: bool
    biased: frozenset[str]
    """The fused projections that have a bias."""
    has_head_norms: bool
    layout: Layout = field(compare=False, repr=False)

    @property
    def projection_shapes(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each linear module of a layer that is like Llama's."""
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        return {
            "self_attn.q_proj": (queries, self.hidden_size),
            "self_attn.k_proj": (keys, self.hidden_size),
            "self_attn.v_proj": (keys, self.hidden_size),
            "self_attn.o_proj": (self.hidden_size, queries),
            "mlp.gate_proj": (self.intermediate_size, self.hidden_size),
            "mlp.up_proj": (self.intermediate_size, self.hidden_size),
            "mlp.down_proj": (self.hidden_size, self.intermediate_size),
        }

    def fused_outputs(self, fused: str) -> int:
        return sum(self.projection_shapes[module][0] for module in FUSED_PROJECTIONS[fused])

    @property
    def norm_sizes(self) -> dict[str, int]:
        """The size of every norm's weight, by its path."""
        in_layer = dict.fromkeys((ATTENTION_NORM, MLP_NORM), self.hidden_size)
        if self.has_head_norms:
            in_layer |= dict.fromkeys((QUERY_NORM, KEY_NORM), self.head_size)
        return {FINAL_NORM: self.hidden_size} | {
            layer_path(layer, norm): size
            for layer in range(self.layers)
            for norm, size in in_layer.items()
        }


@dataclass(frozen=True)
class ModelConfig(ModelShapes):
    """All that the built-in engine needs to know to run a base model."""

    max_positions: int
    norm_epsilon: float
    rope: Rope
    windows: tuple[int | None, ...]
    """Each layer's sliding window, or None if it attends to every position."""


def read_model_config(folder: Path) -> ModelConfig:
    with _config_json(folder) as raw:
        _refuse_unsupported(raw)
        shapes = _shapes(raw)
        if not shapes.intermediate_size:
            raise KeyError("intermediate_size")
        rope = _read_rope(raw, shapes.head_size)
        return ModelConfig(
            **vars(shapes),
            max_positions=max(int(raw["max_position_embeddings"]), rope.reach),
            norm_epsilon=float(raw.get("rms_norm_eps", 1e-6)),
            rope=rope,
            windows=_windows(raw, shapes.layers),
        )


def read_model_shapes(folder: Path) -> ModelShapes:
    """Read the shapes of any text decoder or text part, even one that only vLLM can run."""
    with _config_json(folder) as raw:
        if (kind := str(raw.get("model_type"))) in _TEXT_TYPES:
            text = {"model_type": _TEXT_TYPES[kind]} | raw["text_config"]
            return _shapes(_with_defaults(text), is_multimodal=True)
        if raw.get("text_config") or raw.get("vision_config") or raw.get("audio_config"):
            raise SetupError(
                f"its model_type, {quoted(kind)}, is multimodal, and the text part is served "
                f"only of these: {', '.join(_TEXT_TYPES)}"
            )
        return _shapes(raw)


def weight_files(folder: Path) -> list[str]:
    """Return the names of the model's safetensors files, whether or not they are there yet."""
    if (folder / WEIGHTS_FILE).is_file() or not (folder / WEIGHTS_INDEX).is_file():
        return [WEIGHTS_FILE]
    try:
        names = sorted(set(read_json_object(folder / WEIGHTS_INDEX)["weight_map"].values()))
        if any(Path(name).name != name for name in names):
            raise ValueError("it names a file in another folder")
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise SetupError(f"{WEIGHTS_INDEX} is not a weight index: {error}") from None
    return names


@contextmanager
def _config_json(folder: Path) -> Iterator[dict[str, Any]]:
    try:
        yield _with_defaults(read_json_object(folder / "config.json"))
    except KeyError as error:
        raise SetupError(f"config.json lacks {error}") from None
    except (ValueError, TypeError, AttributeError, ArithmeticError, IndexError) as error:
        raise SetupError(str(error)) from None


def _with_defaults(raw: dict[str, Any]) -> dict[str, Any]:
    return (_FAMILY_DEFAULTS | _OTHER_DEFAULTS).get(str(raw.get("model_type")), {}) | raw


def _shapes(raw: dict[str, Any], *, is_multimodal: bool = False) -> ModelShapes:
    heads = int(raw["num_attention_heads"])
    return ModelShapes(
        vocab_size=int(raw["vocab_size"]),
        hidden_size=int(raw["hidden_size"]),
        # A mixture of experts may have no MLP of this kind.
        intermediate_size=int(raw.get("intermediate_size") or 0),
        layers=int(raw["num_hidden_layers"]),
        heads=heads,
        kv_heads=int(raw.get("num_key_value_heads") or heads),
        head_size=int(raw.get("head_dim") or raw["hidden_size"] // heads),
        tied_embeddings=bool(raw.get("tie_word_embeddings", False)),
        biased=_biased(raw),
        has_head_norms=raw["model_type"] == "qwen3",
        layout=read_layout(raw, is_multimodal=is_multimodal),
    )


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    if str(kind := raw.get("model_type")) not in _FAMILY_DEFAULTS:
        families = ", ".join(_FAMILY_DEFAULTS)
        raise SetupError(f"its model_type is {quoted(kind)}; only these run: {families}{_OR_VLLM}")
    if raw.get("quantization_config"):
        raise SetupError(
            f"it has a quantization_config: use the model that it was quantised from{_OR_VLLM}"
        )
    for key, required in _REQUIRED_VALUES.items():
        if raw.get(key, required) != required:
            raise SetupError(f"{key} must be {json.dumps(required)}, not {quoted(raw[key])}")


def _biased(raw: dict[str, Any]) -> frozenset[str]:
    family = raw["model_type"]
    biased = {"qkv"} if family == "qwen2" else set()
    if family in ("llama", "qwen3") and raw.get("attention_bias"):
        biased |= {"qkv", "out"}
    if family == "llama" and raw.get("mlp_bias"):
        biased |= {"gate_up", "down"}
    return frozenset(biased)


def _windows(raw: dict[str, Any], layers: int) -> tuple[int | None, ...]:
    is_mistral = raw["model_type"] == "mistral"
    is_on = is_mistral or (raw["model_type"] != "llama" and raw.get("use_sliding_window"))
    if not is_on or raw["sliding_window"] is None:
        return (None,) * layers
    first = 0 if is_mistral else raw.get("max_window_layers", 28)
    kinds = raw.get("layer_types") or [
        "sliding_attention" if layer >= first else "full_attention" for layer in range(layers)
    ]
    windows = {"sliding_attention": int(raw["sliding_window"]), "full_attention": None}
    if len(kinds) != layers or not windows.keys() >= set(kinds):
        raise SetupError(f"layer_types should give each layer one of {', '.join(windows)}")
    return tuple(windows[kind] for kind in kinds)


def _read_rope(config: dict[str, Any], head_size: int) -> Rope:
    # transformers 4 writes the first, and transformers 5 the second.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    theta = float(rope.get("rope_theta", config.get("rope_theta", 10_000)))
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise SetupError("partial_rotary_factor must be 1")
    pairs = range(head_size // 2)
    longest = config["max_position_embeddings"]
    trained = config.get("original_max_position_embeddings") or rope.get(
        "original_max_position_embeddings", longest
    )

    def blend(factor: float, kept: list[float]) -> tuple[float, ...]:
        """Keep fast frequencies, divide slow ones by `factor`, and mix the two in between."""
        shares = (min(max(share, 0), 1) for share in kept)
        return tuple(share + (1 - share) / factor for share in shares)

    # Dynamic scaling starts only past max_position_embeddings, where no sequence gets.
    if kind in ("default", "dynamic"):
        return Rope(theta, (1.0,) * len(pairs))
    if kind == "linear":
        return Rope(theta, (1 / rope["factor"],) * len(pairs))
    if kind == "llama3":
        low = rope["low_freq_factor"]
        high = rope["high_freq_factor"]
        turns = [trained / math.tau / theta ** (2 * pair / head_size) for pair in pairs]
        # With no band between the two, a frequency is either kept or divided.
        return Rope(theta, blend(rope["factor"], [(t - low) / (high - low or 1e-9) for t in turns]))
    if kind == "yarn":
        factor = rope["factor"] or longest / trained
        first, last = _yarn_band(rope, theta, head_size, trained)
        kept = [1 - (pair - first) / (last - first or 0.001) for pair in pairs]
        amplitude = _yarn_amplitude(rope, factor)
        return Rope(theta, blend(factor, kept), amplitude, int(trained * factor))
    raise SetupError(
        f"RoPE scaling {quoted(kind)} is not supported; only linear, dynamic, llama3 and yarn are"
    )


def _yarn_band(
    rope: dict[str, Any], theta: float, head_size: int, trained: int
) -> tuple[float, float]:
    """Return the pairs that turn `beta_fast` and `beta_slow` times in the trained context."""
    first, last = (
        head_size / 2 * math.log(trained / math.tau / turns, theta)
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    return max(first, 0), min(last, head_size - 1)


def _yarn_amplitude(rope: dict[str, Any], factor: float) -> float:
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
