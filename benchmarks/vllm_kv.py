"""`make bench-vllm-kv`: how soon the tiers under vLLM restore a prompt, and what they cost.

It takes about 4 minutes on two cores. docs/reference/benchmarks.md has the method.
"""

import argparse
import functools
import itertools
import os
import random
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import httpx

from chats import random_tokens, request_body
from contestants import fleets
from contestants.fleets import BLOCK_TOKENS, Fleet, LorakeetFleet, PeerFleet, Setup
from figures import ratios, report, report_mean

LONG_PROMPT = 2048
PROMPTS = 4
CONTEXT = LONG_PROMPT + BLOCK_TOKENS
# The device holds one prompt and RAM two. So two prompts in turn come from RAM, and four from disk.
SIZES = {"context": CONTEXT, "device": CONTEXT + 2 * BLOCK_TOKENS, "ram": 4608, "disk": 131_072}
CYCLES = 4
# A restore that is right differs from the cold reply only by the order of its sums.
TOLERANCE = 0.001
# The stacks get this long to finish copying before the next prompt is timed.
PAUSE_SECONDS = 0.25
UNIQUE_TOKENS = 512
UNIQUE_REPLY_TOKENS = 8
PARTS = ["first-token", "no-reuse"]


@dataclass(frozen=True)
class Answer:
    seconds: float
    cached_tokens: int
    logprob: float
    """Of the first token."""


class Client:
    def __init__(self, setup: Setup, http: httpx.Client) -> None:
        self._adapters = list(setup.adapters)
        self._http = http

    def ask(self, fleet: Fleet, number: int, length: int, tokens: int = 1) -> Answer:
        """Send the prompt of this number and length, which shares no beginning with another."""
        prompt = random_tokens(random.Random(f"{number} {length}"), length)
        body = request_body(self._adapters[number % len(self._adapters)], prompt, tokens)
        started = time.perf_counter()
        response = self._http.post(f"{fleet.url}/v1/completions", json=body | {"logprobs": 1})
        seconds = time.perf_counter() - started
        reply = response.raise_for_status().json()
        usage = reply["usage"]
        if (usage["prompt_tokens"], usage["completion_tokens"]) != (length, tokens):
            raise RuntimeError(f"the server did other work than was asked: {usage}")
        cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return Answer(seconds, cached, reply["choices"][0]["logprobs"]["token_logprobs"][0])


def side_by_side(sides: list[Fleet], turn: int, work: Callable[[Fleet], list]) -> list[list]:
    """Give each fleet one core, the other at each turn, so that both meet the host's drift."""
    cores = sorted(os.sched_getaffinity(0))
    for index, fleet in enumerate(sides):
        fleet.pin([cores[(index + turn) % len(sides)]])
    try:
        with ThreadPoolExecutor(len(sides)) as threads:
            return list(threads.map(work, sides))
    finally:
        for fleet in sides:
            fleet.pin(cores)


