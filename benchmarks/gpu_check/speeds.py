"""The engine against the limits that the device's bandwidth and matrix rate set."""

import asyncio
import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from figures import ratios, report
from gpu_check.limits import report_against, seconds_on_device
from gpu_check.random_files import RANK
from lorakeet_core.protocol.generate import LogitsParams

SHORT_PROMPT = 128
DISTINCT_ADAPTERS = 16
SAMPLINGS = {
    "temperature": {},
    "top-p": {"top_p": 0.9},
    "penalties and logprobs": {
        "logits_params": LogitsParams(repetition_penalty=1.1, frequency_penalty=0.5, logprobs=5)
    },
}


def decode_alone(setup, driver):
    context = SHORT_PROMPT + setup.shape.reply // 2
    print("Decoding one sequence")
    rates = decode_rates(setup, driver, [None], SHORT_PROMPT)
    report("base model", rates, "tok/s")
    report("  of the limit", of_the_bandwidth(setup, rates, [None], context), "%")
    rates = decode_rates(setup, driver, [0], SHORT_PROMPT)
    report("one adapter", rates, "tok/s")
    report_against("  of the limit", of_the_bandwidth(setup, rates, [0], context), "%", least=80)


def adapters_against_base(setup, driver):
    count = min(DISTINCT_ADAPTERS, setup.shape.adapters)
    base = decode_rates(setup, driver, [None] * count, SHORT_PROMPT)
    adapted = decode_rates(setup, driver, range(count), SHORT_PROMPT)
    print(f"Decoding {count} sequences")
    report("base model", base, "tok/s")
    report(f"{count} adapters", adapted, "tok/s")
    report("ratio", ratios(adapted, base), "x")


def decode_batch(setup, driver):
    shape = setup.shape
    slots = range(shape.adapters)
    rates = batch_rates(setup, driver)
    print(f"Decoding {len(slots)} sequences on as many adapters, at {shape.context} tokens")
    report("Lorakeet", rates, "tok/s")
    shares = of_the_bandwidth(setup, rates, slots, shape.context)
    report_against("  of the limit", shares, "%", least=65)


def sampling_against_greedy(setup, driver):
    slots = range(setup.shape.adapters)
    greedy = decode_rates(setup, driver, slots, SHORT_PROMPT)
    print(f"Decoding {len(slots)} sequences, against greedy")
    for label, settings in SAMPLINGS.items():
        rates = decode_rates(setup, driver, slots, SHORT_PROMPT, temperature=0.7, **settings)
        report(label, ratios(rates, greedy), "x")


def decode_while_loading(setup, driver):
    """Each load reads an adapter anew, so it pins memory, and unpins that of the last."""
    *slots, spare = range(min(DISTINCT_ADAPTERS, setup.shape.adapters))
    quiet = decode_rates(setup, driver, slots, SHORT_PROMPT)
    stop = threading.Event()

    def keep_loading():
        while not stop.is_set():
            driver.load(spare, setup.adapter(spare))

    with ThreadPoolExecutor(1) as loader:
        loading = loader.submit(keep_loading)
        try:
            disturbed = decode_rates(setup, driver, slots, SHORT_PROMPT)
        finally:
            stop.set()
        loading.result()
    print(f"Decoding {len(slots)} sequences while cold adapters load")
    report("against quiet", ratios(disturbed, quiet), "x")


def prefill(setup, driver):
    config = setup.config
    tokens = setup.shape.prefill
    products = 2 * tokens * (layer_weights(config) + adapter_weights(config))
    # Each token attends to half of the prompt, on average.
    attention = 4 * config.layers * config.heads * config.head_size * tokens**2 / 2
    least_seconds = (products + attention) / setup.limits.flops
    seconds = prefill_seconds(setup, driver, tokens)
    print(f"A cold prompt of {tokens} tokens, on an adapter")
    report("first token", [1000 * each for each in seconds], "ms")
    shares = [100 * least_seconds / each for each in seconds]
    report_against("  of the matrix rate", shares, "%", least=60)


