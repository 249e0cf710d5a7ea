"""`make bench-activated`: the time to a first token of four adapters over one long context.

The adapters are activated on one side and plain on the other, with the same weights, of rank 16.
Each prompt is a 4,096-token context and the adapter's own 16 tokens, which begin with the
invocation. Each round has a new context, and all adapters are in slots beforehand. On both sides
the base model has just answered that context, so its KV is on the device, and nothing else of the
prompts is cached. With --cold, that is not cached either.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from contestants import vllm_cpu
from figures import machine, ratios, report
from support.cluster import Cluster, adapter_yaml
from support.models import SMOLLM, make_adapter, random_prompt
from support.paths import ROOT
from workload import RANK, VOCABULARY

ADAPTERS = 4
CONTEXT = 4096
OWN_TOKENS = 16
INVOCATION_TOKENS = 4
SIDES = ("activated", "plain")
VLLM = ROOT / ".venv/vllm"


def own_tokens(number: int) -> list[int]:
    return random_prompt(OWN_TOKENS, f"adapter {number}", VOCABULARY)


def write_adapters(folder: Path) -> None:
    for number in range(ADAPTERS):
        for side in SIDES:
            name = f"{side}-{number}"
            invocation = own_tokens(number)[:INVOCATION_TOKENS] if side == "activated" else None
            files = folder / name
            make_adapter(SMOLLM, files, number, RANK, 0.02, alora_invocation_tokens=invocation)
            (folder / f"{name}.yaml").write_text(adapter_yaml(name, files))


def first_tokens(
    cluster: Cluster, side: str, context: list[int], *, at_once: bool
) -> list[tuple[float, int]]:
    """Return each adapter's seconds to a reply of one token, and its cached tokens."""

    def ask(number: int) -> tuple[float, int]:
        started = time.perf_counter()
        reply = cluster.complete(f"{side}-{number}", context + own_tokens(number), 1)
        return time.perf_counter() - started, reply.cached

    with ThreadPoolExecutor(ADAPTERS if at_once else 1) as threads:
        return list(threads.map(ask, range(ADAPTERS)))


def measure(cluster: Cluster, rounds: int, *, at_once: bool, is_cold: bool) -> None:
    results: dict[str, list[tuple[float, int]]] = {side: [] for side in SIDES}
    for seed in range(rounds):
        for side in SIDES[:: -1 if seed % 2 else 1]:
            first_tokens(cluster, side, random_prompt(32, seed), at_once=at_once)
            context = random_prompt(CONTEXT, seed, VOCABULARY)
            if not is_cold:
                cluster.complete(SMOLLM, [*context, 2], 1)
            results[side] += first_tokens(cluster, side, context, at_once=at_once)
    seconds = {side: [each for each, _ in results[side]] for side in SIDES}
    for side in SIDES:
        report(side, [1000 * each for each in seconds[side]], "ms")
        report("  cached", [cached for _, cached in results[side]], "tokens")
    report("sooner by", ratios(seconds["plain"], seconds["activated"]), "x")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-activated ARGS=", description=__doc__)
    parser.add_argument("--engine", choices=["torch", "vllm"], default="torch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--at-once", action="store_true", help="send the four together")
    parser.add_argument("--cold", action="store_true", help="leave the context uncached")
    parser.add_argument("--set", action="append", default=[], help="as in `lorakeet up`")
    options = parser.parse_args()
    disable_progress_bar()
    settings = [f"engine={options.engine}", f"maxRank={RANK}", f"slots={2 * ADAPTERS}"]
    environment = {"CUDA_VISIBLE_DEVICES": ""}
    if options.engine == "vllm":
        settings.append(f"vllm.python={VLLM / 'bin/python'}")
        environment |= vllm_cpu.environment(VLLM)
    flags = [f"--set={setting}" for setting in settings + options.set]
    print(f"{machine()}\nMedian (lowest to highest) of {options.rounds} rounds of {ADAPTERS}")
    with tempfile.TemporaryDirectory() as folder:
        write_adapters(Path(folder))
        with Cluster(folder, "--model", SMOLLM, "--agents", 1, *flags, env=environment) as cluster:
            cluster.http.timeout = 900  # Four plain prompts at once take minutes on a slow machine.
            measure(cluster, options.rounds, at_once=options.at_once, is_cold=options.cold)


if __name__ == "__main__":
    main()
