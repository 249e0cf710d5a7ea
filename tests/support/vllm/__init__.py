"""Real vLLM, and tapes of it."""
