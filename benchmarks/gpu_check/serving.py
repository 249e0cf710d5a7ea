"""Many streams through `lorakeet up`, against the same requests given to the engine directly."""

import contextlib
import sys
import tempfile
import time

from contestants.streaming import stream_all
from figures import ratios, report
from gpu_check.limits import report_against
from gpu_check.random_files import RANK
from gpu_check.speeds import SHORT_PROMPT, after_warming, tokens_made
from support.cluster import Cluster, adapter_yaml, eventually
from workload import Request

TEMPERATURE = 0.7
# The sources may be on the path with no package installed.
LORAKEET = [sys.executable, "-c", "from lorakeet_cli.main import main; main()"]


def through_the_router(setup):
    shape = setup.shape
    reply = 2 * shape.reply
    kv_tokens = 2 * shape.streams * (SHORT_PROMPT + reply)
    served = served_rates(setup, reply, kv_tokens)
    direct = direct_rates(setup, reply, kv_tokens)
    print(
        f"{shape.streams} streams on {shape.adapters} adapters, {SHORT_PROMPT} in and {reply} out"
    )
    report("through router and agent", served, "tok/s")
    report("the engine alone", direct, "tok/s")
    report_against("ratio", ratios(served, direct), "x", least=0.9)


def served_rates(setup, reply, kv_tokens):
    shape = setup.shape
    settings = {
        "slots": shape.adapters,
        "maxRank": RANK,
        "maxSeqs": shape.streams,
        "kernels": setup.kernels,
        "kv.device.size": kv_tokens * setup.kv_bytes_per_token,
    }
    names = [f"adapter-{index}" for index in range(shape.adapters)]

    def measure():
        requests = [
            Request(names[stream % len(names)], setup.prompt(SHORT_PROMPT), reply)
            for stream in range(shape.streams)
        ]
        fields = [{"model": request.adapter, "temperature": TEMPERATURE} for request in requests]
        replies = stream_all(cluster.url, requests, fields)
        return shape.streams * reply / max(each.arrivals[-1] for each in replies)

    sources = {name: setup.adapter(index) for index, name in enumerate(names)}
    with serving(setup, sources, settings) as cluster:
        return after_warming(setup, measure)


@contextlib.contextmanager
def serving(setup, sources, settings, *flags):
    """Run `lorakeet up` with one agent, and wait until every adapter is ready."""
    flags = [*flags, *(f"--set={key}={value}" for key, value in settings.items())]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        file.write("---\n".join(adapter_yaml(*pair) for pair in sources.items()))
        file.flush()
        arguments = (file.name, "--model", setup.model, "--agents", 1, *flags)
        with Cluster(*arguments, command=LORAKEET) as cluster:
            eventually(
                lambda: sum(a["ready"] for a in cluster.state()["adapters"]) == len(sources), 300
            )
            # An agent that does without its kernels or its graphs says so.
            print(*(line for line in cluster.output.splitlines() if "slower" in line), sep="\n")
            yield cluster


def direct_rates(setup, reply, kv_tokens):
    shape = setup.shape

    def measure():
        requests = [
            driver.request(
                setup.prompt(SHORT_PROMPT),
                reply,
                stream % shape.adapters,
                temperature=TEMPERATURE,
                seed=stream,
            )
            for stream in range(shape.streams)
        ]
        started = time.perf_counter()
        assert tokens_made(driver.run(*requests)) == shape.streams * reply
        return shape.streams * reply / (time.perf_counter() - started)

    with setup.engine(kv_tokens, adapters=shape.adapters, max_seqs=shape.streams) as driver:
        return after_warming(setup, measure)
