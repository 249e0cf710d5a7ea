"""Requests over many adapters by Zipf's law, with the default settings against `slots: 8`.

The adapters are of rank 16 on attention's four projections, so that 1,000 of them take 27 GB of the
agent's store. Both sides get the same adapters in each round, and prompts that are not cached.
"""

import random
import tempfile
from pathlib import Path

from contestants.streaming import stream_all
from figures import ratios, report
from gpu_check import random_files
from gpu_check.limits import report_against
from gpu_check.serving import serving
from gpu_check.speeds import SHORT_PROMPT
from workload import Request

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SIDES = {"the defaults": {}, "slots: 8": {"slots": 8}}
REPLY = 64


def against_eight_slots(setup):
    shape = setup.shape
    rates = {}
    with tempfile.TemporaryDirectory(dir=setup.model.parent) as temporary:
        folder = Path(temporary)
        random_files.write_adapter(folder / "original", setup.config, 0, modules=ATTENTION)
        variants = random_files.variants(folder / "original", folder, shape.zipf_adapters)
        sources = {variant.name: variant for variant in variants}
        for side, settings in SIDES.items():
            settings = settings | {"kernels": setup.kernels, "adapters.diskSize": "40Gi"}
            # The second side finds the store that the first has filled.
            with serving(setup, sources, settings, "--state-dir", folder / "state") as cluster:
                rounds = range(shape.rounds + 1)
                rates[side] = [rate(setup, cluster, list(sources), seed) for seed in rounds][1:]
    print(
        f"{shape.streams} streams on {len(sources)} Zipf adapters, "
        f"{SHORT_PROMPT} in and {REPLY} out"
    )
    for side, values in rates.items():
        report(side, values, "tok/s")
    report_against("ratio", ratios(*rates.values()), "x", least=2.5)


def rate(setup, cluster, names, seed):
    """Send all of a round's requests at once, and return the output tokens a second."""
    weights = [1 / place for place in range(1, len(names) + 1)]
    asked = random.Random(seed).choices(names, weights, k=setup.shape.streams)
    requests = [Request(name, setup.prompt(SHORT_PROMPT), REPLY) for name in asked]
    replies = stream_all(cluster.url, requests, [{"model": name} for name in asked])
    return len(asked) * REPLY / max(reply.arrivals[-1] for reply in replies)
