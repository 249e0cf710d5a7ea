"""`make bench-rollouts`: what a mass update costs the other adapters.

It takes about 20 minutes, 20 GB of disk and 10 GB of memory. `ARGS="--rates 3"` sends more traffic.

200 rank-8 adapters of 10 MB each get a new digest at once, from S3, with the archive on. Meanwhile
four others get Poisson arrivals, one a second, of 64 uncached tokens in and 4 out. The baseline
replays the same times and prompts with no update, and there are 3 rounds. Two agents, the router,
the operator, SeaweedFS and the client share the cores. The update takes longer under traffic,
because agents pace their copies around requests.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from figures import machine, ratios, report
from lorakeet_cli.models import find_model
from support.cluster import Cluster, adapter_yaml
from support.models import SMOLLM, make_adapter, random_prompt
from support.s3 import BUCKET, S3Server

UPDATED = 200
OTHERS = 4
PROMPT_TOKENS = 64
TOKENS_OUT = 4
# Until agents have erased what the last update replaced.
REST_SECONDS = 35
SETTINGS = {"sources.archiveUri": f"s3://{BUCKET}/archive", "sources.historyLimit": 2}


class Trainer:
    """Each adapter has another alpha each night, so that all are revisions of their own."""

    def __init__(self, s3, original, file):
        self._s3 = s3
        self._file = file
        self.night = 0
        self._config = json.loads((original / "adapter_config.json").read_text())
        for index in range(UPDATED):
            s3.upload(f"team/{index}", original)

    def upload(self):
        self.night += 1
        for index in range(UPDATED):
            config = self._config | {"lora_alpha": self.night + index / UPDATED}
            self._s3.put(f"team/{index}/adapter_config.json", json.dumps(config).encode())

    def roll_out(self, cluster):
        """Returns the seconds until every one is ready at its new revision."""

        def is_done(adapter):
            return adapter["ready"] and adapter["history"][0]["version"] == str(self.night)

        uris = {f"team/a{index}": f"s3://{BUCKET}/team/{index}" for index in range(UPDATED)}
        text = "---\n".join(adapter_yaml(name, uri, str(self.night)) for name, uri in uris.items())
        started = time.monotonic()
        self._file.write_text(text)
        while sum(map(is_done, cluster.state()["adapters"])) < UPDATED:
            time.sleep(2)
        return time.monotonic() - started


def first_token(cluster, model, prompt):
    started = time.perf_counter()
    body = {"model": model, "prompt": prompt, "max_tokens": TOKENS_OUT, "stream": True}
    body |= {"ignore_eos": True, "cache_salt": str(time.time_ns())}
    with cluster.http.stream("POST", f"{cluster.url}/v1/completions", json=body) as reply:
        first, *_ = (time.perf_counter() for _ in reply.raise_for_status().iter_lines())
    return first - started


def traffic(cluster, rate, seed, goes_on):
    """Poisson arrivals, which wait for no reply. One seed gives the same times and prompts."""
    rng = random.Random(seed)
    calls = []
    due = time.monotonic()
    with ThreadPoolExecutor(64) as threads:
        while goes_on(len(calls)):
            due += rng.expovariate(rate)
            prompt = random_prompt(PROMPT_TOKENS, rng.random(), 40_000)
            time.sleep(max(due - time.monotonic(), 0))
            calls.append(threads.submit(first_token, cluster, f"o{rng.randrange(OTHERS)}", prompt))
    return [call.result() for call in calls]


def p95(seconds):
    return statistics.quantiles(seconds, n=20)[-1]


def one_round(cluster, trainer, rate, seed):
    trainer.upload()
    time.sleep(REST_SECONDS)
    with ThreadPoolExecutor(1) as thread:
        rollout = thread.submit(trainer.roll_out, cluster)
        busy = traffic(cluster, rate, seed, lambda _: not rollout.done())
    time.sleep(REST_SECONDS)
    quiet = traffic(cluster, rate, seed, lambda sent: sent < len(busy))
    print(f"  {len(busy)} requests in {rollout.result():.0f} s: ", end="")
    print(f"P95 {p95(busy):.3f} s, and {p95(quiet):.3f} s when quiet", flush=True)
    return busy, quiet, rollout.result()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", default=[1], help="requests a second")
    options = parser.parse_args()
    print(machine())
    model = find_model(SMOLLM)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in ("s3", "yaml"):
            (folder / name).mkdir()
        original, *others = (
            make_adapter(model, folder / f"o{seed}", seed, 8, 0.02) for seed in range(-1, OTHERS)
        )
        declared = (adapter_yaml(other.name, other) for other in others)
        (folder / "yaml/others.yaml").write_text("---\n".join(declared))
        arguments = [f"--set={key}={value}" for key, value in SETTINGS.items()]
        with (
            S3Server(folder / "s3") as s3,
            Cluster(
                folder / "yaml", *arguments, env=s3.secret() | {"CUDA_VISIBLE_DEVICES": ""}
            ) as cluster,
        ):
            trainer = Trainer(s3, original, folder / "yaml/team.yaml")
            trainer.upload()
            print(f"With no traffic, {UPDATED} are ready in {trainer.roll_out(cluster):.0f} s")
            traffic(cluster, 3, "warm-up", lambda sent: sent < 40)
            for rate in options.rates:
                print(f"At {rate:g} requests a second", flush=True)
                rounds = [one_round(cluster, trainer, rate, n) for n in range(options.rounds)]
                busy, quiet, seconds = zip(*rounds, strict=True)
                for label, figure in (("P95", p95), ("Median", statistics.median)):
                    found = ratios([*map(figure, busy)], [*map(figure, quiet)])
                    report(f"{label}, against quiet", found, "x")
                report("All are ready in", seconds, "s")


if __name__ == "__main__":
    main()
