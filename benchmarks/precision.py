"""What each `dtype` and the plain torch path gain or cost, in error and in speed.

Four passages of Python's manual run at once on an example adapter, inside the engine, with 256
tokens in and 64 out. Each logit is compared with that of transformers + PEFT in float32 on the
same tokens.
"""

import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

import torch

from figures import report
from lorakeet_cli.host import usable_cores
from support.engines import Driver, run_engine
from support.reference import Reference
from workload import TOKENS_IN, TOKENS_OUT

ADAPTER = Path(__file__).parents[1] / "examples/lorakeet_examples/pirate"
WAYS = {
    "float32": {},
    "float32, plain torch": {"kernels": "torch"},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
}
SEQUENCES = 4


def measure(model: Path, rounds: int) -> None:
    reference = Reference(model, ADAPTER)
    text = reference.tokenizer.backend_tokenizer.encode("".join(topics.values())).ids
    starts = iter(range(0, len(text), 4 * TOKENS_IN))
    speeds = defaultdict(list)
    logits = defaultdict(list)
    with ExitStack() as stack:
        drivers = {
            way: stack.enter_context(
                run_engine(model, kv_bytes=2**26, threads=usable_cores(), **how)
            )
            for way, how in WAYS.items()
        }
        for driver in drivers.values():
            driver.load(0, ADAPTER)
        for _ in range(rounds):
            prompts = [text[(at := next(starts)) : at + TOKENS_IN] for _ in range(SEQUENCES)]
            for way, driver in drivers.items():
                speed, results = _timed(driver, prompts)
                speeds[way].append(speed)
                logits[way] += [
                    (torch.stack(r.logits), reference.logits(r.prompt, r.tokens)) for r in results
                ]
    print(f"{SEQUENCES} passages of Python's manual, {TOKENS_IN} in and {TOKENS_OUT} out")
    for way in WAYS:
        report(way, speeds[way], "tok/s")
        own, expected = map(torch.cat, zip(*logits[way], strict=True))
        errors = (own - expected).abs()
        agrees = own.argmax(-1) == expected.argmax(-1)
        print(
            f"    logits are off by {errors.mean():.2g} on average and {errors.max():.2g} at most; "
            f"{agrees.sum()} of {len(agrees)} tokens are the reference's choice"
        )


def _timed(driver: Driver, prompts: list[list[int]]) -> tuple[float, list]:
    started = time.perf_counter()
    results = driver.run(*(driver.request(prompt, TOKENS_OUT, 0) for prompt in prompts))
    return len(prompts) * TOKENS_OUT / (time.perf_counter() - started), results
