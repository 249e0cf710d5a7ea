"""The built-in engine: scheduler, model runner, sampler and LoRA slots, on torch."""
