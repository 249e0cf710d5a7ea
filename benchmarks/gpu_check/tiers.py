"""A long prompt's way back to a GPU, from RAM and from disk."""

import tempfile
from pathlib import Path

import torch

from figures import ratios, report
from gpu_check.limits import DEVICE, report_against, seconds_on_device
from lorakeet_node_agent.kv.options import DiskOptions, RamOptions, TierOptions
from restoring import disk_bandwidth, empty_the_device, seconds_to_first_token, seconds_to_restore


def from_ram(setup):
    tiers = TierOptions(RamOptions(4 * prompt_bytes(setup)), always_restore=True)
    with setup.engine(2 * setup.shape.long_prompt, tiers=tiers) as driver:
        prompt, speedups = first_token(setup, driver, "RAM")
        report_against("ratio", speedups, "x", least=8)
        ram_bandwidth(setup, driver, prompt)


def from_disk(setup):
    # Room for one prompt, and a queue that holds one: the device is emptied all at once here.
    size = prompt_bytes(setup)
    with tempfile.TemporaryDirectory(dir=setup.model.parent) as folder:
        disk = DiskOptions("fast", Path(folder), size + min(2**20, size // 4))
        tiers = TierOptions(disks=(disk,), always_restore=True, queue_bytes=size)
        with setup.engine(2 * setup.shape.long_prompt, tiers=tiers) as driver:
            prompt, speedups = first_token(setup, driver, "disk")
            report("ratio", speedups, "x")
            disk_bandwidth(driver, prompt, disk.folder, setup.shape.rounds)


def prompt_bytes(setup):
    return setup.shape.long_prompt * setup.kv_bytes_per_token


def first_token(setup, driver, tier):
    length = setup.shape.long_prompt
    cold = []
    restored = []
    for _ in range(setup.shape.rounds + 1):
        prompt = setup.prompt(length + 1)
        cold.append(seconds_to_first_token(driver, prompt)[0])
        _, hit = seconds_to_first_token(driver, prompt)
        empty_the_device(driver)
        seconds, result = seconds_to_first_token(driver, prompt)
        assert (result.cached, result.tokens) == (length, hit.tokens)
        restored.append(seconds)
        empty_the_device(driver)
    print(f"First token after {length} tokens")
    report("cold", cold[1:], "s")
    report(f"from {tier}", restored[1:], "s")
    return prompt, ratios(cold[1:], restored[1:])


def ram_bandwidth(setup, driver, prompt):
    ours = []
    raw = []
    host = torch.ones(prompt_bytes(setup), dtype=torch.uint8, pin_memory=DEVICE.type == "cuda")
    device = host.to(DEVICE, copy=True)
    for _ in range(setup.shape.rounds):
        empty_the_device(driver)
        seconds, size = seconds_to_restore(driver, prompt, "ram")
        ours.append(size / seconds / 1e9)
        raw.append(host.nbytes / seconds_on_device(lambda: device.copy_(host)) / 1e9)
    print(f"Restoring {len(prompt) - 1} tokens, {size / 1e6:.0f} MB, from RAM")
    report("Lorakeet", ours, "GB/s")
    report("one pinned copy", raw, "GB/s")
    report_against("ratio", ratios(ours, raw), "x", least=0.7)
