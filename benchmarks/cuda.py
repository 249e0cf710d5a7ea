"""`make bench-cuda`: the engine and its KV tiers on a GPU. docs/benchmarks.md has the method."""

import sys
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from figures import machine, ratios, report
from lorakeet_node_agent.engine.torch_engine import TorchEngine, TorchOptions
from lorakeet_node_agent.kv.options import DiskOptions, RamOptions, TierOptions
from restoring import disk_bandwidth, empty_the_device, seconds_to_first_token, seconds_to_restore
from support.engines import Driver
from support.models import ALL_PROJECTIONS, random_prompt

ROUNDS = 5
ADAPTERS, RANK, REQUESTS, TOKENS_IN, TOKENS_OUT = 8, 16, 16, 256, 64
LONG_PROMPT = 16_384
GIB = 1024**3
LLAMA_3_8B = LlamaConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=32_768,
)
NAMES = [f"adapter-{index}" for index in range(ADAPTERS)]


def prompt_of(length, seed):
    return random_prompt(length, seed, LLAMA_3_8B.vocab_size)


def make_peer(folder):
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LLAMA_3_8B, dtype=torch.bfloat16)
        model.save_pretrained(folder / "model")
        config = LoraConfig(r=RANK, target_modules=ALL_PROJECTIONS, task_type="CAUSAL_LM")
        peer = get_peft_model(model, config, NAMES[0])
        for name in NAMES[1:]:
            peer.add_adapter(name, config)
    for name, weight in peer.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.01)
    peer.to(torch.bfloat16).eval().save_pretrained(folder)
    return peer


def engine(folder, tiers):
    options = TorchOptions(4 * GIB, ADAPTERS, RANK, tiers=tiers)
    return Driver(TorchEngine(folder / "model", options)).running(recording=False)


@torch.inference_mode()
def mixed_batch(driver, peer):
    ours, theirs, slots = [], [], [index % ADAPTERS for index in range(REQUESTS)]
    for round_ in range(3 + 1):
        prompts = [prompt_of(TOKENS_IN, round_ * 100 + n) for n in range(REQUESTS)]
        started = time.perf_counter()
        driver.run(*(driver.request(p, TOKENS_OUT, s) for p, s in zip(prompts, slots, strict=True)))
        between = time.perf_counter()
        peer.generate(
            input_ids=(tokens := torch.tensor(prompts, device="cuda")),
            attention_mask=torch.ones_like(tokens),
            adapter_names=[NAMES[slot] for slot in slots],
            max_new_tokens=TOKENS_OUT,
            do_sample=False,
            eos_token_id=None,
        ).tolist()
        if round_:
            ours.append(REQUESTS * TOKENS_OUT / (between - started))
            theirs.append(REQUESTS * TOKENS_OUT / (time.perf_counter() - between))
    print(f"{REQUESTS} requests over {ADAPTERS} adapters, {TOKENS_IN} in and {TOKENS_OUT} out")
    report("Lorakeet", ours, "tok/s")
    report("transformers + PEFT", theirs, "tok/s")
    report("ratio", ratios(ours, theirs), "x")


def first_token(driver, tier):
    cold, restored = [], []
    for round_ in range(ROUNDS + 1):
        prompt = prompt_of(LONG_PROMPT + 1, round_)
        cold.append(seconds_to_first_token(driver, prompt)[0])
        _, hit = seconds_to_first_token(driver, prompt)
        empty_the_device(driver)
        seconds, result = seconds_to_first_token(driver, prompt)
        assert (result.cached, result.tokens) == (LONG_PROMPT, hit.tokens)
        restored.append(seconds)
        empty_the_device(driver)
    print(f"First token after {LONG_PROMPT} tokens")
    report("cold", cold[1:], "s")
    report(f"from {tier}", restored[1:], "s")
    report("ratio", ratios(cold[1:], restored[1:]), "x")
    return prompt


def ram_bandwidth(driver, prompt):
    ours, raw = [], []
    host = torch.ones(2 * GIB, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    for _ in range(ROUNDS):
        empty_the_device(driver)
        seconds, size = seconds_to_restore(driver, prompt, "ram")
        ours.append(size / seconds / 1e9)
        started = time.perf_counter()
        device.copy_(host)
        raw.append(host.nbytes / (time.perf_counter() - started) / 1e9)
    print(f"Restoring {LONG_PROMPT} tokens, {size / 1e6:.0f} MB, from RAM")
    report("Lorakeet", ours, "GB/s")
    report("one pinned copy", raw, "GB/s")
    report("ratio", ratios(ours, raw), "x")


def main():
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device")
    print(f"{torch.cuda.get_device_name()}; {machine()}\nMedian (lowest to highest), in bfloat16")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        peer = make_peer(folder)
        with engine(folder, TierOptions(RamOptions(8 * GIB), always_restore=True)) as driver:
            ram_bandwidth(driver, first_token(driver, "RAM"))
            for slot, name in enumerate(NAMES):
                driver.load(slot, folder / name)
            mixed_batch(driver, peer)
        # Room for one prompt, and a queue that holds one: the device is emptied all at once here.
        disk = DiskOptions("fast", folder / "kv", 2 * GIB + 2**20)
        tiers = TierOptions(disks=(disk,), always_restore=True, queue_bytes=2 * GIB)
        with engine(folder, tiers) as driver:
            disk_bandwidth(driver, first_token(driver, "disk"), disk.folder, ROUNDS)


if __name__ == "__main__":
    main()
