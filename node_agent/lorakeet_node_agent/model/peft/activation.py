"""Checks that an activated adapter is the base model before its invocation.

That is what lets it share the base model's KV. PEFT turns off only the LoRA of linear layers there,
with any `lora_bias`, and applies all else to every token.
"""

from typing import TYPE_CHECKING

from lorakeet_core.errors import AdapterRefused
from lorakeet_node_agent.model.config import EMBEDDING, HEAD, ModelShapes

if TYPE_CHECKING:
    from lorakeet_node_agent.model.peft.adapter import PeftAdapter


def refuse_unless_activatable(adapter: "PeftAdapter", model: ModelShapes) -> None:
    config = adapter.config
    tables = adapter.tables.values()
    maskable = {*model.layout.linears, EMBEDDING, HEAD}
    always_on = {
        "use_dora": config.use_dora,
        "target_parameters": config.parameters,
        "LoRA on experts": adapter.loras.keys() - maskable,
        "LoRA on embed_tokens": EMBEDDING in adapter.loras,
        "bias": adapter.biases,
        "modules_to_save": config.saved_modules or adapter.norms,
        "trainable_token_indices": config.trainable_tokens,
        "a resized vocabulary": adapter.vocab_size != model.vocab_size,
    }
    for name, is_used in always_on.items():
        if is_used:
            raise _always_on(name, "train without it")
    # PEFT saves these beside LoRA on lm_head, and only the base weights could show them unchanged.
    if any(table.matrix is not None for table in tables):
        raise _always_on("saved embeddings", "save with save_embedding_layers=False")
    if (highest := max(config.invocation)) >= model.vocab_size:
        raise AdapterRefused(
            "InvalidConfig",
            f"alora_invocation_tokens has the token {highest}, and the base model has only "
            f"{model.vocab_size}: take them from the base model's tokenizer",
        )


def _always_on(name: str, remedy: str) -> AdapterRefused:
    return AdapterRefused(
        "UnsupportedOption",
        f"it has alora_invocation_tokens and {name}, which cannot be turned off before the "
        f"invocation: {remedy}",
    )
