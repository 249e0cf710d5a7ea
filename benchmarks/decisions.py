"""`make bench-decisions`: one decision in a large pool. docs/benchmarks.md has the method."""

import hashlib
import random
import statistics
import time
from collections import deque
from dataclasses import replace

import psutil

from figures import machine, ratios, report
from lorakeet_cli.services.router import collect_garbage_seldom
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.state_stream import Load, RevisionState, TierStats
from support.fleets import RATES, FedPool, landmarks_of

AGENTS, ADAPTERS, SYSTEM_PROMPTS, IN_FLIGHT = 100, 1000, 10, 1000
SYSTEM_BLOCKS, OWN_BLOCKS, ADDED_BLOCKS = 32, 200, 16
ROUNDS, DECISIONS = 9, 3000
REVISIONS = [RevisionId(f"team/{n}", f"sha256:{n:064}") for n in range(ADAPTERS)]
TIERS = {"ram": TierStats(restore_token=1e-5), "fast": TierStats(restore_token=1e-4)}


def keys_of(name, count):
    data = hashlib.shake_128(str(name).encode()).digest(32 * count)
    return [data[at : at + 32] for at in range(0, len(data), 32)]


def conversation(number):
    return keys_of(f"system {number % SYSTEM_PROMPTS}", SYSTEM_BLOCKS) + keys_of(number, OWN_BLOCKS)


class Filled:
    """Every agent has a part of every system prompt, and each conversation is on one."""

    def __init__(self, blocks):
        self.rng = rng = random.Random(0)
        before = psutil.Process().memory_info().rss
        self.pool = pool = FedPool(map(str, range(AGENTS)))
        self.conversations = blocks // OWN_BLOCKS
        for agent in map(str, range(AGENTS)):
            # The first ten adapters are popular, and every agent has their files.
            held = [RevisionState(r, "disk") for r in REVISIONS[:10] + rng.sample(REVISIONS, 30)]
            held += [RevisionState(revision, "slot") for revision in rng.sample(REVISIONS, 8)]
            rates = replace(RATES, prefill_token=RATES.prefill_token * rng.uniform(0.9, 1.1))
            load = {"other": Load(rng.randrange(16), rng.randrange(2000), rng.randrange(2000))}
            pool.report(agent, {"tiers": TIERS, "rates": rates, "load": load}, holdings=held)
            for number in range(SYSTEM_PROMPTS):
                system = conversation(number)[:SYSTEM_BLOCKS]
                marks = dict.fromkeys(TIERS, landmarks_of(system))
                pool.report(agent, blocks=system[: rng.randint(1, SYSTEM_BLOCKS)], landmarks=marks)
        for number in range(self.conversations):
            keys = conversation(number)
            marks = {"ram": landmarks_of(keys)}
            pool.report(str(rng.randrange(AGENTS)), blocks=keys, landmarks=marks)
        self.megabytes = (psutil.Process().memory_info().rss - before) / 1e6
        self.flights = deque()

    def decide(self, count):
        """Milliseconds to choose among the healthy agents, and to book the request."""
        pool, rng, times = self.pool, self.rng, []
        pool.view.tick(pool.now)
        for _ in range(count):
            keys = conversation(rng.randrange(self.conversations))
            keys += keys_of(rng.random(), ADDED_BLOCKS)
            revision = rng.choice(REVISIONS[: rng.choice([10, ADAPTERS])])
            started = time.perf_counter()
            self.flights.append(pool.send(keys, revision))
            times.append(1000 * (time.perf_counter() - started))
            if len(self.flights) > IN_FLIGHT:
                pool.view.land(self.flights.popleft(), pool.now)
        return times


def main():
    print(machine())
    collect_garbage_seldom()
    pools = {blocks: Filled(blocks) for blocks in (1_000_000, 10_000_000)}
    times = {blocks: [] for blocks in pools}
    for _ in range(ROUNDS):
        for blocks, pool in pools.items():
            times[blocks].append(statistics.quantiles(pool.decide(DECISIONS), n=100))
    for blocks, pool in pools.items():
        print(f"{blocks:,} blocks on {AGENTS} agents, in {pool.megabytes:.0f} MB")
        report("Median", [cuts[49] for cuts in times[blocks]], "ms")
        report("P99", [cuts[98] for cuts in times[blocks]], "ms")
    small, large = ([cuts[98] for cuts in each] for each in times.values())
    report("P99, large against small", ratios(large, small), "x")


if __name__ == "__main__":
    main()
