"""A model and adapters with random weights. They are written once, and later parts find them."""

import json
import shutil

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from gpu_check.limits import DEVICE
from lorakeet_node_agent.model.layout import layer_path
from support.models import ALL_PROJECTIONS

RANK = 16
# This changes each matrix by about a sixth, so that wrong LoRA arithmetic shows in the logits.
ADAPTER_DEVIATION = 0.04


def model(scratch, config):
    def write(folder):
        torch.manual_seed(0)
        with DEVICE:
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        torch.cuda.empty_cache()
        _tokenizer(config.vocab_size).save_pretrained(folder)

    return _once(scratch / "model", write)


def adapter(scratch, config, index):
    return _once(scratch / f"adapter-{index}", lambda folder: write_adapter(folder, config, index))


def variants(original, folder, count):
    """Yield adapters that link to the original's weights. Each has its own alpha, and so digest."""
    config = json.loads((original / "adapter_config.json").read_text())
    for index in range(count):
        (copy := folder / f"a{index}").mkdir()
        (copy / "adapter_model.safetensors").hardlink_to(original / "adapter_model.safetensors")
        changed = config | {"lora_alpha": 8 + index / count}
        (copy / "adapter_config.json").write_text(json.dumps(changed))
        yield copy


def write_adapter(
    folder, config, seed, dtype=torch.bfloat16, use_dora=False, modules=ALL_PROJECTIONS
):
    generator = torch.Generator(DEVICE).manual_seed(seed)
    tensors = {}
    for layer in range(config.layers):
        for module, (outputs, inputs) in config.projection_shapes.items():
            if module.rpartition(".")[2] not in modules:
                continue
            shapes = {"A.weight": (RANK, inputs), "B.weight": (outputs, RANK)}
            if use_dora:
                shapes["magnitude_vector"] = (outputs,)
            for name, shape in shapes.items():
                weight = torch.empty(shape, dtype=dtype, device=DEVICE)
                key = f"base_model.model.{layer_path(layer, module)}.lora_{name}"
                tensors[key] = weight.normal_(std=ADAPTER_DEVIATION, generator=generator).cpu()
    options = {"target_modules": modules, "task_type": "CAUSAL_LM", "use_dora": use_dora}
    LoraConfig(r=RANK, **options).save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")


def _once(folder, write):
    """A part that is cut short leaves nothing half written."""
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        write(draft)
        draft.rename(folder)
    return folder


def _tokenizer(size):
    """Every id has text, so that a router streams an event for each token."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"Ġw{number}" for number in range(size - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
