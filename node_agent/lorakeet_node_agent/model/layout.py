"""Lists the modules of a model's text part that can take LoRA, under transformers 5's names.

Paths are those of the text-only class, such as `model.layers.0.self_attn.q_proj`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from lorakeet_core.types import Json

STACKED_GATE_UP = "gate_up_proj"
STACKED_DOWN = "down_proj"

# The parts of multimodal models that only images or audio pass through.
_TOWERS = (
    *("vision_tower", "vision_model", "visual", "vision_embedder", "audio_tower"),
    *("multi_modal_projector", "embed_vision", "embed_audio"),
)
_GEMMA4 = ("gemma4_text", "gemma4_unified_text")
_QWEN3_5 = ("qwen3_5_text", "qwen3_5_moe_text")
_QWEN_MOE = ("qwen2_moe", "qwen3_moe", "qwen3_5_moe_text")
_PLACE = re.compile(r"^model\.(layers\.\d+\.)?((self_attn|mlp|feed_forward)\.)?")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+\.")

Shape = tuple[int, int]
"""A linear module's (outputs, inputs)."""
Modules = dict[str, Shape]


class Experts(NamedTuple):
    """The routed experts of one layer."""

    number: int
    hidden_size: int
    width: int
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """What one expert's gate, up and down projections are called, where each is a module."""

    @property
    def stacked(self) -> Modules:
        """One expert's share of the two weights into which transformers 5 stacks them all."""
        return {
            STACKED_GATE_UP: (2 * self.width, self.hidden_size),
            STACKED_DOWN: (self.hidden_size, self.width),
        }

    @property
    def separate(self) -> Modules:
        """Every expert's modules, as transformers 4 has them."""
        shapes = _mlp("", self.hidden_size, self.width).values()
        return {
            f"{expert}.{name}": shape
            for expert in range(self.number)
            for name, shape in zip(self.names, shapes, strict=True)
        }


@dataclass(frozen=True)
class Layout:
    model_type: str = "llama"
    """The type of the text part."""
    is_multimodal: bool = False
    linears: Modules = field(default_factory=dict)
    """Every linear module but the head and the routed experts, by its path."""
    experts: dict[str, Experts] = field(default_factory=dict)
    unused: tuple[str, ...] = ()
    """The paths of modules that a trainer's model may have, and that no text passes through."""

    @property
    def has_linear_attention(self) -> bool:
        return any(".linear_attn." in path for path in self.linears)

    @property
    def stacked_experts(self) -> Modules:
        return {
            f"{path}.{name}": shape
            for path, experts in self.experts.items()
            for name, shape in experts.stacked.items()
        }

    @property
    def modules(self) -> Modules:
        return self.linears | self.stacked_experts

    @property
    def separate_experts(self) -> Modules:
        """Each expert's own modules, in the families that transformers 4 has."""
        if self.model_type not in ("mixtral", "qwen2_moe", "qwen3_moe"):
            return {}
        return {
            f"{path}.{name}": shape
            for path, experts in self.experts.items()
            for name, shape in experts.separate.items()
        }


def layer_path(layer: int, module: str) -> str:
    return f"model.layers.{layer}.{module}"


def module_name(path: str) -> str:
    """Name a module alike in every layer and expert, as in `q_proj` or `experts.up_proj`."""
    return _EXPERT_NUMBER.sub("", _PLACE.sub("", path))


def read_layout(text: Json, *, is_multimodal: bool) -> Layout:
    """Read the config of a text part. A family that is not known here is taken to be like Llama."""
    linears = {}
    experts = {}
    unused = [f"model.{tower}" for tower in _TOWERS]
    for layer in range(int(text["num_hidden_layers"])):
        modules = _attention(text, layer)
        if _shares_kv(text, layer):
            # The first releases of transformers with Gemma 4 made these modules all the same.
            unused += [layer_path(layer, f"self_attn.{name}") for name in ("k_proj", "v_proj")]
        for name, part in (*modules.items(), *_feed_forward(text, layer)):
            if isinstance(part, Experts):
                experts[layer_path(layer, name)] = part
            else:
                linears[layer_path(layer, name)] = part
    if width := _per_layer_input(text):
        outputs = width * int(text["num_hidden_layers"])
        linears["model.per_layer_model_projection"] = outputs, int(text["hidden_size"])
    return Layout(str(text["model_type"]), is_multimodal, linears, experts, tuple(unused))


