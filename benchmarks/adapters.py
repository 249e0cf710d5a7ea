"""`make bench-adapters`: what adapters and tokenizers cost.

It takes about 40 minutes, and `ARGS=tokens`, `vocabularies`, `registered` or `spread` runs one
part. But for `spread`, the adapters are of rank 4, on two projections. The baseline is Lorakeet.

In `tokens`, each of 100 adapters has its own template and added token. In `vocabularies`, each also
has its own vocabulary. Two agents have `slots` 50 and `maxSeqs` 32. In a round, 8 clients call each
adapter once, in random order, with a short chat that is not cached. The baseline is the same
adapters and prompts with `tokenizer: base`. The sides take turns for 12 rounds, or for 3 with a
plain LRU cache of 32 tokenizers patched in, with which nine requests in ten need a load. P90 is
over all of a side's requests, and its interval comes from resampling rounds. The interval is wider
than 5%, since queueing varies more than a tokenizer costs.

In `registered`, 15 concurrent requests on 5 adapters have 32 tokens in and 32 out. Two instances of
`lorakeet up --agents 1`, with 2,000 and 5 adapters, take turns for 31 rounds. Each is suspended
while the other runs, so its operator and router count against its own cores.

In `spread`, one `lorakeet up --agents 1` with default settings has 2,000 adapters of PEFT's default
rank, 8, on all seven projections. Each has its own 9.8 MB file in the store, so this needs 20 GB of
disk. In a round, 32 clients send 64 requests that are not cached, either on 5 adapters or on the
next 64 of all 2,000 in a shuffled order. The sides take turns for 8 rounds, at the request sizes of
`registered` and of `make bench`.
"""

import itertools
import json
import random
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from transformers import AutoTokenizer

import small_cache
from figures import machine, ratios, report, report_mean
from gpu_check.random_files import variants
from support.cluster import Cluster, adapter_yaml, suspended
from support.models import ALL_PROJECTIONS, CORPUS, SMOLLM, load_base, make_adapter, random_prompt
from workload import TOKENS_IN
from workload import TOKENS_OUT as REPLY_TOKENS

VOCABULARY = 49_152
SPARE_ROWS = 128
DISTINCT = 100
CLIENTS = 8
TOKENS_OUT = 4
ROUNDS = 12
SMALL_ROUNDS = 3
REGISTERED = 2000
IN_USE = 5
BATCH = 15
REGISTERED_ROUNDS = 31
SPREAD_CLIENTS = 32
SPREAD_REQUESTS = 64
SPREAD_ROUNDS = 8
SPREAD_SIZES = ((32, 32), (TOKENS_IN, REPLY_TOKENS))
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}
WORDS = " ".join(CORPUS[:2]).split()


def copies(model, folder, count, rank=4, modules=("q_proj", "v_proj")):
    original = make_adapter(model, folder / "original", 0, rank, 0.02, target_modules=list(modules))
    return variants(original, folder, count)


def declare(file, sources, **spec):
    file.write_text("---\n".join(adapter_yaml(path.name, path, **spec) for path in sources))
    return file


def give_tokenizer(model, folder, index, *, own_vocabulary):
    """It splits the benchmark's prompts as the base's does, so the model's work is the same."""
    spec = json.loads((model / "tokenizer.json").read_text())
    token = spec["added_tokens"][0] | {"id": VOCABULARY, "content": f"<tenant-{index}>"}
    spec["added_tokens"].append(token)
    if own_vocabulary:
        del spec["model"]["merges"][-1 - index]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    template = (model / "chat_template.jinja").read_text() + f"{{# {index} #}}"
    (folder / "chat_template.jinja").write_text(template)


