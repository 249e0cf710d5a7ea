"""`make bench-sweep`: each feature through each interface, at a usual size and at ten times that.

A case is named INTERFACE/FEATURE:UNIT. It runs on a real `lorakeet up` with one agent, or as a
command, and its replies are checked. The figures are median CPU times for one call:

- router: the process of `lorakeet up`, which has the operator too, and its workers.
- agent: the agent's event loop, and its workers.
- engine: the agent's other threads, and vLLM.

The cases under `torch/` and `vllm/` run a tiny random model, the latter if LORAKEET_TEST_VLLM names
a Python with vLLM. The others have a real tokenizer and a scripted engine. Attention is quadratic
in a sequence's length, so in the cases marked * the growth leaves out the engine.

Memory is how far the resident peaks rise during a call, or for a command its whole peak. A process
reuses what earlier cases freed, so run a case alone to see all that it takes. The exit status is 1
if a case fails, or grows over 12 times in time or memory.
"""

import argparse
import re
import sys

import httpx

from sweep.case import FACTOR, MOST_GROWTH, measure
from sweep.cases import commands, engines, fleets, requests
from sweep.lab import Lab
from sweep.meter import PARTS

TABLES = (requests.CASES, fleets.CASES + commands.CASES, engines.CASES)
_WORST = 12
_HEADING = (
    f"{'':<54}{'size':>6}{'CPU ms':>8}{f'at {FACTOR}x':>8}{'growth':>7}  "
    + "".join(f"{part:>8}" for part in PARTS[:3])
    + f"{'MiB':>6}{f'at {FACTOR}x':>7}{'growth':>7}"
)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--list", action="store_true", help="print the cases' names")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--seconds", type=float, default=0.3, help="the least time for a case")
    options = parser.parse_args()
    tables = [[case for case in table if re.search(options.only, case.name)] for table in TABLES]
    names = [case.name for table in tables for case in table]
    if not names:
        parser.error("--only matches no case")
    if options.list:
        print("\n".join(names))
        return 0
    results = list(_sweep(tables, options))
    _print_worst("The fastest growth", results, lambda r: max(r.growth, r.memory_growth))
    _print_worst(f"The most CPU time at {FACTOR} times the size", results, lambda r: r.seconds)
    over = sum(result.grows_too_fast for result in results)
    failed = len(names) - len(results)
    print(f"\nOf {len(names)} cases, {over} grow over {MOST_GROWTH} times and {failed} failed.")
    return int(bool(over or failed))


def _sweep(tables, options):
    print(_HEADING)
    with Lab() as lab:
        for table in tables:
            for case in table:
                try:
                    result = measure(case, lab, options.seed, options.scale, options.seconds)
                except (AssertionError, httpx.HTTPError) as error:
                    print(f"{case.name:<54}FAILED: {error}", flush=True)
                else:
                    print(_line(result), flush=True)
                    yield result
            lab.stop_clusters()


def _print_worst(title, results, badness):
    print(f"\n{title}\n{_HEADING}")
    for result in sorted(results, key=badness, reverse=True)[:_WORST]:
        print(_line(result))


def _line(result):
    name = result.case.name + " *" * result.case.has_attention
    usages = result.usual, result.large
    times = "".join(f"{sum(usage.seconds.values()) * 1000:8.1f}" for usage in usages)
    seconds = result.large.seconds
    parts = "".join(f"{seconds[p] * 1000:8.1f}" if p in seconds else " " * 8 for p in PARTS[:3])
    memory = f"{result.usual.memory / 2**20:6.0f}{result.large.memory / 2**20:7.0f}"
    return (
        f"{name:<54}{result.size:>6}{times}{result.growth:7.1f}  {parts}{memory}"
        f"{result.memory_growth:7.1f}{'  OVER' * result.grows_too_fast}"
    )


if __name__ == "__main__":
    sys.exit(main())