def _attention(text: Json, layer: int) -> Modules:
    family = text["model_type"]
    if family in _QWEN3_5 and not _is_full_attention(text, layer):
        return _linear_attention(text)
    if family in _GEMMA4:
        text = text | _gemma4_overrides(text, layer)
    hidden = int(text["hidden_size"])
    heads = int(text["num_attention_heads"])
    head_size = int(text.get("head_dim") or hidden // heads)
    queries = heads * head_size
    keys = int(text.get("num_key_value_heads") or heads) * head_size
    # In Qwen3.5, q_proj also gives a gate for each of the attention's outputs.
    modules = {"q_proj": (2 * queries if family in _QWEN3_5 else queries, hidden)}
    if not _shares_kv(text, layer):
        modules["k_proj"] = keys, hidden
        if not (family in _GEMMA4 and text["attention_k_eq_v"] and _is_full_attention(text, layer)):
            modules["v_proj"] = keys, hidden
    modules["o_proj"] = hidden, queries
    return {f"self_attn.{name}": shape for name, shape in modules.items()}


def _linear_attention(text: Json) -> Modules:
    hidden = int(text["hidden_size"])
    heads = int(text["linear_num_value_heads"])
    keys = int(text["linear_num_key_heads"]) * int(text["linear_key_head_dim"])
    values = heads * int(text["linear_value_head_dim"])
    return {
        "linear_attn.in_proj_qkv": (2 * keys + values, hidden),
        "linear_attn.in_proj_z": (values, hidden),
        "linear_attn.in_proj_b": (heads, hidden),
        "linear_attn.in_proj_a": (heads, hidden),
        "linear_attn.out_proj": (hidden, values),
    }


def _is_full_attention(text: Json, layer: int) -> bool:
    is_gemma = text["model_type"] in _GEMMA4
    if is_gemma and layer == text["num_hidden_layers"] - 1:
        return True
    if kinds := text.get("layer_types"):
        return bool(kinds[layer] == "full_attention")
    return not (layer + 1) % (6 if is_gemma else text.get("full_attention_interval", 4))


def _gemma4_overrides(text: Json, layer: int) -> Json:
    """Return a layer's own sizes. Released checkpoints give those of all global layers at once."""
    if (by_layer := text.get("per_layer_config")) is not None:
        return next((sizes for key, sizes in by_layer.items() if int(key) == layer), {})
    if not _is_full_attention(text, layer):
        return {}
    overrides = {"head_dim": text.get("global_head_dim", 512)}
    if text["attention_k_eq_v"] and (kv_heads := text.get("num_global_key_value_heads")):
        overrides["num_key_value_heads"] = kv_heads
    return overrides


def _shares_kv(text: Json, layer: int) -> bool:
    shared = (text.get("num_kv_shared_layers") or 0) if text["model_type"] in _GEMMA4 else 0
    return bool(layer >= text["num_hidden_layers"] - shared)


def _per_layer_input(text: Json) -> int:
    is_gemma = text["model_type"] == "gemma4_text"
    return int(text["hidden_size_per_layer_input"] or 0) if is_gemma else 0


def _feed_forward(text: Json, layer: int) -> Iterator[tuple[str, Shape | Experts]]:
    family = text["model_type"]
    hidden = int(text["hidden_size"])
    number = int(text.get("num_experts") or text.get("num_local_experts") or 0)
    if family in _GEMMA4:
        yield from _gemma4_feed_forward(text, layer, hidden, number)
    elif family == "llama4_text":
        yield from _llama4_feed_forward(text, layer, hidden, number)
    elif family == "mixtral":
        yield "mlp.gate", (number, hidden)
        width = int(text["intermediate_size"])
        yield "mlp.experts", Experts(number, hidden, width, names=("w1", "w3", "w2"))
    elif family in _QWEN_MOE and number and _is_sparse(text, layer):
        yield "mlp.gate", (number, hidden)
        yield "mlp.experts", Experts(number, hidden, int(text["moe_intermediate_size"]))
        if family != "qwen3_moe":
            width = int(text["shared_expert_intermediate_size"])
            yield from _mlp("mlp.shared_expert.", hidden, width).items()
            yield "mlp.shared_expert_gate", (1, hidden)
    else:
        # An unknown mixture of experts may have dense layers too. The agent's trial shows that.
        yield from _mlp("mlp.", hidden, int(text.get("intermediate_size") or 1)).items()


def _is_sparse(text: Json, layer: int) -> bool:
    is_due = not (layer + 1) % text.get("decoder_sparse_step", 1)
    return is_due and layer not in (text.get("mlp_only_layers") or ())


def _gemma4_feed_forward(
    text: Json, layer: int, hidden: int, number: int
) -> Iterator[tuple[str, Shape | Experts]]:
    is_wide = text.get("use_double_wide_mlp") and _shares_kv(text, layer)
    yield from _mlp("mlp.", hidden, int(text["intermediate_size"]) * (2 if is_wide else 1)).items()
    if width := _per_layer_input(text):
        yield "per_layer_input_gate", (width, hidden)
        yield "per_layer_projection", (hidden, width)
    if text.get("enable_moe_block"):
        yield "router.proj", (number, hidden)
        width = int(text.get("moe_intermediate_size") or text["expert_intermediate_size"])
        yield "experts", Experts(number, hidden, width)


def _llama4_feed_forward(
    text: Json, layer: int, hidden: int, number: int
) -> Iterator[tuple[str, Shape | Experts]]:
    listed = text.get("moe_layers")
    step = text.get("interleave_moe_layer_step", 1)
    if not (layer in listed if listed is not None else (layer + 1) % step == 0):
        yield from _mlp("feed_forward.", hidden, int(text["intermediate_size_mlp"])).items()
        return
    width = int(text["intermediate_size"])
    yield "feed_forward.router", (number, hidden)
    # The routed experts are left out. Llama 4 weights an expert's input, and vLLM's LoRA kernels
    # weight its output, so their update would not be PEFT's.
    yield from _mlp("feed_forward.shared_expert.", hidden, width).items()


def _mlp(prefix: str, hidden: int, width: int) -> Modules:
    return {
        f"{prefix}gate_proj": (width, hidden),
        f"{prefix}up_proj": (width, hidden),
        f"{prefix}down_proj": (hidden, width),
    }
