"""One disk for each agent's adapter store and both KV tiers, which can be filled and damaged."""

import contextlib
import errno
import subprocess
from pathlib import Path

import psutil

SIZE = "48m"
# A KV file's header fits in this, and its first block does not.
HEADER_BYTES = 4096


class Disks:
    """A tmpfs for each agent, in a private namespace that is reached through its holder's /proc."""

    def __init__(self, folder, agents):
        self.folder = folder
        self._agents = agents

    def __enter__(self):
        (mount := self.folder / "mount").mkdir(parents=True)
        script = f'mount -t tmpfs -o size={SIZE} tmpfs "$0" && echo mounted && exec cat'
        command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, mount]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._holders = [subprocess.Popen(command, **pipes) for _ in self._agents]
        self.are_mounted = all(holder.stdout.readline() for holder in self._holders)
        for agent, holder in zip(self._agents, self._holders, strict=True):
            if self.are_mounted:
                (self.folder / agent).symlink_to(f"/proc/{holder.pid}/root{mount}")
        return self

    def __exit__(self, *failure):
        for holder in self._holders:
            holder.communicate()

    @contextlib.contextmanager
    def full(self, agent):
        """Keep an agent's disk full. Yield a function that takes whatever room is free."""
        if self.are_mounted:
            filler = self.folder / agent.name / "filler"
            try:
                yield lambda: _fill(filler)
            finally:
                filler.unlink(missing_ok=True)
            return
        # Where namespaces are forbidden, the kernel can still cut the agent's writes short.
        process = psutil.Process(agent.process.pid)
        soft, hard = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (2 * HEADER_BYTES, hard))
        try:
            yield lambda: None
        finally:
            process.rlimit(psutil.RLIMIT_FSIZE, (soft, hard))

    def kv_files(self, agent):
        return sorted((self.folder / agent.name).glob("*/*.lkv"))

    def weight_files(self, agent):
        return sorted((self.folder / agent.name).glob("store/v1/*/*.safetensors"))


def _fill(path):
    with path.open("ab", buffering=0) as file:
        try:
            while True:
                file.write(bytes(2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


def zero_the_end(path):
    """Damage a file so that it still parses, and only a checksum keeps it from changing tokens."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        size = file.seek(0, 2)
        file.write(bytes(size - file.seek(size // 2)))


def cut_short(path):
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        file.truncate(file.seek(0, 2) // 2)


def remove(path):
    Path(path).unlink(missing_ok=True)
