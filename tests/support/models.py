"""A tiny random model with a real tokenizer, and adapters made by PEFT."""

import copy
import functools
import random

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALL_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
VOCABULARY = 384
# No `random_prompt` has token 0, so none has this by chance.
INVOCATION = (0, 7, 9)
# Of the tiny model, in float32.
BLOCK_BYTES = 2 * 2 * 16 * 2 * 16 * 4
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then the other foxes follow it home.",
    "A user asks the assistant about rainbows, rivers, systems and other interesting things.",
    "Grüße aus Köln, naïve café, 日本語のテキスト, and a bird 🦜 that talks.",
]


def make_tiny_model(
    folder, seed=0, dtype=torch.float32, shard_size="1GB", family="llama", **changes
):
    torch.manual_seed(seed)
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 16384,
        # Large enough that attention is sharp, so that wrong KV changes the reply.
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | changes))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
        elif name.endswith("bias"):
            weight.data.normal_(std=0.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@functools.cache
def tiny_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|start|>",
        eos_token="<|end|>",
        chat_template=CHAT_TEMPLATE,
    )


def load_base(model, vocab_size=None):
    base = copy.deepcopy(_load_base(str(model)))
    if vocab_size:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    return base


@functools.lru_cache(maxsize=2)
def _load_base(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def make_adapter(
    model, folder, seed, rank=4, strength=0.1, vocab_size=None, save="auto", **options
):
    """Strong enough that serving the wrong adapter, or its KV, changes the reply."""
    torch.manual_seed(seed)
    options = {"target_modules": ALL_PROJECTIONS, "lora_alpha": 2 * rank} | options
    adapted = get_peft_model(
        load_base(model, vocab_size),
        LoraConfig(r=rank, task_type="CAUSAL_LM", **copy.deepcopy(options)),
    )
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=strength)
        elif weight.requires_grad and "lora_A" not in name:
            weight.data.add_(torch.randn_like(weight), alpha=strength)
    adapted.save_pretrained(folder, save_embedding_layers=save)
    return folder


def add_tools_template(folder, template="{{ tools | length }} tools"):
    """Save a template for chats with tools, where transformers does."""
    (folder / "additional_chat_templates").mkdir(exist_ok=True)
    (folder / "additional_chat_templates/tool_use.jinja").write_text(template)
    return folder


def make_activated_adapter(model, folder, seed, invocation=INVOCATION, **options):
    return make_adapter(model, folder, seed, alora_invocation_tokens=list(invocation), **options)


def invoking_prompt(position, after=0, seed=0, invocation=INVOCATION):
    """The invocation starts at `position`. Prompts with one seed have the same tokens before it."""
    return [*random_prompt(position, seed), *invocation, *random_prompt(after, seed + 1)]


def random_prompt(length, seed=0, vocabulary=VOCABULARY):
    return random.Random(seed).choices(range(2, vocabulary), k=length)
