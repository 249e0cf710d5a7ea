"""What an agent says of a GPU that it cannot use. The driver's answers are made up."""

import logging
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from lorakeet_core.errors import SetupError
from lorakeet_node_agent.engines.native import loader
from lorakeet_node_agent.engines.native.checkpoint import Checkpoint
from lorakeet_node_agent.engines.native.device import choose_device, require_gpu
from lorakeet_node_agent.engines.native.engine import NativeEngine
from lorakeet_node_agent.engines.native.kernels.base import REFERENCE
from lorakeet_node_agent.engines.native.kernels.select import choose_kernels
from lorakeet_node_agent.engines.native.options import NativeOptions
from lorakeet_node_agent.model.config import read_model_config
from support.paths import ROOT

GPU = torch.device("cuda", 0)
OPTIONS = NativeOptions(2**20, slots=1, max_rank=4)
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12080)"


def card(name, capability, free=2**36):
    return mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 2,
        get_arch_list=lambda: ["sm_75", "sm_80", "sm_100", "sm_120", "compute_120"],
        get_device_name=lambda device: name,
        get_device_capability=lambda device: capability,
        set_device=lambda device: None,
        mem_get_info=lambda device: (free, 2**36),
    )


def test_a_build_of_torch_without_cuda_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(SetupError, match=r"GPU is required, but torch \S+ was built without CUDA"):
        require_gpu()


def test_the_drivers_own_complaint_is_passed_on_in_one_line(monkeypatch):
    error = RuntimeError(f"{OLD_DRIVER}. Please update your GPU driver.\nMore advice")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=error))
    with pytest.raises(SetupError) as raised:
        require_gpu()
    assert f"CUDA 13.0 cannot start: {OLD_DRIVER}. Check" in str(raised.value)
    assert "advice" not in str(raised.value)


def test_a_card_that_torch_has_no_code_for_is_refused():
    with card("Tesla T4", (7, 5)):
        assert choose_device(3) == torch.device("cuda", 1)
    cause = r"torch needs a GPU of compute capability 7\.5 or newer, and Tesla V100 has 7\.0"
    with card("Tesla V100", (7, 0)), pytest.raises(SetupError, match=cause):
        choose_device(0)


def test_a_card_that_is_too_old_for_the_kernels_gets_plain_torch(tiny_model, caplog):
    with card("Tesla T4", (7, 5)), caplog.at_level(logging.WARNING):
        kernels = choose_kernels(
            read_model_config(tiny_model), SimpleNamespace(device=GPU), OPTIONS
        )
    (line,) = caplog.messages
    assert kernels is REFERENCE
    assert line.endswith("compute capability 8.0 or newer, and Tesla T4 has 7.5")


def test_weights_that_cannot_fit_are_refused_before_any_is_read(tiny_model):
    cause = r"weights take 216\.6 KiB, and NVIDIA L4 has 200 KiB free"
    with card("NVIDIA L4", (8, 9), free=200 * 1024), pytest.raises(SetupError, match=cause):
        loader.load(tiny_model, read_model_config(tiny_model), OPTIONS, torch.bfloat16, GPU)


def test_memory_that_runs_out_while_weights_load_gets_one_line_too(tiny_model):
    with (
        mock.patch.object(Checkpoint, "take", lambda *_: torch.empty(2**60, dtype=torch.uint8)),
        pytest.raises(SetupError, match=r"weights take \S+ KiB, and .* ran out of memory: use"),
    ):
        NativeEngine(tiny_model, OPTIONS)


def test_the_image_finds_a_driver_where_gke_mounts_it(tmp_path):
    """torch and Triton both ask the dynamic linker for it."""
    dockerfile = (ROOT / "Dockerfile").read_text()
    agent_stage = dockerfile.partition(" AS agent\n")[2]
    folders = re.search(r"(?m)^ENV LD_LIBRARY_PATH=(\S+)$", agent_stage)[1].split(":")
    driver = tmp_path / "usr/local/nvidia/lib64/libcuda.so.1"
    driver.parent.mkdir(parents=True)
    compile_driver = ["c++", "-shared", "-xc", "-", "-o", driver]
    subprocess.run(compile_driver, input=b"int mounted(void) { return 7; }", check=True)
    script = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').mounted())"
    path = ":".join(f"{tmp_path}{folder}" for folder in folders)
    assert (
        subprocess.run([sys.executable, "-c", script], env={"LD_LIBRARY_PATH": path}).returncode
        == 7
    )
