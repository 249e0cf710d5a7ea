"""More adapters with trained embeddings than an agent's memory holds, under a cap."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.cluster import Cluster, adapter_yaml, eventually
from support.memory_cap import memory_cap
from support.models import make_adapter, make_tiny_model, random_prompt
from support.reference import Reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MIB = 1024**2
# The embedding and the head then take 32 MiB.
VOCABULARY = 65_536
ADAPTERS = 12


def test_they_are_all_served_within_the_adapters_memory(tmp_path):
    model = make_tiny_model(tmp_path / "model", vocab_size=VOCABULARY)
    tables = {"modules_to_save": ["embed_tokens", "lm_head"], "target_modules": ["v_proj"]}
    folders = {
        f"t{n}": make_adapter(model, tmp_path / f"t{n}", n, **tables) for n in range(ADAPTERS)
    }
    (file := tmp_path / "adapters.yaml").write_text(adapter_yaml("t0", folders["t0"]))
    flags = ["--agents=1", f"--set=slots={ADAPTERS}", "--set=adapters.ramSize=70Mi"]
    prompt = random_prompt(20)

    def first_logprob(name):
        cluster.wait_ready(name)
        reply = cluster.client.completions.create(
            model=name, prompt=prompt, max_tokens=4, temperature=0, logprobs=0
        )
        return reply.choices[0].logprobs.token_logprobs[0]

    with (
        Cluster(file, "--model", model, *flags) as cluster,
        ThreadPoolExecutor(ADAPTERS) as threads,
    ):
        first_logprob("t0")
        agent = psutil.Process(cluster.agents()["default-0"]["pid"])
        # Besides the 70 MiB, two are being read. All twelve would take 384 MiB.
        with memory_cap(lambda: [agent], 200 * MIB):
            file.write_text("---\n".join(adapter_yaml(*each) for each in folders.items()))
            eventually(lambda: len(cluster.state()["adapters"]) == ADAPTERS)
            logprobs = list(threads.map(first_logprob, folders))
    for folder, logprob in zip(folders.values(), logprobs, strict=True):
        expected = Reference(model, folder).logits(prompt, [0]).log_softmax(-1).max()
        assert logprob == pytest.approx(expected.item(), abs=1e-3)
        shutil.rmtree(folder)
