"""Starts, suspends and ends the servers."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import httpx
import psutil

from support.ports import free_port

HOST = "127.0.0.1"
START_SECONDS = 900
GRACE_SECONDS = 30


class ProcessTree:
    """Suspended between its turns, or what it does while idle would be charged to the others."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)

    def suspend(self) -> None:
        self._each(psutil.Process.suspend)

    def resume(self) -> None:
        self._each(psutil.Process.resume)

    def kill(self) -> None:
        """Also delete the shared memory that they map, which would outlive them."""
        mapped: list[str] = []
        self._each(lambda process: mapped.extend(each.path for each in process.memory_maps()))
        self._each(psutil.Process.kill)
        for path in map(Path, mapped):
            if path.parent == Path("/dev/shm"):
                path.unlink(missing_ok=True)

    def cpu_seconds(self) -> float:
        times: list[float] = []
        self._each(lambda process: times.extend(process.cpu_times()[:2]))
        return sum(times)

    def memory(self) -> int:
        """Resident bytes, with shared pages counted once."""
        sizes: list[int] = []
        self._each(lambda process: sizes.append(process.memory_full_info().pss))
        return sum(sizes)

    def disk_reads(self) -> int:
        """Bytes that came from a disk, and not from the page cache."""
        sizes: list[int] = []
        self._each(lambda process: sizes.append(process.io_counters().read_bytes))
        return sum(sizes)

    def pin(self, cores: list[int]) -> None:
        def pin_threads(process: psutil.Process) -> None:
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cores)

        self._each(pin_threads)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.resume()
        try:
            yield
        finally:
            self.suspend()

    def _each(self, act) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in [self._root, *self._root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    act(process)


class Server:
    """A peer's process. It starts on entering, and an error gets the end of its log."""

    def __init__(self, command: list, env: dict[str, str], health_url: str) -> None:
        self._command = list(map(str, command))
        self._env = os.environ | env
        self._health_url = health_url
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception):
            self._log.seek(0)
            status = self._process.poll()
            error.add_note(f"{self._command[0]} has exit status {status}. Its log ends:")
            error.add_note(self._log.read()[-3000:])
        self.tree.kill()
        self._process.wait()
        self._log.close()

    def start(self) -> None:
        self._process = subprocess.Popen(
            self._command, stdout=self._log, stderr=self._log, env=self._env
        )
        self.tree = ProcessTree(self._process.pid)

    def stop(self) -> None:
        """As Kubernetes stops a pod."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS)
        self.tree.kill()
        self._process.wait()

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        with httpx.Client(trust_env=False) as http:
            while self._process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if http.get(self._health_url).is_success:
                        return
                time.sleep(0.2)
        raise RuntimeError("the server did not start")


@contextmanager
def serve(command: list, env: dict[str, str]) -> Iterator[tuple[str, ProcessTree]]:
    """A peer's server, healthy and suspended, and its URL."""
    port = free_port()
    url = f"http://{HOST}:{port}"
    with Server([*command, "--host", HOST, "--port", port], env, f"{url}/health") as server:
        server.wait_until_healthy()
        server.tree.suspend()
        yield url, server.tree
