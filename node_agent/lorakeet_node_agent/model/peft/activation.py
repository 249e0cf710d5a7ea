"""Checks that an activated adapter is the base model before its invocation.

That is what lets it share the base model's KV. PEFT turns off only the LoRA of linear layers there,
with any `lora_bias`, and applies all else to every token.
"""

from collections.abc import Iterable

from lorakeet_core.errors import AdapterRefused
from lorakeet_node_agent.model.config import EMBEDDING, HEAD, ModelShapes

_HARMLESS_FEATURES = {
    "alora_invocation_tokens",
    "alpha_pattern",
    "ensure_weight_tying",
    "exclude_modules",
    "layers_to_transform",
    "lora_bias",
    "rank_pattern",
    "use_rslora",
}
# PEFT saves these beside LoRA on lm_head, and only the base weights could show them unchanged.
_REMEDIES = {"saved embeddings": "save with save_embedding_layers=False"}


def refuse_unless_activatable(
    invocation: tuple[int, ...], features: Iterable[str], adapted: Iterable[str], model: ModelShapes
) -> None:
    """`features` is what the adapter uses beyond plain LoRA, and `adapted` its modules' paths."""
    always_on = [name for name in features if name not in _HARMLESS_FEATURES]
    for path in adapted:
        if path != HEAD and path not in model.layout.linears:
            always_on.append("LoRA on embed_tokens" if path == EMBEDDING else "LoRA on experts")
    if always_on:
        # Embeddings are often saved only because of another feature, which then is the cause.
        name = min(always_on, key=_REMEDIES.__contains__)
        raise AdapterRefused(
            "UnsupportedOption",
            f"it has alora_invocation_tokens and {name}, which cannot be turned off before the "
            f"invocation: {_REMEDIES.get(name, 'train without it')}",
        )
    if (highest := max(invocation)) >= model.vocab_size:
        raise AdapterRefused(
            "InvalidConfig",
            f"alora_invocation_tokens has the token {highest}, and the base model has only "
            f"{model.vocab_size}: take them from the base model's tokenizer",
        )
