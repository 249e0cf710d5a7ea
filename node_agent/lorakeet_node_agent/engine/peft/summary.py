"""What an adapter uses, in the words of its config."""

from lorakeet_node_agent.engine.model_config import ModelShapes, module_name
from lorakeet_node_agent.engine.peft.adapter import PeftAdapter


def adapted_modules(adapter: PeftAdapter) -> list[str]:
    return list(dict.fromkeys(map(module_name, adapter.loras)))


def highest_rank(adapter: PeftAdapter) -> int:
    return max(len(lora.a) for lora in adapter.loras.values())


def features(adapter: PeftAdapter, model: ModelShapes) -> list[str]:
    """Those beyond plain LoRA."""
    config, tables = adapter.config, adapter.tables.values()
    used = {
        "use_rslora": config.use_rslora,
        "use_dora": config.use_dora,
        "lora_bias": config.lora_bias,
        "bias": adapter.biases,
        "rank_pattern": config.rank_pattern,
        "alpha_pattern": config.alpha_pattern,
        "exclude_modules": config.excluded,
        "layers_to_transform": config.layers,
        "modules_to_save": config.saved_modules or adapter.norms,
        "trainable_token_indices": config.trainable_tokens,
        "ensure_weight_tying": config.ensure_weight_tying,
        "saved embeddings": any(table.matrix is not None for table in tables),
        "resized vocabulary": adapter.vocab_size != model.vocab_size,
    }
    return [name for name, is_used in used.items() if is_used]
