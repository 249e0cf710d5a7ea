"""`make bench-gpu`: the engine and its KV tiers on a GPU. docs/benchmarks.md has the method."""

import argparse
import gc
import sys
import tempfile
import time
from pathlib import Path

import torch

import gpu_speeds
import gpu_tiers
from figures import machine
from gpu_setup import DEVICE, LLAMA_3_8B, TINY, Setup

SPEEDS = {
    "decode": gpu_speeds.decode_alone,
    "adapters": gpu_speeds.adapters_against_base,
    "first-token": gpu_speeds.cold_first_token,
    "mixed": gpu_speeds.mixed_batch,
}
TIERS = {"ram": gpu_tiers.from_ram, "disk": gpu_tiers.from_disk}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=[*SPEEDS, *TIERS], help="default: all")
    parser.add_argument("--kernels", choices=["auto", "torch"], default="auto")
    parser.add_argument("--tiny", action="store_true", help="only to try the script, even on a CPU")
    arguments, started = parser.parse_args(), time.monotonic()
    if DEVICE.type != "cuda" and not arguments.tiny:
        sys.exit("torch sees no CUDA device")
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "No GPU"
    print(f"{device}; {machine()}", flush=True)
    parts = arguments.part or [*SPEEDS, *TIERS]
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(TINY if arguments.tiny else LLAMA_3_8B, Path(folder), arguments.kernels)
        print(f"Random weights, {setup.shape.name}, {setup.dtype}. Median (lowest to highest)")
        if speeds := [measure for part, measure in SPEEDS.items() if part in parts]:
            measure_speeds(setup, speeds)
        for measure in [measure for part, measure in TIERS.items() if part in parts]:
            gc.collect()  # The last engine's weights make room.
            measure(setup)
    print(f"That took {time.monotonic() - started:.0f} s")


def measure_speeds(setup, measures):
    with setup.engine(slots=setup.shape.adapters) as driver:
        for slot in range(setup.shape.adapters):
            driver.load(slot, setup.adapter(slot))
        for measure in measures:
            measure(setup, driver)


if __name__ == "__main__":
    main()
