"""The C++ kernels against the reference, for each instruction set, and the fallback from them."""

import asyncio
import platform
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.engines.native.checkpoint import Checkpoint
from lorakeet_node_agent.engines.native.kernels import select
from lorakeet_node_agent.engines.native.kernels.base import REFERENCE
from lorakeet_node_agent.engines.native.kernels.cpu import build
from lorakeet_node_agent.engines.native.kernels.self_check import random_runner
from lorakeet_node_agent.engines.native.layers import row_order
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.engines.native.sampler import sample
from lorakeet_node_agent.engines.native.scheduler import Chunk, Sequence, blocks_for
from lorakeet_node_agent.model.config import read_model_config
from support.engines import run_engine
from support.models import make_adapter, make_tiny_model, random_prompt

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the engine takes the GPU")

CPU = torch.device("cpu")
BLOCKS = 400
FLAGS = {"native": "-march=native"}
if platform.machine() == "x86_64":
    FLAGS["SSE2"] = "-march=x86-64"
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        FLAGS["AVX2"] = "-march=haswell"


@pytest.fixture(scope="module")
def narrow_model(tmp_path_factory):
    """A model with SmolLM2's head size, tied embeddings and bfloat16 files."""
    shape = {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1}
    folder = tmp_path_factory.mktemp("narrow")
    return make_tiny_model(folder, dtype=torch.bfloat16, tie_word_embeddings=True, **shape)


def compiled(model, threads=1):
    options = NativeOptions(None, 2, 16, threads=threads)
    checkpoint = Checkpoint(model, torch.float32, CPU)
    return select.choose_kernels(read_model_config(model), checkpoint, options)


def random_step(rng):
    free = rng.sample(range(BLOCKS), BLOCKS)
    chunks = []
    for _ in range(rng.choice([1, 2, 5, 19])):
        start = rng.choice([0, 15, 16, rng.randrange(180)])
        end = start + rng.choice([1, 1, 1, 2, 7, rng.randrange(1, 140)])
        tokens = [0] * (end + (rng.random() < 0.2))
        sequence = Sequence(
            EngineRequest("", tokens, SamplingParams(1), b"", rng.choice([None, 0, 1, 2]))
        )
        sequence.blocks.extend(free.pop() for _ in range(blocks_for(end)))
        chunks.append(Chunk(sequence, start, end))
    return sorted(chunks, key=row_order)