def first_token(client: Client, setup: Setup, ours: LorakeetFleet, peer: PeerFleet) -> None:
    def compute_all(fleet: Fleet) -> list[Answer]:
        for number in range(len(setup.adapters)):  # This loads the adapters.
            client.ask(fleet, number, BLOCK_TOKENS)
        return [client.ask(fleet, number, LONG_PROMPT) for number in range(PROMPTS)]

    def restore(fleet: Fleet, number: int) -> tuple[float, float]:
        """Return the seconds of a hit that is proven right, and the share read from the disk."""
        time.sleep(PAUSE_SECONDS)
        before = fleet.disk_reads()
        answer = client.ask(fleet, number, LONG_PROMPT)
        error = abs(answer.logprob - cold[fleet][number].logprob)
        if error > TOLERANCE or answer.cached_tokens < LONG_PROMPT - BLOCK_TOKENS:
            raise RuntimeError(f"{answer} is no full hit, or is off by {error:.2g}")
        return answer.seconds, (fleet.disk_reads() - before) / setup.bytes_of(LONG_PROMPT)

    def show(label: str, restores: list[tuple[float, float]]) -> list[float]:
        seconds, shares = map(list, zip(*restores, strict=True))
        report(label, seconds, "s")
        report("  share read from disk", shares, "")
        return seconds

    sides = [ours, peer]
    print(f"First token of a {LONG_PROMPT:,}-token prompt", flush=True)
    cold = dict(zip(sides, side_by_side(sides, 0, compute_all), strict=True))
    report("cold", cold_seconds := [answer.seconds for answer in cold[ours]], "s")
    report("cold, with LMCache", [answer.seconds for answer in cold[peer]], "s")
    from_disk = defaultdict(list)
    for turn in range(CYCLES * PROMPTS):
        for fleet in sides[:: -1 if turn % 2 else 1]:
            from_disk[fleet].append(restore(fleet, turn % PROMPTS))
    # The first two are read from the disk into RAM.
    show("from our RAM", [restore(ours, turn % 2) for turn in range(2 + CYCLES * PROMPTS)][2:])
    our_seconds = show("from our disk", from_disk[ours])
    peer_seconds = show("from LMCache's disk", from_disk[peer])
    report("cold / our disk", ratios(cold_seconds * CYCLES, our_seconds), "x")
    report("LMCache's disk / ours", each := ratios(peer_seconds, our_seconds), "x")
    report_mean(each)


def no_reuse(client: Client, tiers: LorakeetFleet, plain: LorakeetFleet, rounds: int) -> None:
    def send(fleet: Fleet, numbers: range) -> list[Answer]:
        return [client.ask(fleet, n, UNIQUE_TOKENS, UNIQUE_REPLY_TOKENS) for n in numbers]

    def cpu_seconds() -> list[float]:
        return [fleet.cpu_seconds() for fleet in sides]

    sides = [tiers, plain]
    # This fills both devices, so that every later prompt evicts.
    side_by_side(sides, 0, lambda fleet: send(fleet, range(-4, 0)))
    written = tiers.written_bytes()
    times = []
    costs = []
    for turn in range(rounds):
        # The second prompt runs while the first is saved, and the pause takes in its own saving.
        numbers = range(2 * turn, 2 * turn + 2)
        before = cpu_seconds()
        answers = side_by_side(sides, turn, functools.partial(send, numbers=numbers))
        time.sleep(PAUSE_SECONDS)
        if any(answer.cached_tokens for answer in itertools.chain(*answers)):
            raise RuntimeError("a prompt was reused")
        on, off = (sum(answer.seconds for answer in side) for side in answers)
        times.append(on / off)
        on, off = (now - then for now, then in zip(cpu_seconds(), before, strict=True))
        costs.append(on / off)
    written = (tiers.written_bytes() - written) / 2**20
    print(f"No reuse: tiers on, which wrote {written:,.0f} MiB, against no connector")
    for label, each in (("time of the requests", times), ("CPU time", costs)):
        report(label, each, "x")
        report_mean(each)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-vllm-kv ARGS=", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=30, help="with no reuse")
    parser.add_argument("--disk", default=".venv", help="a folder on a real disk, for the tiers")
    parser.add_argument("--quick", action="store_true", help="a tiny model, to try the stacks")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more")
    with fleets.prepare(options.disk, options.quick, 2, 1, SIZES) as setup, ExitStack() as stack:
        print("Median (lowest to highest)", flush=True)
        client = Client(setup, stack.enter_context(httpx.Client(timeout=120, trust_env=False)))
        ours = stack.enter_context(fleets.lorakeet(setup, tiers=True))
        if "first-token" in options.parts:
            with fleets.vllm_router(setup, ["--policy=round_robin"], caches=1) as peer:
                first_token(client, setup, ours, peer)
        if "no-reuse" in options.parts:
            with fleets.lorakeet(setup, tiers=False) as plain:
                no_reuse(client, ours, plain, options.rounds)


if __name__ == "__main__":
    main()