def first_tokens(cluster, seed):
    """Each adapter is called once, in an order and with prompts that follow from the seed."""
    rng = random.Random(seed)
    salt = str(time.time_ns())
    calls = [
        (f"a{n}", " ".join(rng.choices(WORDS, k=8))) for n in rng.sample(range(DISTINCT), DISTINCT)
    ]

    def seconds(call):
        started = time.perf_counter()
        with cluster.client.chat.completions.create(
            model=call[0],
            messages=[{"role": "user", "content": call[1]}],
            max_tokens=TOKENS_OUT,
            stream=True,
            extra_body={"ignore_eos": True, "cache_salt": salt},
        ) as events:
            first, *_ = (time.perf_counter() for _ in events)
        return first - started

    with ThreadPoolExecutor(CLIENTS) as threads:
        return list(threads.map(seconds, calls))


def p90(rounds):
    return statistics.quantiles((seconds for round_ in rounds for seconds in round_), n=10)[-1]


def against_shared(cluster, file, sources, label, rounds):
    def run(whose, seed):
        declare(file, sources, tokenizer=whose)
        time.sleep(1.5)  # For the edit to reach the router.
        return first_tokens(cluster, seed)

    run("adapter", "warm-up")
    loads = cluster.metric("tokenizer_loads_total")
    times = {"adapter": [], "base": []}
    for round_ in range(rounds):
        for whose in list(times)[:: 1 if round_ % 2 else -1]:
            times[whose].append(run(whose, round_))
    own, shared = times.values()
    # One round's P90 is too noisy to show 5%, so the spread is that of the P90 of them all.
    draws = (random.Random(n).choices(range(rounds), k=rounds) for n in range(1000))
    resampled = [p90(own[n] for n in draw) / p90(shared[n] for n in draw) for draw in draws]
    low, *_, high = statistics.quantiles(resampled, n=40)
    print(f"  {label}: {p90(own):.3f} s, and one shared tokenizer: {p90(shared):.3f} s")
    print(f"  ratio {p90(own) / p90(shared):.3f} x (95% interval: {low:.3f} to {high:.3f})")
    loads = cluster.metric("tokenizer_loads_total") - loads
    print(f"  {loads:.0f} loads in {rounds * DISTINCT} requests after the warm-up")


def tokenizers(folder, *, own_vocabulary):
    # Spare rows, as Qwen has, let an adapter add a token without saving an embedding.
    load_base(SMOLLM, VOCABULARY + SPARE_ROWS).save_pretrained(model := folder / "model")
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(model)
    sources = list(copies(model, folder, DISTINCT))
    for index, source in enumerate(sources):
        give_tokenizer(model, source, index, own_vocabulary=own_vocabulary)
    file = declare(folder / "adapters.yaml", sources)
    settings = [
        "--set=slots=50",
        "--set=maxSeqs=32",
        "--set=maxRank=4",
        "--set=kv.ram.enabled=false",
    ]
    command = [sys.executable, small_cache.__file__]
    own = "vocabulary" if own_vocabulary else "added token"
    print(f"P90 of the first token: {DISTINCT} adapters, each with its own template and {own}")
    with Cluster(file, "--model", model, *settings, command=command, env=ON_THE_CPU) as cluster:
        against_shared(cluster, file, sources, "distinct tokenizers", ROUNDS)
        assert cluster.metric("tokenizers") == DISTINCT
        router = psutil.Process(cluster.process.pid)
        workers = [p for p in router.children() if "worker_main" in " ".join(p.cmdline())]
        memory = sum(worker.memory_full_info().uss for worker in workers) / 1e6
        print(f"  the router has {len(workers)} workers, which take {memory:.0f} MB")
        router.send_signal(signal.SIGUSR1)
        against_shared(cluster, file, sources, f"a cache of {small_cache.SIZE}", SMALL_ROUNDS)


def paused(cluster):
    """Or what it does while idle would be charged to the other."""
    return suspended([psutil.Process(cluster.process.pid), *cluster.children()])


def throughput(cluster, names, seed, clients=BATCH, tokens_in=32, tokens_out=32):
    """Send one request for each name, and return the output tokens a second."""
    salt = str(time.time_ns())

    def ask(index, name):
        prompt = random_prompt(tokens_in, f"{seed} {index}", VOCABULARY)
        cluster.complete(name, prompt, tokens_out, cache_salt=salt)

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(ask, itertools.count(), names))
    return len(names) * tokens_out / (time.perf_counter() - started)


