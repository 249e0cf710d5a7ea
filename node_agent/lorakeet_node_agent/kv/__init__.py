"""The KV tiers: where each block lies, and how it moves. Nothing here imports torch."""
