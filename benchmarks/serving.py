"""`make bench`: Lorakeet beside its peers, in one run.

It takes about 15 minutes. The first run also installs the peers under `.venv`, which takes as long
again, 4 GB, cmake and a C++ compiler. Give vLLM tcmalloc (Debian's `libtcmalloc-minimal4`), and
keep the shell open, or the suspended servers are hung up on.

Lorakeet is `lorakeet up --agents 1` with 256 MiB of KV and no RAM tier, so its figures include the
router. llama.cpp is built for this CPU and runs in f16, with the fastest flags that we found for
each measure. transformers + PEFT runs in process, with one `generate` call for a batch.

After a warm-up, the engines take turns on the same new random prompts, in an order that reverses
each round. Idle servers are suspended, and one client streams from the servers on the same cores.
A shared host's speed drifts, so every ratio is taken within a round. The adapters are random, of
rank 16, on all seven projections.

races.py describes the measures, and roofline.py the limit that they are compared with.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from transformers.utils.logging import disable_progress_bar

import distinct_adapters
import keying
import precision
from contestants import llama_cpp, lorakeet, vllm_cpu
from contestants.contestant import Contestant
from contestants.transformers_peft import TransformersPeft
from figures import machine, report
from limits import Gauge, Limits
from lorakeet_cli.host import usable_cores
from lorakeet_cli.models import find_model
from races import RACES, Race
from roofline import Roofline
from support.models import SMOLLM
from workload import ADAPTERS, REQUESTS, make_adapters

ROOT = Path(__file__).parents[1]
VLLM = Path(".venv/vllm")
LLAMA_CPP = Path(".venv/llama.cpp")
PEERS = ["vllm", "llama.cpp", "peft"]
MEASURES = [*RACES, "adapters", "precision", "limits", "keys"]
ROUNDS = 3
ROUNDS_ALONE = 7
# As for llama.cpp: a cache that just holds the batch, and so is soon all committed, and no tier.
RACE_SETTINGS = ["kv.device.size=256Mi", "kv.ram.enabled=false"]


def parse_options() -> argparse.Namespace:
    def some_of(choices: list[str]) -> dict:
        def subset(text: str) -> list[str]:
            chosen = [] if text == "none" else text.split(",")
            if unknown := set(chosen) - set(choices):
                raise argparse.ArgumentTypeError(f"{min(unknown)} is not one of {listed}")
            return [choice for choice in choices if choice in chosen]

        listed = ",".join(choices)
        return {"type": subset, "default": choices, "help": f"some of {listed}, or none"}

    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument(
        "--rounds", type=int, help=f"by default {ROUNDS}, and {ROUNDS_ALONE} for adapters and keys"
    )
    parser.add_argument("--peers", **some_of(PEERS))
    parser.add_argument("--measures", **some_of(MEASURES))
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for Lorakeet"
    )
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return options


def progress(news: str) -> None:
    print(f"({news})", file=sys.stderr, flush=True)


def installed(folder: Path) -> Path:
    """Only the peers that are asked for are installed, since each takes minutes."""
    subprocess.run(["make", "--silent", "-C", ROOT, folder / ".installed"], check=True)
    return ROOT / folder


def start_peer(name: str, stack: ExitStack, model: Path, adapters: dict[str, Path]) -> Contestant:
    progress(f"starting {name}")
    if name == "vllm":
        return stack.enter_context(vllm_cpu.start(installed(VLLM), model, adapters))
    if name == "llama.cpp":
        return stack.enter_context(llama_cpp.start(installed(LLAMA_CPP), model, adapters))
    return TransformersPeft(adapters)


def run_rounds(
    races: list[Race], contestants: list[Contestant], gauge: Gauge | None, rounds: int
) -> list[Limits]:
    for contestant in contestants:
        for race in races:
            with contestant.turn(race.name):
                race.warm_up(contestant)
    limits = []
    for round_ in range(rounds):
        progress(f"round {round_ + 1} of {rounds}")
        # In each round, since a shared host's speed drifts.
        if gauge:
            limits.append(gauge.measure())
        for race in races:
            for contestant in contestants[:: -1 if round_ % 2 else 1]:
                with contestant.turn(race.name):
                    race.run(contestant, round_)
    return limits


def show_limits(rounds: list[Limits]) -> None:
    print("The machine's float32 rate")
    for way in rounds[0].operations:
        report(way, [limits.operations[way] / 1e9 for limits in rounds], "GFLOP/s")
    print("The machine's memory read bandwidth")
    for way in rounds[0].bytes:
        report(way, [limits.bytes[way] / 1e9 for limits in rounds], "GB/s")


def compare(options: argparse.Namespace, model: Path, adapters: dict[str, Path]) -> None:
    races = [RACES[name](list(adapters)) for name in options.measures if name in RACES]
    with ExitStack() as stack:
        contestants = [start_peer(name, stack, model, adapters) for name in options.peers if races]
        if races:
            ours = lorakeet.start(adapters, [*RACE_SETTINGS, *options.set])
            contestants.insert(0, stack.enter_context(ours))
        gauge = Gauge() if "limits" in options.measures else None
        measured = run_rounds(races, contestants, gauge, options.rounds or ROUNDS)
    if measured:
        show_limits(measured)
    roofline = Roofline(model)
    for race in races:
        for limits in measured:
            race.derive_limits(roofline, limits)
        for table in race.tables:
            table.show()


def main() -> None:
    options = parse_options()
    # A suspended server would outlive us, so these must unwind as Ctrl-C does.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    torch.set_num_threads(usable_cores())
    disable_progress_bar()
    print(f"{machine()}\nMedian (lowest to highest). llama.cpp is in f16, and the rest in float32")
    wanted = set(options.measures)
    model = find_model(SMOLLM)
    with tempfile.TemporaryDirectory() as temporary:
        count = REQUESTS if "adapters" in wanted else ADAPTERS if wanted & RACES.keys() else 0
        adapters = make_adapters(Path(temporary), count)
        if wanted & {*RACES, "limits"}:
            compare(options, model, dict(list(adapters.items())[:ADAPTERS]))
        if "adapters" in wanted:
            distinct_adapters.measure(model, adapters, options.set, options.rounds or ROUNDS_ALONE)
    if "precision" in wanted:
        precision.measure(model, options.rounds or ROUNDS)
    if "keys" in wanted:
        keying.measure(options.rounds or ROUNDS_ALONE)


if __name__ == "__main__":
    main()
