"""One process's share of the benchmarks. docs/reference/benchmarks.md has the method."""

import argparse
import gc
from pathlib import Path

import torch
import transformers

from figures import machine
from gpu_check import accuracy, against_peft, serving, speeds, tiers, zipf
from gpu_check.limits import DEVICE
from gpu_check.setup import LLAMA_3_8B, TINY, Setup
from lorakeet_node_agent.engines.native.device import device_name

ON_ONE_ENGINE = {
    "decode": speeds.decode_alone,
    "adapters": speeds.adapters_against_base,
    "batch": speeds.decode_batch,
    "sampling": speeds.sampling_against_greedy,
    "loading": speeds.decode_while_loading,
    "prefill": speeds.prefill,
    "profile": speeds.write_profile,
    "first-token": against_peft.cold_first_token,
    "batch-peft": against_peft.decode_batch,
    "mixed": against_peft.mixed_batch,
}
ON_THEIR_OWN = {
    "serving": serving.through_the_router,
    "zipf": zipf.against_eight_slots,
    "ram": tiers.from_ram,
    "disk": tiers.from_disk,
    "accuracy": accuracy.against_float32,
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="+", choices=[*ON_ONE_ENGINE, *ON_THEIR_OWN])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--kernels", required=True)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"On {device_name(DEVICE)}; {machine()}")
    shape = TINY if options.tiny else LLAMA_3_8B
    setup = Setup(shape, options.scratch, options.out, options.kernels)
    print(f"Random weights in the shape of {shape.name}, {setup.dtype}. Median (lowest to highest)")
    if measures := [ON_ONE_ENGINE[part] for part in options.parts if part in ON_ONE_ENGINE]:
        tokens = max(shape.adapters * (shape.context + 2 * shape.reply), 2 * shape.long_prompt)
        with setup.engine(tokens, adapters=shape.adapters) as driver:
            for measure in measures:
                measure(setup, driver)
    for measure in [ON_THEIR_OWN[part] for part in options.parts if part in ON_THEIR_OWN]:
        measure(setup)
        # Its engine's weights make room for the next one's.
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
