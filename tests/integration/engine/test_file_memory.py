"""What judging and binding a file costs in memory, measured in a process that has a cap."""

import json
import pickle
import shutil
import struct
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet_core.errors import AdapterRefused
from lorakeet_node_agent.engines.native import lora_bind
from lorakeet_node_agent.engines.native.engine import NativeEngine
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.model.peft import tensors as weight_files
from support.models import make_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MIB = 1024**2
PICKLED = "adapter_model.bin"
SAFE = "adapter_model.safetensors"
# As a container's limit does, it kills the process when its resident memory passes the cap.
CAPPED_READER = """
import asyncio, json, os, pathlib, sys, threading, time
import psutil
from lorakeet_core.errors import AdapterRefused
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.engines.native.engine import NativeEngine

def used():
    memory = psutil.Process().memory_info()
    return memory.rss - (0 if counts_files else memory.shared)

def watch():
    while used() < cap:
        time.sleep(0.001)
    os._exit(137)

engine = NativeEngine(pathlib.Path(sys.argv[1]), NativeOptions(2**20, 1, 16, dtype="float32"))
cap, counts_files = float("inf"), True
threading.Thread(target=watch, daemon=True).start()
for line in sys.stdin:
    folder, room, counts_files = json.loads(line)
    before = used()
    cap = before + room
    try:
        adapter = asyncio.run(engine.read_adapter(pathlib.Path(folder)))
        outcome = [adapter.nbytes, used() - before]
        del adapter
    except AdapterRefused as error:
        outcome = f"{error.reason}: {error}"
    cap = float("inf")
    print(json.dumps(outcome), flush=True)
"""


@pytest.fixture(scope="module")
def read_capped(tiny_model):
    command = [sys.executable, "-c", CAPPED_READER, tiny_model]
    readers = []

    def read_capped(folder, room=64 * MIB, counts_files=True):
        if not readers or readers[-1].poll() is not None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            readers.append(subprocess.Popen(command, text=True, **pipes))
        reader = readers[-1]
        print(json.dumps([str(folder), room, counts_files]), file=reader.stdin, flush=True)
        answer = reader.stdout.readline()
        assert answer, f"the reader ended with status {reader.wait()}"
        return json.loads(answer)

    yield read_capped
    for reader in readers:
        reader.kill()
        reader.communicate()


@pytest.fixture
def adapter(tiny_adapters, tmp_path):
    yield shutil.copytree(tiny_adapters["a"], tmp_path / "adapter")
    shutil.rmtree(tmp_path / "adapter")  # Some are large.


def replace_weights(folder, name, tensors):
    (folder / SAFE).unlink()
    (torch.save if name == PICKLED else save_file)(tensors, folder / name)


@pytest.mark.parametrize("name", [PICKLED, SAFE])
@pytest.mark.parametrize("with_lora", [False, True])
def test_a_whole_model_is_refused_unread(read_capped, tiny_model, adapter, name, with_lora):
    tensors = load_file(tiny_model / "model.safetensors")
    tensors |= load_file(adapter / SAFE) if with_lora else {}
    for key in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[key] = torch.zeros(2**18, 64)
    replace_weights(adapter, name, tensors)
    assert "holds a whole model" in read_capped(adapter)


def test_no_value_is_read_until_every_name_and_shape_has_passed(read_capped, adapter):
    tensors = load_file(adapter / SAFE) | {"lm_head.bias": torch.zeros(1)}
    for key in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[key] = torch.zeros(2**18, 64)
    replace_weights(adapter, SAFE, tensors)
    assert "such as 'lm_head.bias'" in read_capped(adapter)


def copies_of_one_list():
    pairs = pickle.dumps(([(number, 0) for number in range(20_000)],), 2)[2:-1]
    start = b"\x80\x02" + pairs + b"r\xff\xff\x00\x00ccollections\nOrderedDict\nq\x01]("
    return start + b"h\x01j\xff\xff\x00\x00R" * 20_000 + b"e."