@pytest.mark.parametrize("flags", FLAGS.values(), ids=FLAGS)
@torch.inference_mode()
def test_any_step_of_any_shape_equals_the_reference(narrow_model, monkeypatch, flags):
    monkeypatch.setenv("LORAKEET_CXXFLAGS", flags)
    rng = random.Random(0)
    torch.manual_seed(0)
    for threads in (1, 2, 3, 7):
        kernels = compiled(narrow_model, threads)
        assert kernels.name == "c++" and kernels.sample is not sample
        kv_heads = rng.randint(1, 3)
        config = replace(
            read_model_config(narrow_model),
            vocab_size=rng.randint(1, 300),
            hidden_size=16 * rng.randint(1, 12),
            intermediate_size=16 * rng.randint(1, 30),
            heads=3 * kv_heads,
            kv_heads=kv_heads,
            biased=frozenset(rng.sample(["qkv", "out", "gate_up", "down"], 2)),
            has_head_norms=threads % 3 == 1,
            windows=tuple(rng.sample([None, rng.randint(1, 90)], 2)),
        )
        place = (config, rng.choice([1, 6, 33]), torch.float32, CPU, BLOCKS)
        reference = random_runner(REFERENCE, *place)
        tested = random_runner(kernels, *place)
        for _ in range(8):
            chunks = random_step(rng)
            reference.blocks.fill_(torch.nan)
            for chunk in chunks:
                for index, block in enumerate(chunk.sequence.blocks):
                    reference.blocks[block, :, :, : max(chunk.start - 16 * index, 0)].normal_()
            tested.blocks.copy_(reference.blocks)
            reference.blocks.nan_to_num_(0.0)
            tokens = torch.randint(config.vocab_size, [sum(chunk.size for chunk in chunks)])
            torch.testing.assert_close(
                tested.forward(tokens, chunks), reference.forward(tokens, chunks), atol=1e-4, rtol=0
            )
            # So nothing else was written, and nothing unwritten was read.
            torch.testing.assert_close(
                tested.blocks.nan_to_num(0.0), reference.blocks, atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("flags", FLAGS.values(), ids=FLAGS)
def test_any_draw_gives_the_torch_samplers_token(narrow_model, monkeypatch, flags):
    monkeypatch.setenv("LORAKEET_CXXFLAGS", flags)
    own = compiled(narrow_model, 2).sample
    rng = random.Random(0)
    generator = torch.Generator()
    for width in (1, 5, 32, 625, 5000):
        logits = torch.randn((200, width + 3), generator=generator)[:, :width] * 3
        logits[::3] = logits[::3].round()  # Ties.
        for row, value in enumerate((torch.nan, torch.inf, -torch.inf, -3e38, 3e38) * 4):
            logits[row, rng.randrange(width)] = value
        logits[20] = -torch.inf
        choices = ([0, 1e-4, 0.7, 1, 2], [1, 1, 0, 0.37, 0.93], [0, 0, -1, 1, 4, 50, 10**6])
        draws = [
            (SamplingParams(1, *map(rng.choice, choices), rng.getrandbits(63)), rng.randrange(999))
            for _ in logits
        ]
        assert own(logits, draws).tolist() == sample(logits, draws).tolist()


def test_weights_and_adapters_are_held_once_and_as_they_ship(narrow_model, tmp_path):
    with run_engine(narrow_model) as driver:
        model = driver.engine.runner.model
        engine = driver.engine
        assert model._embedding is model.head and model.dtype == torch.float32
        matrices = [model.head, *(m for layer in model.layers for m in layer.values())]
        held = sum(matrix.panels.nbytes for matrix in matrices)
        assert held < (narrow_model / "model.safetensors").stat().st_size
        adapter = asyncio.run(engine.read_adapter(make_adapter(narrow_model, tmp_path, 0)))
        asyncio.run(engine.load_adapter(0, adapter))
        in_slot = engine.runner.slots.adapter_in(0).description.shrink[0]
        assert in_slot == adapter.shrink["self_attn.q_proj"].data_ptr()


def assert_falls_back(tiny_model, references, caplog, cause):
    with run_engine(tiny_model) as driver:
        assert driver.engine.kernels == "torch"
        driver.run(driver.request(random_prompt(20), 4))[0].assert_matches(references[None])
    (warning,) = caplog.messages
    assert warning.startswith("plain torch runs the model") and cause in warning


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("PATH", "", "there is no C++ compiler"),
        ("CXX", "no-such-compiler", "no-such-compiler"),
        ("LORAKEET_CXXFLAGS", "-march=abacus", "abacus"),
        ("LORAKEET_CXXFLAGS", "'", "No closing quotation"),
    ],
)
def test_plain_torch_serves_if_nothing_compiles(
    tiny_model, references, monkeypatch, caplog, variable, value, cause
):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    assert_falls_back(tiny_model, references, caplog, cause)


def test_plain_torch_serves_if_a_kernel_errs(tiny_model, references, monkeypatch, caplog, tmp_path):
    tile = shutil.copytree(build.SOURCE, tmp_path / "source") / "tile.h"
    tile.write_text(tile.read_text().replace("= sum(dot)", "= 1.01f * sum(dot)"))
    monkeypatch.setattr(build, "SOURCE", tile.parent)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("LORAKEET_CXXFLAGS", "-O0")
    assert_falls_back(tiny_model, references, caplog, "LoRA when decoding differs")


def test_a_sampler_that_errs_is_the_only_part_given_up(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(select, "sample_on", lambda _, logits, draws: logits.argmax(-1))
    kernels = compiled(tiny_model)
    assert (kernels.name, kernels.sample) == ("c++", sample)
    assert "sampling differs" in caplog.text


def test_the_cache_saves_a_compile_and_may_be_damaged_or_unwritable(
    tiny_model, monkeypatch, tmp_path
):
    assert compiled(tiny_model).name == "c++"
    library = build.load_library(read_model_config(tiny_model), torch.float32, torch.float32)
    compiles = []

    def start(cache):
        build._load.cache_clear()
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        assert compiled(tiny_model).name == "c++"
        return len(compiles)

    monkeypatch.setattr(
        build, "_compile", lambda _, to: compiles.append(shutil.copy(library._name, to))
    )
    assert [start(tmp_path / "new"), start(tmp_path / "new")] == [1, 1]
    (kept,) = shutil.copytree(tmp_path / "new", tmp_path / "cut").glob("lorakeet/*")
    kept.write_bytes(kept.read_bytes()[:9000])
    assert [start(tmp_path / "cut"), start(tmp_path / "cut")] == [2, 2]
    assert start(Path(__file__)) == 3, "a file is in the folder's way"
