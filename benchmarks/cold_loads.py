"""`make bench-loads`: what it takes to bring an adapter from an agent's store into a slot.

The adapters are of rank 16, on all seven projections, and their files are in the page cache. The
baseline reads the weights file into new memory, and copies it once into the pool's `dtype`. A first
load has the digest and every check. A later one is of a revision that the process has checked
before. The three take turns, on one thread, with an idle engine and the C++ kernels.

One random layer stands for each of Llama-3-8B's 32, so that the model fits a small machine.
"""

import asyncio
import copy
import gc
import tempfile
import time
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

from figures import machine, ratios, report
from gpu_check import random_files
from gpu_check.setup import LLAMA_3_8B
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import KnownRevision
from lorakeet_core.protocol.digests import adapter_weights, revision_digest
from lorakeet_node_agent.adapters.crash_log import CrashLog
from lorakeet_node_agent.adapters.host_cache import HostCache
from lorakeet_node_agent.adapters.loader import AdapterLoader
from lorakeet_node_agent.adapters.store import Need, RevisionStore
from lorakeet_node_agent.engines.native.engine import NativeEngine
from lorakeet_node_agent.engines.native.host_memory import HugePages
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.model.config import read_model_config
from support.models import SMOLLM

ROUNDS = 5


def start_engine(model, dtype):
    return NativeEngine(model, NativeOptions(2**24, None, random_files.RANK, 256, dtype=dtype))


def smollm(scratch):
    folder = snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])
    return start_engine(Path(folder), "float32")


def llama(scratch):
    config = copy.deepcopy(LLAMA_3_8B.model)
    layers = config.num_hidden_layers
    config.update({"num_hidden_layers": 1, "vocab_size": 512})
    engine = start_engine(random_files.model(scratch, config), "bfloat16")
    config.update({"num_hidden_layers": layers})
    config.save_pretrained(scratch)
    model = engine.runner.model
    model.config = read_model_config(scratch)
    model.layers *= layers
    return engine


def read_and_copy(file, file_dtype, dtype):
    count = file.stat().st_size // file_dtype.itemsize
    saved = HugePages(count * file_dtype.itemsize)
    with file.open("rb", buffering=0) as opened:
        opened.readinto(saved.view)
    HugePages(count * dtype.itemsize).bytes.view(dtype).copy_(saved.bytes.view(file_dtype))


async def measure(engine, root, file_dtype, use_dora):
    model = engine.runner.model
    store = RevisionStore(root, 2**32)
    with store.draft(Need.SERVED) as draft:
        random_files.write_adapter(draft.folder, model.config, 0, file_dtype, use_dora)
        digest = revision_digest(draft.folder)
        store.publish(draft, digest)
    file = adapter_weights(store.path(digest))
    revision = KnownRevision(RevisionId("default/a", digest), uri="")
    times = {"read and copy": [], "first load": [], "later load": []}
    for _ in range(ROUNDS + 1):
        # A new store and loader know nothing of the files, as after a restart.
        parts = (RevisionStore(root, 2**32), HostCache(0), None, CrashLog(root))
        loader = AdapterLoader(engine, *parts, on_change=lambda: None)
        for label, values in times.items():
            started = time.perf_counter()
            if label == "read and copy":
                read_and_copy(file, file_dtype, model.dtype)
            else:
                await engine.load_adapter(0, await loader.get(revision, in_demand=True))
            values.append(1000 * (time.perf_counter() - started))
    kind = "DoRA" if use_dora else "LoRA"
    print(f" {kind}, {file.stat().st_size / 1e6:.0f} MB of {file_dtype}, run in {model.dtype}")
    for label, values in times.items():
        report(label, values[1:], "ms")
    report("later, against the copy", ratios(times["later load"], times["read and copy"])[1:], "x")
    store.remove(digest)


def main():
    transformers.logging.disable_progress_bar()
    print(f"{machine()}\nMedian (lowest to highest)")
    for name, start in {"SmolLM2-135M": smollm, "The shapes of Llama-3-8B": llama}.items():
        with tempfile.TemporaryDirectory() as scratch:
            engine = start(Path(scratch))
            torch.set_num_threads(1)
            gc.freeze()  # As an agent does.
            print(name)
            for use_dora in (False, True):
                for file_dtype in (torch.float32, torch.bfloat16):
                    asyncio.run(measure(engine, Path(scratch, "store"), file_dtype, use_dora))
            engine.stop()


if __name__ == "__main__":
    main()
