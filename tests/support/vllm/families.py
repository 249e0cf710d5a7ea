"""Tiny random checkpoints of the families that only vLLM runs, laid out as the released ones."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support.models import VOCABULARY, tiny_tokenizer

WINDOW = 160
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}
_ALTERNATING = ["sliding_attention", "full_attention"]
_GEMMA3 = {"layer_types": _ALTERNATING, "sliding_window": WINDOW, "query_pre_attn_scalar": 64}
_GEMMA4 = {
    "layer_types": _ALTERNATING,
    "sliding_window": WINDOW,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 30.0,
}
# What the small models have, as well as the values that the large ones take from k_proj.
_GEMMA4_DENSE = _GEMMA4 | {
    "num_hidden_layers": 4,
    # vLLM then makes the global layers' blocks twice as long as the others.
    "num_key_value_heads": 4,
    "layer_types": 2 * _ALTERNATING,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
}
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 1, "head_dim": 32, "position_embedding_size": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 64}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
_QWEN_VISION |= {"out_hidden_size": 128, "num_position_embeddings": 4, "patch_size": 2}
_LLAMA4 = {
    "num_local_experts": 4,
    "intermediate_size_mlp": 160,
    "interleave_moe_layer_step": 2,
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 128,
}
_LLAMA4_VISION = _VISION | dict.fromkeys(
    ("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32
)

# Each has its model_type, the config of its text part, and that of its vision tower if it has one.
FAMILIES = {
    "gemma3": ("gemma3", _GEMMA3, _VISION),
    "gemma4": ("gemma4", _GEMMA4_DENSE, _GEMMA4_VISION),
    "qwen3_5": ("qwen3_5", _QWEN3_5, _QWEN_VISION),
    "mistral3": ("mistral3", {"sliding_window": None}, _VISION | {"head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": WINDOW}, None),
    "llama4": ("llama4", _LLAMA4, _LLAMA4_VISION),
    "gemma4_moe": (
        "gemma4",
        _GEMMA4 | _EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
        _GEMMA4_VISION,
    ),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN3_5 | _SHARED_EXPERT, _QWEN_VISION),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}, None),
    "qwen2_moe": ("qwen2_moe", _SHARED_EXPERT | {"head_dim": 32, "mlp_only_layers": [0]}, None),
    "mixtral": ("mixtral", {"num_local_experts": 4}, None),
}
TOWERS = ("vision", "visual", "multi_modal_projector")


def make_family(name, folder):
    """Save the model with no processor, and return it."""
    model_type, text, vision = copy.deepcopy(FAMILIES[name])
    torch.manual_seed(0)
    if vision:
        config = AutoConfig.for_model(model_type, text_config=_TEXT | text, vision_config=vision)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_TEXT | text))
    for key, weight in model.named_parameters():
        if "norm" in key:
            weight.data.add_(torch.rand_like(weight) - 0.5, alpha=0.5)
        elif weight.ndim > 1:
            weight.data.normal_(std=_TEXT["initializer_range"])
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model.eval()


def text_only(model):
    """Return the same text part in the class that has nothing else."""
    if hasattr(whole := getattr(model, "language_model", None), "lm_head"):
        return whole
    part = AutoModelForCausalLM.from_config(model.config.get_text_config())
    part.model.load_state_dict(model.model.language_model.state_dict())
    part.lm_head.load_state_dict(model.lm_head.state_dict())
    return part.eval()


def adapt(model, folder, seed=0, trains_towers=False, **options):
    """Save an adapter as training on text leaves it, and return the model with it."""
    torch.manual_seed(seed)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options
    if model.config.model_type.startswith("llama4"):
        # PEFT's wrapper fails on this router, which returns two tensors.
        options["exclude_modules"] = ["router"]
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(task_type="CAUSAL_LM", **options))
    for key, weight in adapted.named_parameters():
        if "lora_B" in key and (trains_towers or not any(tower in key for tower in TOWERS)):
            weight.data.normal_(std=0.08)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()