def write_profile(setup, driver):
    """The keys of `lorakeet simulate --profile` that depend on the GPU."""
    shape = setup.shape
    count = shape.adapters
    alone = 1 / statistics.median(decode_rates(setup, driver, [0], SHORT_PROMPT))
    short_step = count / statistics.median(decode_rates(setup, driver, range(count), SHORT_PROMPT))
    long_step = count / statistics.median(batch_rates(setup, driver))
    short_context = SHORT_PROMPT + shape.reply // 2
    context_token = (long_step - short_step) / (count * (shape.context - short_context))
    # A prompt of n tokens takes n * prefillToken + n * n / 2 * prefillPair.
    short_each = statistics.median(prefill_seconds(setup, driver, shape.prefill)) / shape.prefill
    long_prompt = shape.long_prompt
    long_each = statistics.median(prefill_seconds(setup, driver, long_prompt)) / long_prompt
    pair = 2 * (long_each - short_each) / (long_prompt - shape.prefill)
    started = time.perf_counter()
    adapter = asyncio.run(driver.engine.read_adapter(setup.adapter(0)))
    read = time.perf_counter() - started
    copies = after_warming(
        setup,
        lambda: seconds_on_device(lambda: asyncio.run(driver.engine.load_adapter(0, adapter))),
    )
    profile = {
        "step": alone,
        "decodeToken": max((short_step - alone) / (count - 1) - short_context * context_token, 0),
        "contextToken": max(context_token, 0),
        "prefillToken": short_each - pair * shape.prefill / 2,
        "prefillPair": max(pair, 0),
        "stepTokens": driver.engine.info.step_tokens,
        "kvTokenBytes": setup.kv_bytes_per_token,
        "adapterBytes": adapter.nbytes,
        "adapterRead": read,
        "adapterCopy": statistics.median(copies),
    }
    (setup.out / "profile.json").write_text(json.dumps(profile, indent=2))
    print("The simulator's profile:", json.dumps(profile))


def batch_rates(setup, driver):
    """The context has the shape's length halfway through the replies."""
    shape = setup.shape
    return decode_rates(setup, driver, range(shape.adapters), shape.context - shape.reply // 2)


def decode_rates(setup, driver, slots, prompt_tokens, **sampling):
    """Tokens a second while every sequence is decoding, in each round."""

    def measure():
        prompts = [setup.prompt(prompt_tokens) for _ in slots]
        pairs = zip(prompts, slots, strict=True)
        requests = [driver.request(p, setup.shape.reply, slot, **sampling) for p, slot in pairs]
        results = [driver.submit(request) for request in requests]
        driver.until(lambda: all(result.tokens or result.last for result in results))
        started = time.perf_counter()
        before = tokens_made(results)
        driver.until(lambda: any(result.last for result in results))
        rate = (tokens_made(results) - before) / (time.perf_counter() - started)
        driver.until(lambda: all(result.last for result in results))
        assert tokens_made(results) == len(slots) * setup.shape.reply, [r.last for r in results]
        return rate

    return after_warming(setup, measure)


def prefill_seconds(setup, driver, tokens):
    def measure():
        request = driver.request(setup.prompt(tokens), 1, 0)
        started = time.perf_counter()
        (result,) = driver.run(request)
        assert result.tokens and not result.cached, result.last
        return time.perf_counter() - started

    return after_warming(setup, measure)


def after_warming(setup, measure):
    return [measure() for _ in range(setup.shape.rounds + 1)][1:]


def of_the_bandwidth(setup, rates, slots, context):
    """A step must read the base weights once, each adapter once, and every sequence's KV."""
    config = setup.config
    weights = layer_weights(config) + config.vocab_size * config.hidden_size
    weights += len(set(slots) - {None}) * adapter_weights(config)
    step_bytes = weights * setup.dtype.itemsize + len(slots) * context * setup.kv_bytes_per_token
    most = len(slots) * setup.limits.bandwidth / step_bytes
    return [100 * rate / most for rate in rates]


def layer_weights(config):
    shapes = config.projection_shapes.values()
    return config.layers * sum(outputs * inputs for outputs, inputs in shapes)


def adapter_weights(config):
    return config.layers * RANK * sum(map(sum, config.projection_shapes.values()))


def tokens_made(results):
    return sum(len(result.tokens) for result in results)
