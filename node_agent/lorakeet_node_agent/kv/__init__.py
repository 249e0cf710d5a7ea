"""The KV cache's tiers (device, RAM, disks) and how blocks move between them, with no torch."""
