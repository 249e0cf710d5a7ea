"""What a CPU's engine says when its container's memory limit is too low."""

import logging

import pytest

from lorakeet_core.errors import SetupError
from lorakeet_core.runtime.free_memory import free_in_container, free_memory
from lorakeet_node_agent.engines.native import container_memory
from lorakeet_node_agent.engines.native.engine import NativeEngine
from lorakeet_node_agent.engines.native.options import NativeOptions

MIB = 1024**2
OPTIONS = NativeOptions(
    16 * MIB, None, 16, adapter_device_bytes=8 * MIB, adapter_ram_bytes=4 * MIB, kernels="torch"
)


@pytest.fixture
def leave(monkeypatch, tmp_path):
    """A function that puts the engine in a cgroup which has so many bytes left."""

    def leave(size):
        for name, text in {
            "proc/meminfo": "MemAvailable: 0 kB",
            "proc/self/cgroup": "0::/",
            "sys/fs/cgroup/memory.max": 512 * MIB + size,
            "sys/fs/cgroup/memory.current": 512 * MIB,
            "sys/fs/cgroup/memory.stat": "active_file 0\ninactive_file 0",
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        # A machine that is short of memory may swap, so only the limit counts.
        assert (free_memory(tmp_path), free_in_container(tmp_path)) == (0, size)

    monkeypatch.setattr(container_memory, "free_in_container", lambda: free_in_container(tmp_path))
    return leave


def test_weights_that_do_not_fit_are_refused_before_they_are_read(tiny_model, leave):
    leave(1024)
    with pytest.raises(SetupError, match=r"weights take .* limit leaves 1 KiB: raise the limit"):
        NativeEngine(tiny_model, OPTIONS)


@pytest.mark.parametrize(("left", "is_warned"), [(20 * MIB, True), (24 * MIB, False)])
def test_caches_that_would_outgrow_the_limit_are_named(tiny_model, leave, caplog, left, is_warned):
    leave(left)
    with caplog.at_level(logging.WARNING):
        NativeEngine(tiny_model, OPTIONS)
    warning = "may take 16 MiB and adapters 8 MiB, but the container's memory limit leaves 20 MiB"
    assert (warning in caplog.text, bool(caplog.text)) == (is_warned, is_warned)