@pytest.mark.parametrize(
    ("pickled", "cause"),
    [
        (copies_of_one_list, "has an index that"),
        (lambda: b"\x80\x04](" + b"\x8f" * (3 * MIB) + b"e.", "grows past 128 MiB"),
        (lambda: b"\x80\x02})" + b"2\x86" * 100 + b"Ns.", "is still running after 2 s"),
        (lambda: b"\x80\x02})" + b"\x85" * MIB + b"Ns.", "has an index that"),
        (lambda: b"\x80\x02](" + b"N" * (5 * MIB) + b"e.", "too large an index"),
    ],
    ids=["copies", "empty sets", "a key that doubles", "a deep key", "long"],
)
def test_pickles_that_grow_or_never_end(read_capped, adapter, pickled, cause):
    (adapter / SAFE).unlink()
    with zipfile.ZipFile(adapter / PICKLED, "w") as archive:
        archive.writestr("archive/data.pkl", pickled())
        archive.writestr("archive/version", "3")
    assert cause in read_capped(adapter)


def test_a_table_that_repeats_one_row_is_not_spelled_out(read_capped, adapter):
    row = torch.zeros(2**22)[:64].expand(2**17, 64)
    tables = dict.fromkeys(("lm_head.weight", "model.embed_tokens.weight"), row)
    replace_weights(adapter, PICKLED, load_file(adapter / SAFE) | tables)
    assert "claims more than it holds" in read_capped(adapter)


@pytest.mark.parametrize(
    ("count", "length", "cause"),
    [(300_000, 1, "header of over 4 MiB"), (20_000, 1, "over 16,384"), (1, 600, "name is over")],
)
def test_huge_headers(read_capped, adapter, count, length, cause):
    empty = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    header = json.dumps({f"{number:{length}}": empty for number in range(count)}).encode()
    (adapter / SAFE).write_bytes(struct.pack("<Q", len(header)) + header)
    assert cause in read_capped(adapter)


def test_a_huge_config(read_capped, adapter):
    (adapter / "adapter_config.json").write_text('{"eva_config": [' + "[]," * 5_000_000 + "0]}")
    assert "adapter_config.json is larger than 2 MiB" in read_capped(adapter)


@pytest.mark.parametrize("name", [PICKLED, SAFE])
def test_trained_tables_take_little_more_than_is_counted(read_capped, adapter, name):
    keys = ("lm_head.weight", "model.embed_tokens.weight")
    tables = {key: torch.full((2**18, 64), n, dtype=torch.bfloat16) for n, key in enumerate(keys)}
    replace_weights(adapter, name, load_file(adapter / SAFE) | tables)
    # The kernel takes back a mapped file's pages before it kills anything.
    nbytes, kept = read_capped(adapter, (128 + 56) * MIB, counts_files=False)
    assert 128 * MIB < nbytes < 134 * MIB
    assert kept < nbytes + 40 * MIB


async def test_tables_that_the_agent_has_no_memory_for_are_refused(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(lora_bind, "free_memory", lambda: 100_000)
    engine = NativeEngine(tiny_model, NativeOptions(2**20, 1, 16, dtype="float32"))
    try:
        await engine.read_adapter(make_adapter(tiny_model, tmp_path / "untouched", 0, save=True))
        trained = make_adapter(tiny_model, tmp_path / "trained", 0, modules_to_save=["lm_head"])
        with pytest.raises(AdapterRefused, match="rows of lm_head take 96 KiB"):
            await engine.read_adapter(trained)
    finally:
        engine.stop()


def test_a_pickle_is_read_as_torch_reads_it(tmp_path):
    whole = torch.randn(6, 8)
    saved = torch.nn.Linear(3, 2).state_dict()
    saved |= {
        "transposed": whole.T,
        "part": whole[2:5, 1::2],
        "parameter": torch.nn.Parameter(whole.bfloat16()),
        "half": whole.half(),
        "scalar": torch.tensor(3.0, dtype=torch.float64),
        "empty": torch.empty(0, 4),
    }
    saved["half"].is_trained = True
    saved["marked"] = torch.nn.Parameter(whole.clone())
    saved["marked"]._is_hf_initialized = True
    torch.save(saved, tmp_path / PICKLED)
    read = weight_files.read_tensors(tmp_path).tensors
    torch.testing.assert_close(read, dict(torch.load(tmp_path / PICKLED)), rtol=0, atol=0)
