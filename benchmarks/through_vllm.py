"""`make bench-vllm`: one vLLM server, called directly and through router and agent.

It takes about 25 minutes. The server has 8 slots, and the two ways take turns on the same greedy
prompts. All processes share the cores, and Lorakeet is suspended in the direct turns. The cases:

- The base model: 16 requests at once, with 16 tokens in and 48 out, for 15 rounds.
- 8 adapters: 8 at once, with 128 tokens in and 16 out, for 15 rounds.
- 16 adapters: 16 at once, with 32 tokens in and 16 out, for 9 rounds.

In the last, every second request needs a load. vLLM has been told of each adapter before, on both
sides, and reads its files within a step. Called directly, it has the next request in its own queue,
while the agent sends one only once a slot is free. No adapter is pinned, since vLLM cannot pin.
"""

import argparse
import signal
import tempfile
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from transformers.utils.logging import disable_progress_bar

from contestants import lorakeet, vllm_cpu
from contestants.streaming import stream_all
from figures import machine, ratios, report, report_mean
from lorakeet_cli.models import find_model
from support.models import SMOLLM
from support.vllm.server import PYTHON, real_vllm
from workload import LONG_PROMPT, RANK, REQUESTS, Reply, Request, make_adapters, new_request

SLOTS = 8
SIZES = {"slots": SLOTS, "maxRank": RANK, "maxSeqs": REQUESTS, "maxModelLen": LONG_PROMPT}


@dataclass
class Workload:
    title: str
    adapters: int
    requests: int
    tokens_in: int
    tokens_out: int
    rates: dict[str, list[float]] = field(default_factory=dict)
    texts: dict[str, list[str]] = field(default_factory=dict)
    costs: list[float] = field(default_factory=list)

    def run(self, caller: "Direct | lorakeet.Lorakeet", adapters: list[str], seed: int) -> None:
        names = adapters[: self.adapters] or [None]
        # The other caller has left its own names in vLLM's slots.
        caller.generate([new_request(name, "warm", 1, 1) for name in names[:SLOTS]])
        sizes = (self.tokens_in, self.tokens_out)
        tokens = self.requests * self.tokens_out
        requests = [
            new_request(names[n % len(names)], f"{self.title} {seed} {n}", *sizes)
            for n in range(self.requests)
        ]
        before = caller.cpu_seconds()
        replies = caller.generate(requests)
        if seed >= 0:
            seconds = max(reply.arrivals[-1] for reply in replies)
            self.rates.setdefault(caller.name, []).append(tokens / seconds)
            self.texts.setdefault(caller.name, []).extend(reply.text for reply in replies)
            if spent := caller.cpu_seconds() - before:
                self.costs.append(1000 * spent / tokens)

    def show(self) -> None:
        print(
            f"{self.title}: {self.requests} at once, {self.tokens_in} in and {self.tokens_out} out"
        )
        for name, rates in self.rates.items():
            report(name, rates, "tok/s")
        each = ratios(self.rates[lorakeet.Lorakeet.name], self.rates[Direct.name])
        report("ratio", each, "x")
        report_mean(each)
        report("router's and agent's CPU", self.costs, "ms/tok")
        same = [ours == theirs for ours, theirs in zip(*self.texts.values(), strict=True)]
        print(f"  {sum(same)} of {len(same)} replies are the same")


# Many short rounds, since a shared host's speed drifts within a long one. Those are the harder
# test too: what Lorakeet adds to a request is a larger share of it.
WORKLOADS = {
    "decoding": Workload("The base model", 0, REQUESTS, 16, 48),
    "mixed": Workload(f"{SLOTS} adapters in {SLOTS} slots", SLOTS, SLOTS, 128, 16),
    "swapping": Workload(f"{REQUESTS} adapters through {SLOTS} slots", REQUESTS, REQUESTS, 32, 16),
}


class Direct:
    name = "vLLM directly"

    def __init__(self, url: str, model: Path, adapters: dict[str, Path]) -> None:
        self._url = url
        self._base = str(model)
        for name, folder in adapters.items():
            body = {"lora_name": name, "lora_path": str(folder)}
            httpx.post(
                f"{url}/v1/load_lora_adapter", json=body, timeout=60, trust_env=False
            ).raise_for_status()

    def turn(self, race: str) -> AbstractContextManager[None]:
        return nullcontext()

    def cpu_seconds(self) -> float:
        """Nothing stands before vLLM."""
        return 0.0

    def generate(self, requests: list[Request]) -> list[Reply]:
        addresses = [{"model": request.adapter or self._base} for request in requests]
        return stream_all(self._url, requests, addresses)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-vllm ARGS=", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", choices=WORKLOADS)
    options = parser.parse_args()
    workloads = [each for name, each in WORKLOADS.items() if options.only in (None, name)]
    # A suspended server would outlive us, so these must unwind as Ctrl-C does.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    disable_progress_bar()
    print(f"{machine()}\nMedian (lowest to highest) of {options.rounds} rounds")
    model = find_model(SMOLLM)
    environment = vllm_cpu.environment(Path(PYTHON).parents[1])
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        adapters = make_adapters(Path(folder), REQUESTS)
        # With no tiers the server has no connector, so the direct turns run on plain vLLM.
        no_tiers = {"kv": {"ram": {"enabled": False}}}
        url = stack.enter_context(real_vllm(model, SIZES | no_tiers, env=environment))
        settings = ["engine=vllm", f"vllm.url={url}", "kv.ram.enabled=false"]
        settings += [f"{name}={value}" for name, value in SIZES.items()]
        ours = stack.enter_context(lorakeet.start(adapters, settings))
        contestants = [Direct(url, model, adapters), ours]
        for workload in workloads:
            for seed in range(-1, options.rounds):  # The first warms up.
                for contestant in contestants[:: -1 if seed % 2 else 1]:
                    with contestant.turn(workload.title):
                        workload.run(contestant, list(adapters), seed)
            workload.show()


if __name__ == "__main__":
    main()
