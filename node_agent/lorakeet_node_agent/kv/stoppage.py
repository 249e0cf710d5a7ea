"""Says why a tier that is on can take no conversation, whatever the traffic."""

from lorakeet_core.quantities import format_size, size_text
from lorakeet_node_agent.kv.disk.tier import DiskTier
from lorakeet_node_agent.kv.disk.write_budget import LARGEST_SHARE
from lorakeet_node_agent.kv.tier import Context, Tier


def stopped_because(tier: Tier, context: Context) -> str | None:
    """Return the cause, or None. It names no figure that drifts, so that agents' causes match."""
    options = context.options
    key = f"kv.{tier.name}"
    if not tier.is_on:
        return None
    if tier.size < context.stride:
        return f"{key}.size is less than one block, which is {format_size(context.stride)}"
    # Blocks pass through host memory on their way to a disk, so this stops the disks too.
    if context.pool.affordable <= 0:
        return f"no memory is free above kv.ram.freeFloor ({size_text(options.free_floor)})"
    min_tokens = (tier.options if isinstance(tier, DiskTier) else options.ram).min_tokens
    if min_tokens > options.max_model_len:
        return f"{key}.minTokens is above the longest context, {options.max_model_len:,} tokens"
    if isinstance(tier, DiskTier) and (budget := tier.options.daily_write_budget) is not None:
        shortest = max(min_tokens // context.io.block_tokens, 1) * context.stride
        if budget < (least := shortest / LARGEST_SHARE):
            return f"{key}.dailyWriteBudget is below the {format_size(least)} that one write needs"
    return None