def few_names(count):
    return [f"a{index % IN_USE}" for index in range(count)]


def registered(folder):
    sources = list(copies(SMOLLM, folder, REGISTERED))
    files = [declare(folder / f"{n}.yaml", sources[:n]) for n in (REGISTERED, IN_USE)]
    arguments = ["--model", SMOLLM, "--agents", 1]
    print(f"Output tokens/s of {IN_USE} adapters")
    with (
        Cluster(files[0], *arguments, env=ON_THE_CPU) as many,
        Cluster(files[1], *arguments, env=ON_THE_CPU) as few,
    ):
        assert sum(adapter["ready"] for adapter in many.state()["adapters"]) == REGISTERED
        speeds = {many: [], few: []}
        for round_ in range(REGISTERED_ROUNDS + 1):
            # Strictly in turn, so that neither is paused until its agent counts as lost.
            for cluster, other in ((many, few), (few, many)):
                with paused(other):
                    speeds[cluster].append(throughput(cluster, few_names(BATCH), round_))
    (_, *with_many), (_, *with_few) = speeds.values()
    report(f"{REGISTERED} registered", with_many, "tok/s")
    report(f"{IN_USE} registered", with_few, "tok/s")
    report("ratio", ratios(with_many, with_few), "x")
    overall = statistics.harmonic_mean(with_many) / statistics.harmonic_mean(with_few)
    print(f"  {overall:.3f} x over all rounds")


def spread_against_few(cluster, order, size, rounds):
    many = []
    few = []
    loads = cluster.agents_metric("adapter_loads_total", origin="disk")
    for round_ in range(rounds):
        sides = [
            (many, list(itertools.islice(order, SPREAD_REQUESTS))),
            (few, few_names(SPREAD_REQUESTS)),
        ]
        for speeds, names in sides[:: -1 if round_ % 2 else 1]:
            if speeds is few:  # The other side has pushed them out of their slots.
                throughput(cluster, few_names(IN_USE), round_, IN_USE, 1, 1)
            speeds.append(throughput(cluster, names, round_, SPREAD_CLIENTS, *size))
    loads = cluster.agents_metric("adapter_loads_total", origin="disk") - loads
    print("Output tokens/s, with {} tokens in and {} out".format(*size))
    report(f"over {REGISTERED} adapters", many, "tok/s")
    report(f"over {IN_USE}", few, "tok/s")
    report("ratio", ratios(many, few), "x")
    report_mean(ratios(many, few))
    print(f"  {loads:.0f} loads from disk, for {rounds * SPREAD_REQUESTS} spread requests")


def spread(folder):
    sources = list(copies(SMOLLM, folder, REGISTERED, 8, ALL_PROJECTIONS))
    file = declare(folder / "adapters.yaml", sources)
    order = itertools.cycle(random.Random(0).sample([path.name for path in sources], REGISTERED))
    with Cluster(file, "--model", SMOLLM, "--agents", 1, env=ON_THE_CPU) as cluster:
        assert sum(adapter["ready"] for adapter in cluster.state()["adapters"]) == REGISTERED
        # This fills the adapters' memory, so that every later load evicts.
        throughput(cluster, list(itertools.islice(order, 2 * SPREAD_REQUESTS)), "warm-up")
        for size in SPREAD_SIZES:
            spread_against_few(cluster, order, size, SPREAD_ROUNDS)


PARTS = {
    "tokens": lambda folder: tokenizers(folder, own_vocabulary=False),
    "vocabularies": lambda folder: tokenizers(folder, own_vocabulary=True),
    "registered": registered,
    "spread": spread,
}

if __name__ == "__main__":
    print(f"{machine()}\nMedian (lowest to highest), in float32")
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as temporary:
            PARTS[name](Path(temporary))
