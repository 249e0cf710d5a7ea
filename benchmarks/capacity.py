"""`make bench-capacity TRACE=FILE`: the highest load that keeps P90 under 2 s, by policy.

A simulation. Parameters are chosen on the trace's first half, and figures come from its second.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

from figures import ratios, report
from lorakeet_cli.config import read_settings
from lorakeet_cli.cores import usable_cores
from lorakeet_cli.simulator.profile import Profile
from lorakeet_cli.simulator.run import Trial, find, run_once
from lorakeet_cli.simulator.scenario import Scenario
from lorakeet_cli.traffic.popularity import DEFAULT_ZIPF, with_adapters
from lorakeet_cli.traffic.trace_files import read_trace
from lorakeet_node_agent.engine import scheduler

ADAPTERS, P90_SECONDS = 1000, 2.0
OURS, IN_ORDER = "lorakeet", ", in order"
IMBALANCES = [f"routing.maxImbalance={seconds}" for seconds in (0.5, 1, 2, 4, 8, 16)]
# Each one's settings, and those of which it gets the best.
CONTESTANTS = {
    OURS: (["routing.policy=lorakeet"], []),
    "longest-prefix": (["routing.policy=longest-prefix"], IMBALANCES),
    "consistent-hash": (
        ["routing.policy=consistent-hash"],
        [f"routing.loadFactor={factor}" for factor in (1, 1.25, 2)],
    ),
    "least-loaded": (["routing.policy=least-loaded"], []),
    "round-robin": (["routing.policy=round-robin"], []),
    "no tier": (["routing.policy=longest-prefix", "kv.ram.enabled=false"], IMBALANCES),
}
# The same on an engine that runs prompts as they came, to show the share of short ones going first.
CONTESTANTS |= {name + IN_ORDER: CONTESTANTS[name] for name in ("longest-prefix", "no tier")}

read_once = cache(read_trace)


@dataclass(frozen=True)
class Case:
    path: Path
    agents: int
    settings: tuple[str, ...]
    speedup: float
    is_held_out: bool = False
    seed: int = 0
    patience: int = scheduler.PATIENCE

    def given(self, *settings: str) -> "Case":
        return replace(self, settings=(*self.settings, *settings))

    def trial(self) -> Trial:
        names = [f"adapter-{number}" for number in range(ADAPTERS)]
        trace = with_adapters(read_once(self.path), names, DEFAULT_ZIPF, self.seed)
        half = len(trace.requests) // 2
        settings = read_settings(None, self.settings, None, "model")
        scenario = Scenario(settings, Profile(), self.agents, trace.block_tokens, seed=self.seed)
        part = trace.part(half, None) if self.is_held_out else trace.part(0, half)
        return Trial(part, scenario, self.speedup)

    def p90(self) -> float:
        with patch.object(scheduler, "PATIENCE", self.patience):
            return run_once(self.trial()).as_json()["ttft"]["p90"]

    def capacity(self) -> tuple[float, float, float]:
        """The speed-up, the requests a second, and the hit rate there."""
        with patch.object(scheduler, "PATIENCE", self.patience):
            trial, outcome, speedup = find("speedup", P90_SECONDS, self.trial(), within=0.01)
        rate = outcome.requests / trial.trace.seconds * speedup
        return speedup, rate, outcome.as_json()["hitRate"]


def compare(first: Case, options: argparse.Namespace, workers: ProcessPoolExecutor) -> None:
    rates = {}
    for name in options.only or CONTESTANTS:
        settings, choices = CONTESTANTS[name]
        case = first.given(*settings)
        if name.endswith(IN_ORDER):
            case = replace(case, patience=0)
        if choices:
            case = replace(case, speedup=case.given(choices[len(choices) // 2]).capacity()[0])
            p90s = workers.map(Case.p90, [case.given(choice) for choice in choices])
            case = case.given(min(zip(p90s, choices, strict=True))[1])
        cases = [replace(case, is_held_out=True, seed=seed) for seed in range(options.seeds)]
        _, rates[name], hit_rates = zip(*workers.map(Case.capacity, cases), strict=True)
        print(f"{first.agents} agents, {name}: {' '.join(case.settings)}")
        report("load", rates[name], "req/s")
        report("hit rate", [100 * rate for rate in hit_rates], "%")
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
            settings = ("slots=32", *options.set)
            compare(Case(options.trace, agents, settings, speedup=agents / 3), options, workers)


if __name__ == "__main__":
    main()
