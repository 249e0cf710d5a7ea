"""`make bench-trace TRACE=FILE`: the write budget's policy against first come, first served.

A simulation: the tiers' own code decides, and no data moves. docs/benchmarks.md has the method.
"""

import sys
from pathlib import Path
from unittest import mock

from lorakeet_cli.traffic.traces import read_trace
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_node_agent.kv import eviction
from lorakeet_node_agent.kv.disk.write_budget import DAY, WriteBudget
from lorakeet_node_agent.kv.options import DiskOptions, RamOptions, TierOptions
from support.machines import PaperKVCache

# One id of the trace is one block here, as large as its 512 tokens would be in Llama-3-8B.
TRACE_BLOCK_TOKENS, BLOCK_BYTES = 512, 512 * 128 * 1024
BLOCKS_IN_ONE = TRACE_BLOCK_TOKENS // BLOCK_TOKENS
RAM_SHARE, BUDGET_SHARE = 0.02, 0.1


class FirstComeFirstServed(WriteBudget):
    def allowance(self, merit, size, now):
        return self._daily - self._spent.total()


@mock.patch.object(
    eviction, "LARGE_ADDITION_BLOCKS", eviction.LARGE_ADDITION_BLOCKS // BLOCKS_IN_ONE
)
def replay(requests, ram_blocks, budget):
    """The disk's hits and writes, in blocks. The requests are spread over one day."""
    disk = DiskOptions("fast", Path(), 2**62, daily_write_budget=budget)
    options = TierOptions(
        RamOptions(ram_blocks * BLOCK_BYTES),
        (disk,),
        queue_bytes=2**50,
        **dict.fromkeys(("run_bytes", "read_bytes", "slab_bytes"), 32 * BLOCK_BYTES),
    )
    paper = PaperKVCache(max(len(r.blocks) for r in requests), options, BLOCK_BYTES)
    previous = requests[0].at
    pace = (DAY - 1) / (requests[-1].at - previous)
    for request in requests:
        paper.pass_time((request.at - previous) * pace)
        previous = request.at
        keys = [number.to_bytes(32, "little") for number in request.blocks]
        paper.serve(keys, request.input_length // TRACE_BLOCK_TOKENS)
        paper.evict_device()  # The trace is to test RAM and the disk alone.
    stats = paper.kv_cache.stats()["fast"]
    return stats.hit_tokens // BLOCK_TOKENS, stats.written_bytes // BLOCK_BYTES


def compare(label, requests):
    distinct = len({number for request in requests for number in request.blocks})
    ram_blocks = int(distinct * RAM_SHARE)
    most_hits, everything = replay(requests, ram_blocks, None)
    budget = int(everything * BUDGET_SHARE) * BLOCK_BYTES
    ours = replay(requests, ram_blocks, budget)
    with mock.patch("lorakeet_node_agent.kv.disk.tier.WriteBudget", FirstComeFirstServed):
        theirs = replay(requests, ram_blocks, budget)
    print(f"{label}: {len(requests)} requests, {distinct} distinct blocks, RAM for {ram_blocks}")
    rows = {"no budget": (most_hits, everything), "first come": theirs, "Lorakeet": ours}
    for name, (hits, written) in rows.items():
        print(f"  {name:<12}{hits:7} disk hits {written:7} blocks written")
    print(f"  ratio       {ours[0] / theirs[0]:7.2f} x", flush=True)


def main():
    if len(sys.argv) != 2:
        sys.exit("name a trace in Mooncake's format: make bench-trace TRACE=FILE")
    requests = read_trace(Path(sys.argv[1])).requests
    half = len(requests) // 2
    print("Simulated")
    compare("The whole trace", requests)
    compare("Its first half", requests[:half])
    compare("Its second half", requests[half:])


if __name__ == "__main__":
    main()
