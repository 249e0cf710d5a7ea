"""The engine's speed against that of transformers + PEFT."""

import copy
import functools
import time

import torch
from peft.tuners.lora import LoraLayer

from figures import ratios, report
from gpu_check.limits import DEVICE, report_against, seconds_on_device
from gpu_check.speeds import SHORT_PROMPT, after_warming, batch_rates, prefill_seconds, tokens_made

MIXED_TOKENS_OUT = 32
# PEFT runs the adapters of a mixed batch one by one, in every module: a step can take seconds.
PEER_SECONDS = 60


def cold_first_token(setup, driver):
    tokens = setup.shape.context
    ours = prefill_seconds(setup, driver, tokens)
    peer = peer_of(setup)

    def peer_seconds():
        prompt = setup.prompt(tokens)
        return seconds_on_device(lambda: peer_tokens(peer, [prompt], 1))

    theirs = after_warming(setup, peer_seconds)
    print(f"First token of a cold prompt of {tokens} tokens, on an adapter")
    report("Lorakeet", [1000 * each for each in ours], "ms")
    report("transformers + PEFT", [1000 * each for each in theirs], "ms")
    report("ratio", ratios(theirs, ours), "x")


@torch.inference_mode()
def decode_batch(setup, driver):
    shape = setup.shape
    ours = batch_rates(setup, driver)
    peer = peer_of(setup)
    names = adapter_names(setup)
    prompts = torch.tensor([setup.prompt(shape.context) for _ in names], device=DEVICE)
    # Only its decoding is timed, so one adapter may fill its cache.
    cache = None
    for piece in prompts.split(SHORT_PROMPT, dim=1):  # All at once, it would not fit the card.
        cache = peer(input_ids=piece, past_key_values=cache, logits_to_keep=1).past_key_values

    def step():
        peer(input_ids=prompts[:, -1:], past_key_values=cache, adapter_names=names).logits.argmax(
            -1
        )

    theirs = after_warming(setup, lambda: len(names) / seconds_on_device(step))
    print(f"Decoding {len(names)} sequences on as many adapters, at {shape.context} tokens")
    report("Lorakeet", ours, "tok/s")
    report("transformers + PEFT", theirs, "tok/s")
    report_against("ratio", ratios(ours, theirs), "x", least=10)


def mixed_batch(setup, driver):
    count = setup.shape.adapters

    def our_rate():
        prompts = [setup.prompt(SHORT_PROMPT) for _ in range(count)]
        requests = [driver.request(p, MIXED_TOKENS_OUT, slot) for slot, p in enumerate(prompts)]
        started = time.perf_counter()
        assert tokens_made(driver.run(*requests)) == count * MIXED_TOKENS_OUT
        return count * MIXED_TOKENS_OUT / (time.perf_counter() - started)

    ours = after_warming(setup, our_rate)
    print(f"{count} requests on {count} adapters, {SHORT_PROMPT} in and {MIXED_TOKENS_OUT} out")
    report("Lorakeet", ours, "tok/s")
    peer = peer_of(setup)
    names = adapter_names(setup)
    prompts = [setup.prompt(SHORT_PROMPT) for _ in names]
    peer_tokens(peer, prompts, 2, adapter_names=names)
    started = time.perf_counter()
    tokens = peer_tokens(
        peer, prompts, MIXED_TOKENS_OUT, adapter_names=names, max_time=PEER_SECONDS
    )
    theirs = tokens / (time.perf_counter() - started)
    report("transformers + PEFT", [theirs], "tok/s")
    if tokens < count * MIXED_TOKENS_OUT:
        print(f"    stopped after {PEER_SECONDS} s, at {tokens // count} tokens out")
    report("ratio", [rate / theirs for rate in ours], "x")


@functools.cache
def peer_of(setup):
    """Its adapters are in the model's precision, which is faster than its default of float32."""
    return setup.peft(setup.dtype, autocast_adapter_dtype=False)


@functools.cache
def adapter_names(setup):
    """Gives the peer as many adapters as the engine has, each with its own copy of the weights."""
    peer = peer_of(setup)
    names = ["default", *(f"adapter-{index}" for index in range(1, setup.shape.adapters))]
    # add_adapter walks every module of every earlier adapter, which would take minutes.
    layers = [module for module in peer.modules() if isinstance(module, LoraLayer)]
    fields = [part for layer in layers for part in (*vars(layer).values(), *layer.children())]
    for by_name in (peer.peft_config, *fields):
        if isinstance(by_name, dict | torch.nn.ModuleDict) and "default" in by_name:
            by_name.update({name: copy.deepcopy(by_name["default"]) for name in names[1:]})
    return names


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
