"""`make bench-headline`: the load that three stacks hold over the same two vLLM replicas.

It takes about 25 minutes on two cores. docs/reference/benchmarks.md has the method.
"""

import argparse
import itertools
import math
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from chats import LONGEST_CHAT, Played, Traffic
from contestants import fleets
from contestants.fleets import Fleet, Setup
from lorakeet_cli.traffic.workloads import percentiles

REPLICAS = 2
ADAPTERS = 32
# The open chats come to about 35,000 tokens, of which the devices and RAM hold two fifths.
SIZES = {"context": LONGEST_CHAT, "device": 3072, "ram": 4096, "disk": 65_536}
# This is about twice the time that an idle replica takes to compute a mean prompt.
TARGET_SECONDS = 4.0
FIRST_USERS = 4
MOST_USERS = 32
RESTART_USERS = 2
# Traffic goes on for this long after each replica is back, so that its return is measured too.
SETTLE_SECONDS = 12
# vllm-router's default threshold is 64 requests, so here it would never leave a chat's replica.
# That is best only where each replica has a large cache of its own.
STICKY = "--policy=cache_aware"
BALANCED = f"{STICKY} --balance-abs-threshold=2 --balance-rel-threshold=1.01"


@dataclass(frozen=True)
class Stack:
    title: str
    start: Callable[[Setup, list[str]], AbstractContextManager[Fleet]]
    """It is given vllm-router's flags."""
    policy: str = ""
    restarts: bool = True


def ram_as_device(setup: Setup) -> Setup:
    """On a CPU, a stack without tiers can use their RAM as more of the device's cache."""
    return replace(setup, device=setup.device + setup.ram)


STACKS = {
    "router": Stack(
        "vllm-router",
        lambda setup, policy: fleets.vllm_router(ram_as_device(setup), policy),
        BALANCED,
    ),
    "lmcache": Stack(
        "vllm-router, one LMCache for both",
        lambda setup, policy: fleets.vllm_router(setup, policy, caches=1),
        BALANCED,
    ),
    "lorakeet": Stack("Lorakeet", lambda setup, _: fleets.lorakeet(setup, tiers=True)),
    "no-tiers": Stack(
        "Lorakeet, tiers off",
        lambda setup, _: fleets.lorakeet(ram_as_device(setup), tiers=False),
        restarts=False,
    ),
    "least-loaded": Stack(
        "Lorakeet, least-loaded",
        lambda setup, _: fleets.lorakeet(setup, tiers=True, policy="least-loaded"),
        restarts=False,
    ),
    "longest-prefix": Stack(
        "Lorakeet, longest-prefix",
        lambda setup, _: fleets.lorakeet(setup, tiers=True, policy="longest-prefix"),
        restarts=False,
    ),
    "lmcache-each": Stack(
        "vllm-router, an LMCache for each",
        lambda setup, policy: fleets.vllm_router(setup, policy, caches=REPLICAS),
        STICKY,
    ),
    "router-device": Stack("vllm-router, device only", fleets.vllm_router, BALANCED),
}
USUAL_STACKS = ["lorakeet", "router", "lmcache", "lmcache-each", "no-tiers", "least-loaded"]


class Step:
    """The figures of some traffic. A failed request is infinitely late, and is no load."""

    def __init__(self, played: Played) -> None:
        self._played = played
        self._served = [reply for reply in played.replies if not reply.failure]
        self._waits = [math.inf if r.failure else r.arrivals[0] for r in played.replies]
        self.rate = len(self._served) / played.ends[-1]
        self.p90 = percentiles(self._waits)["p90"]
        self.holds = self.p90 <= TARGET_SECONDS
        self.prompt_tokens = sum(reply.prompt_tokens for reply in self._served)

    def __str__(self) -> str:
        failures = Counter(reply.failure for reply in self._played.replies if reply.failure)
        failed = f"{failures.total()} of {len(self._waits)} failed {dict(failures) or ''}"
        if not self._served:
            return failed
        ends = self._played.ends
        half = len(ends) // 2
        halves = half / ends[half - 1], (len(ends) - half) / (ends[-1] - ends[half - 1])
        low, high = self._p90_interval()
        hits = sum(reply.cached_tokens or 0 for reply in self._served) / self.prompt_tokens
        gaps = [(r.arrivals[-1] - r.arrivals[0]) / (r.reply_tokens - 1) for r in self._served]
        return (
            f"{self.rate:.2f}/s (halves {halves[0]:.2f}, {halves[1]:.2f})  "
            f"P50 {percentiles(self._waits)['p50']:.2f} s  "
            f"P90 {self.p90:.2f} s ({low:.2f} to {high:.2f})  worst {max(self._waits):.1f} s  "
            f"later tokens {statistics.median(gaps):.2f} s  hits {hits:.0%}  {failed}"
        )

    def _p90_interval(self) -> tuple[float, float]:
        """Return the bootstrap's 90% interval."""
        rng = random.Random(0)
        draws = (rng.choices(self._waits, k=len(self._waits)) for _ in range(1000))
        found = sorted(percentiles(draw)["p90"] for draw in draws)
        return found[50], found[-50]


