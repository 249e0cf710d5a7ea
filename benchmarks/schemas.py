"""`make bench-schemas`: what a schema costs the others in its batch. See docs/benchmarks.md."""

import argparse
import itertools
import statistics
import tempfile
from collections import defaultdict

from contestants.streaming import stream_all
from figures import machine, ratios, report
from support.cluster import Cluster
from support.models import SMOLLM, random_prompt
from workload import Request

EACH, PROMPT_TOKENS, TOKENS_OUT = 8, 16, 96
BASELINE = "Free"
_numbers = itertools.count()


def new_schema():
    """No two are alike, so each is compiled."""
    fields = {
        f"title{next(_numbers)}": {"type": "string", "maxLength": 40},
        "year": {"type": "integer"},
        "kind": {"enum": ["book", "film", "song"]},
        "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    }
    item = {"type": "object", "properties": fields, "required": list(fields)}
    schema = {"type": "array", "items": item, "minItems": 20}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


NEIGHBOURS = {
    BASELINE: dict,
    "With a schema": new_schema,
    "With penalties, logprobs": lambda: {
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.1,
        "logprobs": 5,
    },
}


def speeds(cluster, neighbour):
    """Tokens a second of a free reply and of its neighbours, from the request on."""
    prompts = [random_prompt(PROMPT_TOKENS, next(_numbers), 40_000) for _ in range(2 * EACH)]
    fields = [{"model": "base:default"} | (neighbour() if n % 2 else {}) for n in range(2 * EACH)]
    replies = stream_all(cluster.url, [Request(None, p, TOKENS_OUT) for p in prompts], fields)
    rates = [TOKENS_OUT / reply.arrivals[-1] for reply in replies]
    return statistics.median(rates[::2]), statistics.median(rates[1::2])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(machine())
    found, order = defaultdict(list), list(NEIGHBOURS)
    with (
        tempfile.TemporaryDirectory() as empty,
        Cluster(empty, "--model", SMOLLM, "--agents", 1) as cluster,
    ):
        speeds(cluster, new_schema)
        for _ in range(options.rounds):
            order.reverse()
            for name in order:
                found[name].append(speeds(cluster, NEIGHBOURS[name]))
    for side, title in enumerate(("The free replies, by their neighbours", "The neighbours")):
        print(title)
        rates = {name: [pair[side] for pair in found[name]] for name in NEIGHBOURS}
        report(BASELINE, baseline := rates.pop(BASELINE), "tok/s")
        for name, own in rates.items():
            report(name, ratios(own, baseline), "x")


if __name__ == "__main__":
    main()
