"""Runs the commands that the chart gives a pod on vLLM, with folders for its volumes."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path


class Sidecar:
    def __init__(self, pod):
        self._vllm = pod["initContainers"][-1]
        (agent,) = pod["containers"]
        self._agent_flags = dict(flag.partition("=")[::2] for flag in agent["args"])

    def __enter__(self):
        # pytest's own folders may be too long for sockets.
        self._folder = tempfile.TemporaryDirectory()
        self.shared = Path(self._folder.name, "shared")
        self.tmp = Path(self._folder.name, "tmp")
        self.shared.mkdir()
        self.tmp.mkdir()
        self.hang_file = Path(*self.localised([self._agent_flags["--vllm-hang-file"]]))
        return self

    def __exit__(self, *failure):
        self._folder.cleanup()

    def localised(self, command, url=None):
        names = {"/run/lorakeet": str(self.shared), "/tmp": str(self.tmp)}
        names |= {self._agent_flags["--vllm-url"]: url} if url else {}
        pattern = "|".join(map(re.escape, names))
        return [re.sub(pattern, lambda found: names[found[0]], word) for word in command]

    def passes(self, probe, url, **environment):
        program, *arguments = self.localised(self._vllm[probe]["exec"]["command"], url)
        assert program == "python3"
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, capture_output=True).returncode == 0

    def make_quiet(self):
        """Make it long ago that vLLM last wrote a file."""
        for path in (self.tmp, *self.tmp.rglob("*")):
            os.utime(path, (0, 0))