@dataclass
class Result:
    steps: dict[int, Step] = field(default_factory=dict)
    """By the number of users."""
    restart: Step | None = None

    def load(self) -> float:
        """Return the best rate within the target, interpolated towards the step that missed it."""
        steps = [step for _, step in sorted(self.steps.items())]
        rates = [step.rate for step in steps if step.holds]
        for good, late in itertools.pairwise(steps):
            if good.holds and not late.holds:
                share = (TARGET_SECONDS - good.p90) / (late.p90 - good.p90)
                rates.append(good.rate + share * (late.rate - good.rate))
        return max(rates, default=0.0)


def search(fleet: Fleet, traffic: Traffic, requests: int) -> dict[int, Step]:
    """Double or halve the users, until the target lies between two steps."""
    steps: dict[int, Step] = {}
    users = FIRST_USERS
    while 1 <= users <= MOST_USERS and users not in steps:
        before = fleet.disk_reads()
        step = steps[users] = Step(traffic.play(users, lambda sent: sent == requests))
        read = (fleet.disk_reads() - before) / 2**20
        print(f"  {users:>2} users: {step} read {read:,.0f} MiB", flush=True)
        users = users * 2 if step.holds else users // 2
    return steps


def rolling_restart(fleet: Fleet, traffic: Traffic) -> Step:
    def restart_each() -> None:
        for replica in range(REPLICAS):
            started = time.monotonic()
            fleet.restart(replica)
            print(f"  replica {replica} was away {time.monotonic() - started:.0f} s", flush=True)
            time.sleep(SETTLE_SECONDS)

    with ThreadPoolExecutor(1) as thread:
        restarting = thread.submit(restart_each)
        step = Step(traffic.play(RESTART_USERS, lambda _: restarting.done()))
        restarting.result()
    print(f"  across the restart, {RESTART_USERS} users: {step}", flush=True)
    return step


def measure(stack: Stack, setup: Setup, options: argparse.Namespace) -> Result:
    started = time.monotonic()
    policy = stack.policy and (options.policy or stack.policy)
    print(f"{stack.title} {policy}".strip(), flush=True)
    with stack.start(setup, policy.split()) as fleet:
        traffic = Traffic(fleet.url, list(setup.adapters), options.seed)
        ready = time.monotonic()
        # Every stack computes the same cold prompts here, so this shows the host's drift too.
        pace = Step(traffic.warm_up(2 * FIRST_USERS)).prompt_tokens / (time.monotonic() - ready)
        print(f"  up in {ready - started:.0f} s, and warmed at {pace:.0f} tokens/s", flush=True)
        result = Result(search(fleet, traffic, options.requests))
        memory = fleet.memory() / 2**30
        print(f"  holds {result.load():.2f} requests/s, in {memory:.1f} GiB", flush=True)
        if stack.restarts and options.restart:
            result.restart = rolling_restart(fleet, traffic)
    print(f"  ({time.monotonic() - started:.0f} s in all)", flush=True)
    return result


def summarise(results: dict[str, Result]) -> None:
    print(f"Requests a second with P90 within {TARGET_SECONDS:g} s, and Lorakeet's lead")
    ours = results.get("lorakeet", Result())
    for name, result in results.items():
        line = f"  {STACKS[name].title:<36}steady {result.load():.2f}"
        if ours.load() and result.load():
            line += f" ({ours.load() / result.load():.2f}x)"
        if step := result.restart:
            line += f"  across a restart {step.rate:.2f}"
            if ours.restart and step.rate:
                line += f" ({ours.restart.rate / step.rate:.2f}x)"
            line += f", at P90 {step.p90:.2f} s" + ("" if step.holds else ", which misses")
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-headline ARGS=", description=__doc__)
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=USUAL_STACKS)
    parser.add_argument("--requests", type=int, default=80, help="in each step")
    parser.add_argument("--seed", type=int, default=0, help="of the traffic")
    parser.add_argument("--restart", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--policy", help="other flags for vllm-router, as one string")
    parser.add_argument("--disk", default=".venv", help="a folder on a real disk, for the tiers")
    parser.add_argument("--quick", action="store_true", help="a tiny model, to try the stacks")
    options = parser.parse_args()
    if options.requests < MOST_USERS:
        parser.error(f"--requests must be {MOST_USERS} or more")
    with fleets.prepare(options.disk, options.quick, ADAPTERS, REPLICAS, SIZES) as setup:
        summarise({name: measure(STACKS[name], setup, options) for name in options.stacks})


if __name__ == "__main__":
    main()
