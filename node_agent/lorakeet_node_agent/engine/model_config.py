"""The shape of a base model, read from its config.json. What we cannot run is refused."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.json_files import read_json_object

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

# The projections that share an input run as one matrix product, their outputs side by side.
FUSED_PROJECTIONS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
_REQUIRED_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
    "rope_interleaved": False,
}


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    norm_epsilon: float
    rope_theta: float
    tied_embeddings: bool

    @property
    def projection_shapes(self) -> dict[str, tuple[int, int]]:
        """(outputs, inputs) of each linear module of a layer."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "self_attn.q_proj": (queries, self.hidden_size),
            "self_attn.k_proj": (keys, self.hidden_size),
            "self_attn.v_proj": (keys, self.hidden_size),
            "self_attn.o_proj": (self.hidden_size, queries),
            "mlp.gate_proj": (self.intermediate_size, self.hidden_size),
            "mlp.up_proj": (self.intermediate_size, self.hidden_size),
            "mlp.down_proj": (self.hidden_size, self.intermediate_size),
        }


def read_model_config(folder: Path) -> ModelConfig:
    try:
        raw = read_json_object(folder / "config.json")
        _refuse_unsupported(raw)
        heads = int(raw["num_attention_heads"])
        return ModelConfig(
            vocab_size=int(raw["vocab_size"]),
            hidden_size=int(raw["hidden_size"]),
            intermediate_size=int(raw["intermediate_size"]),
            layers=int(raw["num_hidden_layers"]),
            heads=heads,
            kv_heads=int(raw.get("num_key_value_heads") or heads),
            head_size=int(raw.get("head_dim") or raw["hidden_size"] // heads),
            max_positions=int(raw.get("max_position_embeddings", 2048)),
            norm_epsilon=float(raw.get("rms_norm_eps", 1e-6)),
            rope_theta=float(_rope(raw).get("rope_theta", raw.get("rope_theta", 10_000))),
            tied_embeddings=bool(raw.get("tie_word_embeddings", False)),
        )
    except KeyError as error:
        raise SetupError(f"config.json lacks {error}") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise SetupError(str(error)) from None


def weight_files(folder: Path) -> list[str]:
    """The names of the model's safetensors files, whether or not they are there yet."""
    if (folder / WEIGHTS_FILE).is_file() or not (folder / WEIGHTS_INDEX).is_file():
        return [WEIGHTS_FILE]
    try:
        names = sorted(set(read_json_object(folder / WEIGHTS_INDEX)["weight_map"].values()))
        if any(Path(name).name != name for name in names):
            raise ValueError("it names a file in another folder")
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise SetupError(f"{WEIGHTS_INDEX} is not a weight index: {error}") from None
    return names


def _rope(raw: dict[str, Any]) -> dict[str, Any]:
    # transformers 4 writes the first, and transformers 5 the second.
    return raw.get("rope_scaling") or raw.get("rope_parameters") or {}


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    if raw.get("model_type") != "llama":
        raise SetupError(f"its model_type is {quoted(raw.get('model_type'))}; only 'llama' runs")
    for key, required in _REQUIRED_VALUES.items():
        if raw.get(key, required) != required:
            raise SetupError(f"{key} must be {json.dumps(required)}, not {quoted(raw[key])}")
    rope = _rope(raw)
    if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise SetupError(f"RoPE scaling {quoted(kind)} is not supported")
