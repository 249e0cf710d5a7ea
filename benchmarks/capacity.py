"""`make bench-capacity TRACE=FILE`: the highest load that keeps P90 under 2 s, by policy.

A simulation of the trace's second half. Lorakeet was tuned on the first, and has its defaults.
A baseline gets whichever parameter does best on the second half itself.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from figures import ratios, report
from lorakeet_cli.host import usable_cores
from lorakeet_cli.options import read_settings
from lorakeet_cli.simulator.profile import Profile
from lorakeet_cli.simulator.run import Bound, Limits, Trial, find, run_once
from lorakeet_cli.simulator.scenario import Scenario
from lorakeet_cli.traffic.traces import read_trace
from lorakeet_cli.traffic.workloads import DEFAULT_ZIPF, with_adapters
from lorakeet_node_agent.engines.native import scheduler

ADAPTERS = 1000
LIMITS = Limits(first_token=2.0)
WITHIN = 0.01
POOL = ("slots=32", "maxSeqs=32", "kv.device.size=50Gi")
OURS = "lorakeet"
IN_ORDER = ", in order"
IMBALANCES = [f"routing.maxImbalance={seconds}" for seconds in (8, 4, 16, 2, 1, 0.5)]
# Each has its settings, then choices of which it gets the best. The likeliest choice is first.
CONTESTANTS = {
    OURS: (["routing.policy=lorakeet"], []),
    "longest-prefix": (["routing.policy=longest-prefix"], IMBALANCES),
    "consistent-hash": (
        ["routing.policy=consistent-hash"],
        [f"routing.loadFactor={factor}" for factor in (1.25, 1, 2)],
    ),
    "least-loaded": (["routing.policy=least-loaded"], []),
    "round-robin": (["routing.policy=round-robin"], []),
    "no tier": (["routing.policy=longest-prefix", "kv.ram.enabled=false"], IMBALANCES),
}
# These run prompts in their order of arrival, to show what running short ones first is worth.
CONTESTANTS |= {name + IN_ORDER: CONTESTANTS[name] for name in ("longest-prefix", "no tier")}

read_once = cache(read_trace)


class Capacity(NamedTuple):
    speedup: float
    rate: float
    hit_rate: float
    choice: str


@dataclass(frozen=True)
class Case:
    path: Path
    agents: int
    settings: tuple[str, ...]
    speedup: float
    seed: int = 0
    overtake_factor: int = scheduler.OVERTAKE_FACTOR

    def given(self, *settings: str) -> "Case":
        return replace(self, settings=(*self.settings, *settings))

    def trial(self) -> Trial:
        names = [f"adapter-{number}" for number in range(ADAPTERS)]
        trace = with_adapters(read_once(self.path), names, DEFAULT_ZIPF, self.seed)
        settings = read_settings(None, self.settings, None, "model")
        scenario = Scenario(settings, Profile(), self.agents, trace.block_tokens, seed=self.seed)
        return Trial(trace.part(len(trace.requests) // 2, None), scenario, self.speedup)

    def holds(self) -> bool:
        bound = Bound(LIMITS)
        return bound.holds(run_once(self.trial(), bound=bound))

    def capacity(self) -> Capacity:
        trial, outcome, speedup = find("speedup", LIMITS, self.trial(), WITHIN)
        rate = outcome.requests / trial.trace.seconds * speedup
        return Capacity(speedup, rate, outcome.as_json()["hitRate"], self.settings[-1])

    def best_capacity(self, choices: list[str]) -> Capacity:
        # This runs in a worker process, where each case sets its own factor.
        scheduler.OVERTAKE_FACTOR = self.overtake_factor
        best = self.given(*choices[:1]).capacity()
        for choice in choices[1:]:
            rival = replace(self.given(choice), speedup=best.speedup * (1 + WITHIN))
            if rival.holds():
                best = max(best, rival.capacity())
        return best


def compare(first: Case, options: argparse.Namespace, workers: ProcessPoolExecutor) -> None:
    rates = {}
    for name in options.only or CONTESTANTS:
        settings, choices = CONTESTANTS[name]
        case = first.given(*settings)
        if name.endswith(IN_ORDER):
            case = replace(case, overtake_factor=0)
        cases = [replace(case, seed=seed) for seed in range(options.seeds)]
        found = list(workers.map(Case.best_capacity, cases, repeat(choices)))
        rates[name] = [each.rate for each in found]
        print(f"{first.agents} agents, {name}: {', '.join(each.choice for each in found)}")
        report("load", rates[name], "req/s")
        report("hit rate", [100 * each.hit_rate for each in found], "%")
        if name != OURS and OURS in rates:
            report("Lorakeet's lead", ratios(rates[OURS], rates[name]), "x")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-capacity ARGS=", description=__doc__)
    parser.add_argument("trace", type=Path, help="in Mooncake's format, as TRACE=FILE")
    parser.add_argument("--agents", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--seeds", type=int, default=2, help="ways to hand out the adapters")
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    print("Simulated. Median (lowest to highest)")
    with ProcessPoolExecutor(usable_cores()) as workers:
        for agents in options.agents:
            settings = (*POOL, *options.set)
            compare(Case(options.trace, agents, settings, speedup=agents / 3), options, workers)


if __name__ == "__main__":
    main()
