"""A tiny model and adapters whose bytes no library's release changes, so that tapes stay true."""

import json

import numpy
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lorakeet_node_agent.model.config import read_model_shapes
from lorakeet_node_agent.model.layout import layer_path
from support.models import ALL_PROJECTIONS, random_prompt
from support.tool_templates import HERMES

VOCABULARY = 260
END = 1
TOOL_CALL = 258
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    # vLLM's CPU attention has no kernel for heads under 32.
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": END,
}


def prompt_of(length, seed=0):
    return random_prompt(length, seed, TOOL_CALL)


def make_model(folder):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    shapes = read_model_shapes(folder)
    noise = numpy.random.RandomState(0)
    sizes = dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, shapes.hidden_size))
    sizes |= _projections(shapes)
    weights = {path: noise.normal(0, 0.15, size) for path, size in sizes.items()}
    weights |= {path: noise.uniform(0.5, 1.5, size) for path, size in shapes.norm_sizes.items()}
    _save(weights, folder / "model.safetensors")
    pieces = ["<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:2])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": HERMES}
    options |= {"bos_token": pieces[0], "eos_token": pieces[END]}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return folder


def make_adapter(model, folder, seed, r=4, modules=ALL_PROJECTIONS, **options):
    """Strong enough that the wrong adapter, or its KV, changes the reply."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": r, "lora_alpha": 2 * r, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config | options))
    noise = numpy.random.RandomState(seed)
    weights = {}
    for path, (outputs, inputs) in _projections(read_model_shapes(model)).items():
        if (module := path.rpartition(".")[2]) in modules:
            rank = options.get("rank_pattern", {}).get(module, r)
            weights[f"base_model.model.{path}.lora_A"] = noise.normal(0, 0.05, (rank, inputs))
            weights[f"base_model.model.{path}.lora_B"] = noise.normal(0, 0.2, (outputs, rank))
    _save(weights, folder / "adapter_model.safetensors")
    return folder


def _projections(shapes):
    return {
        layer_path(layer, module): shape
        for layer in range(shapes.layers)
        for module, shape in shapes.projection_shapes.items()
    }


def _save(weights, path):
    tensors = {f"{name}.weight": values.astype("float32") for name, values in weights.items()}
    save_file(tensors, path, {"format": "pt"})
