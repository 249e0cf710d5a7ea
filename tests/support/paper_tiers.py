"""Tiers that move no data, with sizes in blocks and conversations by name."""

from lorakeet_node_agent.kv.options import DiskOptions, RamOptions, TierOptions
from support.fake_tier_io import PaperKVCache

BLOCK = 4096


def conversation(name, blocks):
    return [f"{name}{index}".encode() for index in range(blocks)]


def tiers(ram=None, device=20, free_floor=0, always_restore=False, queue_blocks=10_000, **disks):
    """Sizes are in blocks."""

    def sized(options):
        return options | {"size": options.get("size", 10_000) * BLOCK}

    options = TierOptions(
        RamOptions() if ram is None else RamOptions(**sized(ram)),
        tuple(DiskOptions(name, None, **sized(disk)) for name, disk in disks.items()),
        free_floor,
        always_restore=always_restore,
        queue_bytes=queue_blocks * BLOCK,
        slab_bytes=4 * BLOCK,
    )
    return PaperKVCache(device, options)


def held(paper, name, blocks=20):
    """Return how much of a conversation each tier has. It is always a prefix."""
    kv_cache = paper.kv_cache
    counts = {}
    for tier, find in [
        ("device", kv_cache.device.find),
        *((v.name, v.find) for v in kv_cache.store.tiers),
    ]:
        flags = [find(key) is not None for key in conversation(name, blocks)]
        assert flags == sorted(flags, reverse=True)
        counts |= {tier: sum(flags)} if any(flags) else {}
    return counts
