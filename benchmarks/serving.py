"""`make bench`: Lorakeet beside its baselines, in one run. docs/benchmarks.md has the method."""

import hashlib
import tempfile
import time
import timeit
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoTokenizer

from figures import machine, ratios, report
from lorakeet_cli.cores import usable_cores
from lorakeet_core.block_keys import block_keys
from support.cluster import Cluster, adapter_yaml
from support.models import SMOLLM, load_base, make_adapter, random_prompt

ROUNDS = 5
ADAPTERS, RANK, REQUESTS, TOKENS_IN, TOKENS_OUT = 8, 16, 16, 256, 64
LONG_PROMPT, KEYED_TOKENS = 1024, 50_000
VOCABULARY = 49_152
NAMES = [f"adapter-{index}" for index in range(ADAPTERS)]


def lorakeet_batch(cluster: Cluster, names: list[str], prompts: list[list[int]]) -> list[str]:
    def ask(name: str, prompt: list[int]) -> str:
        with cluster.stream(name, prompt, TOKENS_OUT) as (pieces, _):
            return "".join(pieces)

    with ThreadPoolExecutor(REQUESTS) as threads:
        return list(threads.map(ask, names, prompts))


@torch.inference_mode()
def peft_batch(model: Any, names: list[str], prompts: list[list[int]]) -> list[list[int]]:
    tokens = torch.tensor(prompts)
    generated = model.generate(
        input_ids=tokens,
        attention_mask=torch.ones_like(tokens),
        adapter_names=names,
        max_new_tokens=TOKENS_OUT,
        do_sample=False,
        eos_token_id=None,
    )
    return generated[:, TOKENS_IN:].tolist()


def mixed_batch(cluster: Cluster, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    peer = PeftModel.from_pretrained(load_base(SMOLLM), folder / NAMES[0], NAMES[0]).eval()
    for name in NAMES[1:]:
        peer.load_adapter(folder / name, name)
    names = NAMES * (REQUESTS // ADAPTERS)
    ours, theirs, equal = [], [], 0
    for round_ in range(ROUNDS + 1):
        # New prompts each round, so that none is cached.
        prompts = [random_prompt(TOKENS_IN, round_ * 100 + n, VOCABULARY) for n in range(REQUESTS)]
        started = time.perf_counter()
        texts = lorakeet_batch(cluster, names, prompts)
        between = time.perf_counter()
        replies = peft_batch(peer, names, prompts)
        if round_:  # The first warms both up.
            ours.append(REQUESTS * TOKENS_OUT / (between - started))
            theirs.append(REQUESTS * TOKENS_OUT / (time.perf_counter() - between))
            expected = tokenizer.batch_decode(replies, skip_special_tokens=True)
            equal += sum(a == b for a, b in zip(texts, expected, strict=True))
    print(f"{REQUESTS} requests over {ADAPTERS} adapters, {TOKENS_IN} in and {TOKENS_OUT} out")
    report("Lorakeet", ours, "tok/s")
    report("transformers + PEFT", theirs, "tok/s")
    report("ratio", ratios(ours, theirs), "x")
    print(f"  {equal} of {ROUNDS * REQUESTS} replies are identical")


def first_token(cluster: Cluster) -> None:
    def seconds(prompt: list[int]) -> float:
        started = time.perf_counter()
        with cluster.stream(NAMES[0], prompt, 1) as (pieces, _):
            next(pieces)
            return time.perf_counter() - started

    prompts = [random_prompt(LONG_PROMPT, 1000 + n, VOCABULARY) for n in range(ROUNDS + 1)]
    _, *pairs = [(seconds(prompt), seconds(prompt)) for prompt in prompts]
    cold, cached = zip(*pairs, strict=True)
    print(f"First token of a {LONG_PROMPT}-token prompt")
    report("cold", cold, "s")
    report("cached", cached, "s")
    report("ratio", ratios(cold, cached), "x")


def plain_chain(tokens: list[int]) -> list[bytes]:
    data, key, keys = array("I", tokens).tobytes(), bytes(32), []
    for start in range(0, len(data) - 63, 64):
        key = hashlib.sha256(key + data[start : start + 64]).digest()
        keys.append(key)
    return keys


def keys() -> None:
    tokens = random_prompt(KEYED_TOKENS, 0, VOCABULARY)
    ours, plain = [], []
    for _ in range(ROUNDS):
        ours.append(timeit.timeit(lambda: block_keys(bytes(32), tokens), number=100) * 10)
        plain.append(timeit.timeit(lambda: plain_chain(tokens), number=100) * 10)
    print(f"Block keys for {KEYED_TOKENS} tokens")
    report("Lorakeet", ours, "ms")
    report("plain SHA-256 chain", plain, "ms")
    report("ratio", ratios(ours, plain), "x")


def main() -> None:
    torch.set_num_threads(usable_cores())
    print(f"{machine()}\nMedian (lowest to highest) of {ROUNDS} rounds, in float32")
    keys()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for seed, name in enumerate(NAMES):
            make_adapter(SMOLLM, folder / name, seed, RANK, strength=0.02)
            (folder / f"{name}.yaml").write_text(adapter_yaml(name, name))
        # The baseline runs on the CPU, so Lorakeet must too.
        arguments = [folder, "--model", SMOLLM, "--agents", 1, "--set", "dtype=float32"]
        with Cluster(*arguments, env={"CUDA_VISIBLE_DEVICES": ""}) as cluster:
            first_token(cluster)
            mixed_batch(cluster, folder)


if __name__ == "__main__":
    main()
