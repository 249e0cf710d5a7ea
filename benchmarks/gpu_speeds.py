"""The engine on a GPU, against the limit that memory sets and against transformers + PEFT."""

import time

import torch

from figures import ratios, report
from gpu_setup import DEVICE, RANK, seconds_on_device

TOKENS_IN, DECODED_TOKENS, MIXED_TOKENS_OUT = 128, 128, 32
COLD_PROMPT = 1024
DISTINCT_ADAPTERS = 16
# PEFT runs the adapters of a mixed batch one by one, in every module: a step can take seconds.
PEER_SECONDS = 60


def decode_alone(setup, driver):
    bandwidth, config = memory_bandwidth(setup.shape.probe_bytes), setup.config
    shapes, layer_bytes = config.projection_shapes.values(), config.layers * setup.dtype.itemsize
    base_bytes = (
        layer_bytes * sum(outputs * inputs for outputs, inputs in shapes)
        + config.vocab_size * config.hidden_size * setup.dtype.itemsize
        + (TOKENS_IN + DECODED_TOKENS // 2) * setup.kv_bytes_per_token
    )
    adapter_bytes = layer_bytes * RANK * sum(map(sum, shapes))
    print(f"Decoding one sequence, with {bandwidth / 1e9:,.0f} GB/s of memory bandwidth")
    cases = (("base model", None, base_bytes), ("one adapter", 0, base_bytes + adapter_bytes))
    for label, slot, bytes_read in cases:
        rates = [decode_rate(setup, driver, [slot]) for _ in range(setup.shape.rounds + 1)][1:]
        report(label, rates, "tok/s")
        report("  of the limit", [100 * rate * bytes_read / bandwidth for rate in rates], "%")


def adapters_against_base(setup, driver):
    count, base, adapted = min(DISTINCT_ADAPTERS, setup.shape.adapters), [], []
    for _ in range(setup.shape.rounds + 1):
        base.append(decode_rate(setup, driver, [None] * count))
        adapted.append(decode_rate(setup, driver, range(count)))
    print(f"Decoding {count} sequences")
    report("base model", base[1:], "tok/s")
    report(f"{count} adapters", adapted[1:], "tok/s")
    report("ratio", ratios(adapted[1:], base[1:]), "x")


def cold_first_token(setup, driver):
    ours, with_load, theirs = [], [], []

    def first_token(prompt, *, load=False):
        if load:
            driver.load(0, setup.adapter(0))
        driver.run(driver.request(prompt, 1, 0))

    def milliseconds(work):
        prompt = setup.prompt(COLD_PROMPT)
        return 1000 * seconds_on_device(lambda: work(prompt))

    for _ in range(setup.shape.rounds + 1):
        ours.append(milliseconds(first_token))
        with_load.append(milliseconds(lambda prompt: first_token(prompt, load=True)))
        theirs.append(milliseconds(lambda prompt: peer_tokens(setup.peer, [prompt], 1)))
    print(f"First token of a cold prompt of {COLD_PROMPT} tokens, on an adapter")
    report("Lorakeet", ours[1:], "ms")
    report("  reading the adapter too", with_load[1:], "ms")
    report("transformers + PEFT", theirs[1:], "ms")
    report("ratio", ratios(theirs[1:], ours[1:]), "x")


def mixed_batch(setup, driver):
    count, ours = setup.shape.adapters, []
    for _ in range(setup.shape.rounds + 1):
        prompts = [setup.prompt(TOKENS_IN) for _ in range(count)]
        requests = [driver.request(p, MIXED_TOKENS_OUT, slot) for slot, p in enumerate(prompts)]
        started = time.perf_counter()
        tokens = tokens_made(driver.run(*requests))
        ours.append(tokens / (time.perf_counter() - started))
        assert tokens == count * MIXED_TOKENS_OUT
    print(f"{count} requests on {count} adapters, {TOKENS_IN} in and {MIXED_TOKENS_OUT} out")
    report("Lorakeet", ours[1:], "tok/s")
    report("  while decoding", [decode_rate(setup, driver, range(count))], "tok/s")
    names = setup.fill_peer()
    peer_tokens(setup.peer, prompts, 2, adapter_names=names)
    started = time.perf_counter()
    tokens = peer_tokens(
        setup.peer, prompts, MIXED_TOKENS_OUT, adapter_names=names, max_time=PEER_SECONDS
    )
    theirs = tokens / (time.perf_counter() - started)
    report("transformers + PEFT", [theirs], "tok/s")
    if tokens < count * MIXED_TOKENS_OUT:
        print(f"    stopped after {PEER_SECONDS} s, at {tokens // count} tokens out")
    report("ratio", [rate / theirs for rate in ours[1:]], "x")


def memory_bandwidth(size):
    """Bytes a second: the best of reading a tensor, and of copying it (read plus written)."""
    source, repeats = torch.ones(size // 4, device=DEVICE), 10
    target = torch.empty_like(source)

    def best_rate(work, moved):
        def repeated():
            for _ in range(repeats):
                work()

        return repeats * moved / min(seconds_on_device(repeated) for _ in range(5))

    return max(best_rate(source.sum, size), best_rate(lambda: target.copy_(source), 2 * size))


def decode_rate(setup, driver, slots):
    """Tokens a second, from when every sequence has its first."""
    requests = [driver.request(setup.prompt(TOKENS_IN), DECODED_TOKENS, slot) for slot in slots]
    results = [driver.submit(request) for request in requests]
    driver.until(lambda: all(result.tokens or result.last for result in results))
    started, before = time.perf_counter(), tokens_made(results)
    driver.until(lambda: all(result.last for result in results))
    seconds = time.perf_counter() - started
    assert tokens_made(results) == len(results) * DECODED_TOKENS, [r.last for r in results]
    return (tokens_made(results) - before) / seconds


def tokens_made(results):
    return sum(len(result.tokens) for result in results)


@torch.inference_mode()
def peer_tokens(peer, prompts, count, **options):
    tokens = torch.tensor(prompts, device=DEVICE)
    replies = peer.generate(
        input_ids=tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=count,
        min_new_tokens=count,
        do_sample=False,
        pad_token_id=0,
        **options,
    )
    return replies.cpu().numel() - tokens.numel()
