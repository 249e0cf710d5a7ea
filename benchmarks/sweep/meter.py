"""Reads the CPU time and the peak memory of the product's processes, from Linux."""

import re
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

PARTS = ("router", "agent", "engine", "command")
# A child's peak memory starts at its parent's, so a command is started by a small process.
_LAUNCHER = """
import os, sys
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, used = os.wait4(child, 0)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Usage:
    seconds: dict[str, float]
    """The CPU time of each of `PARTS` that took part."""
    memory: int


class Meter:
    """Measures one `lorakeet up`, with all of its descendants."""

    def __init__(self, pid):
        self._up = psutil.Process(pid)

    def during(self, action):
        """Return what `action` costs. Its memory is how far the peaks rise above the start."""
        parts = self._parts()
        resident = {}
        for pid in parts:
            with suppress(OSError):
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # This resets the peak.
                resident[pid] = _peak(pid)
        before = _clocks(parts)
        action()
        # A worker may have started meanwhile. Its time counts, but not the memory that it keeps.
        after = _clocks(self._parts())
        rise = sum(max(_peak(pid) - start, 0) for pid, start in resident.items())
        return Usage(_by_part({key: now - before.get(key, 0) for key, now in after.items()}), rise)

    def since_start(self):
        parts = self._parts()
        return Usage(_by_part(_clocks(parts)), sum(map(_peak, parts)))

    def _parts(self):
        """Return each process's part. A service's workers count as the service."""
        parts = {self._up.pid: "router"}
        for child in self._up.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                words = child.cmdline()
                part = parts.get(child.ppid(), "router").removesuffix(" main")
                if "lorakeet_node_agent" in words:
                    part = "agent main"
                elif any("vllm.entrypoints" in word for word in words):
                    part = "engine"
                parts[child.pid] = part
        return parts


def run_command(*command, env=None):
    launcher = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    result = subprocess.run(launcher, capture_output=True, text=True, env=env, timeout=600)
    assert result.returncode == 0, result.stderr
    seconds, memory = result.stdout.split()
    return Usage({"command": float(seconds)}, int(memory))


def _clocks(parts):
    clocks = {}
    for pid, part in parts.items():
        with suppress(OSError):
            # This is the clock that clock_getcpuclockid(3) names. It counts nanoseconds, not ticks.
            seconds = time.clock_gettime(~pid << 3 | 2)
            if part == "agent main":  # Its first thread runs the event loop.
                loop = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
                clocks[pid, "agent"] = loop
                clocks[pid, "engine"] = seconds - loop
            else:
                clocks[pid, part] = seconds
    return clocks


def _by_part(clocks):
    seconds = dict.fromkeys(PARTS[:3], 0.0)
    for (_, part), taken in clocks.items():
        seconds[part] += max(taken, 0)
    return seconds


def _peak(pid):
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0
