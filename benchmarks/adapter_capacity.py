"""`make bench-adapter-capacity TRACE=FILE`: the load that adapters' memory lets a pool carry.

Every figure is simulated. A seed draws the adapters that the trace does not name, their ranks, and
the router's ties. Lorakeet was tuned on seed 0, which is left out, and has its defaults. A baseline
gets whichever policy and parameter do best on each seed itself.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from figures import ratios, report
from lorakeet_cli.options import read_settings
from lorakeet_cli.simulator.profile import Profile
from lorakeet_cli.simulator.run import Bound, Limits, Trial, find, run_once
from lorakeet_cli.simulator.scenario import Scenario
from lorakeet_cli.traffic.traces import Trace, read_trace
from lorakeet_cli.traffic.workloads import (
    DEFAULT_ZIPF,
    with_activation,
    with_adapters,
    with_adapters_by_turn,
    with_ranks,
)
from lorakeet_core.types import Json

ADAPTERS = 1000
RANKS = (4, 8, 16, 32, 64)
JUDGES = ("first", "second", "third", "fourth")
INVOCATION_TOKENS = 32
WITHIN = 0.02
FEW_SLOTS = ("slots=8", "maxSeqs=32")
HASH = "routing.policy=consistent-hash"
PREFIX = "routing.policy=longest-prefix"
# The likeliest is first, since each later one is searched only if it beats the best so far.
BASELINES = [
    *((HASH, f"routing.loadFactor={factor}") for factor in (1.25, 1, 1.1, 1.5, 2, 4)),
    ("routing.policy=least-loaded",),
    ("routing.policy=round-robin",),
    *((PREFIX, f"routing.maxImbalance={seconds}") for seconds in (0.5, 8)),
]


class Capacity(NamedTuple):
    speedup: float
    rate: float
    figures: Json
    settings: tuple[str, ...]


@dataclass(frozen=True)
class Case:
    trace: Trace
    agents: int
    limits: Limits
    seed: int
    settings: tuple[str, ...]

    def given(self, *settings: str) -> "Case":
        return replace(self, settings=(*self.settings, *settings))

    def trial(self, speedup: float) -> Trial:
        settings = read_settings(None, self.settings, None, "model")
        block = self.trace.block_tokens
        scenario = Scenario(settings, Profile(), self.agents, block, seed=self.seed)
        return Trial(self.trace, scenario, speedup)

    def holds(self, speedup: float) -> bool:
        bound = Bound(self.limits)
        return bound.holds(run_once(self.trial(speedup), bound=bound))

    def capacity(self, guess: float) -> Capacity:
        _, outcome, speedup = find("speedup", self.limits, self.trial(guess), WITHIN)
        rate = outcome.requests / self.trace.seconds * speedup
        return Capacity(speedup, rate, outcome.as_json(), self.settings)


def measure(
    name: str, cases: list[Case], guess: float, choices: list[tuple[str, ...]]
) -> list[Capacity]:
    """Find and print each case's highest load, with the best of the choices of settings."""
    found = []
    for case in cases:
        best = case.given(*choices[0]).capacity(guess)
        for choice in choices[1:]:
            higher = best.speedup * (1 + WITHIN)
            if (rival := case.given(*choice)).holds(higher):
                best = max(best, rival.capacity(higher), key=lambda each: each.speedup)
        found.append(best)
        guess = best.speedup
    print(f"{name}: {'; '.join(dict.fromkeys(' '.join(each.settings) for each in found))}")
    report("load", [each.rate for each in found], "req/s")
    report_figures([each.figures for each in found])
    return found


def report_figures(runs: list[Json]) -> None:
    report("uncached tokens", [100 * (1 - each["hitRate"]) for each in runs], "%")
    report("first token, P90", [each["ttft"]["p90"] for each in runs], "s")
    report("a token, median", [1000 * each["tpot"]["p50"] for each in runs], "ms")
    report("between tokens, P99", [1000 * each["tbt"]["p99"] for each in runs], "ms")


def report_lead(ours: list[Capacity], theirs: list[Capacity]) -> None:
    report("the lead over it", ratios([c.rate for c in ours], [c.rate for c in theirs]), "x")


def compare_defaults(cases: list[Case], options: argparse.Namespace) -> None:
    ours = measure("The defaults", cases, options.speedup, [()])
    report_lead(ours, measure("Few slots", cases, ours[0].speedup, [FEW_SLOTS]))


def compare_mixed_ranks(cases: list[Case], options: argparse.Namespace) -> None:
    """Give both sides the same memory for adapters, the same device, and the same `maxSeqs`."""
    cases = [replace(case, trace=with_ranks(case.trace, RANKS, case.seed)) for case in cases]
    memory = cases[0].trial(1).scenario.memory.adapters
    for slots in options.slots or [memory.room.bytes // memory.largest_bytes]:
        size = f"adapters.deviceSize={slots * memory.largest_bytes}"
        ours = measure(f"By size, in {slots} slots' memory", cases, options.speedup, [(size,)])
        fixed = [case.given(f"slots={slots}") for case in cases]
        report_lead(ours, measure("The best baseline", fixed, ours[0].speedup, BASELINES))


def compare_activated(cases: list[Case], options: argparse.Namespace) -> None:
    plain = [replace(c, trace=with_adapters_by_turn(c.trace, JUDGES, 0, c.seed)) for c in cases]
    activated = [replace(c, trace=with_activation(c.trace, INVOCATION_TOKENS)) for c in plain]
    ours = measure("Each turn on one of four activated adapters", activated, options.speedup, [()])
    # With long contexts, plain adapters may miss the limits at any load, so theirs is not sought.
    print("On one of four plain ones, at that load:")
    trials = (case.trial(each.speedup) for case, each in zip(plain, ours, strict=True))
    report_figures([run_once(trial).as_json() for trial in trials])


PARTS = {"defaults": compare_defaults, "ranks": compare_mixed_ranks, "activated": compare_activated}


def cases_of(options: argparse.Namespace) -> Iterator[Case]:
    whole = read_trace(options.trace)
    names = [f"adapter-{number}" for number in range(ADAPTERS)]
    limits = Limits(options.p90, options.tpot)
    for seed in range(1, options.seeds + 1):
        trace = whole if whole.adapters else with_adapters(whole, names, DEFAULT_ZIPF, seed)
        yield Case(trace.part(options.skip, None), options.agents, limits, seed, tuple(options.set))


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-adapter-capacity ARGS=", description=__doc__)
    parser.add_argument("trace", type=Path, help="in Mooncake's format, as TRACE=FILE")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["defaults", "ranks"])
    parser.add_argument("--agents", type=int, default=4)
    parser.add_argument("--p90", type=float, default=1, help="the limit on the first token, in s")
    parser.add_argument("--tpot", type=float, default=0.05, help="on the median token, or inf")
    parser.add_argument("--slots", type=int, nargs="+", help="memory, in slots of the highest rank")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--skip", type=int, default=0, help="the trace's first requests")
    parser.add_argument("--speedup", type=float, default=4, help="where searches start")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    cases = list(cases_of(options))
    print("Simulated. Median (lowest to highest)")
    for part in options.parts:
        PARTS[part](cases, options)


if __name__ == "__main__":
    main()
