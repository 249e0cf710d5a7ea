"""Starts, suspends and ends the servers."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
import psutil

HOST = "127.0.0.1"
START_SECONDS = 900


class ProcessTree:
    """Suspended between its turns, or what it does while idle would be charged to the others."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)

    def suspend(self) -> None:
        self._each(psutil.Process.suspend)

    def resume(self) -> None:
        self._each(psutil.Process.resume)

    def kill(self) -> None:
        self._each(psutil.Process.kill)

    def cpu_seconds(self) -> float:
        times: list[float] = []
        self._each(lambda process: times.extend(process.cpu_times()[:2]))
        return sum(times)

    def memory(self) -> int:
        """Resident bytes, with shared pages counted once."""
        sizes: list[int] = []
        self._each(lambda process: sizes.append(process.memory_full_info().pss))
        return sum(sizes)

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


@contextmanager
def serve(command: list, env: dict[str, str]) -> Iterator[tuple[str, ProcessTree]]:
    """A peer's server, healthy and suspended, and its URL."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://{HOST}:{port}"
    arguments = [*command, "--host", HOST, "--port", port]
    with (
        tempfile.TemporaryFile("a+", errors="replace") as log,
        subprocess.Popen(
            list(map(str, arguments)), stdout=log, stderr=log, env=os.environ | env
        ) as process,
    ):
        tree = ProcessTree(process.pid)
        try:
            _wait_until_healthy(process, url)
            tree.suspend()
            yield url, tree
        except Exception as error:
            log.seek(0)
            error.add_note(f"{command[0]} has exit status {process.poll()}. Its log ends:")
            error.add_note(log.read()[-3000:])
            raise
        finally:
            tree.kill()


def _wait_until_healthy(process: subprocess.Popen, url: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    with httpx.Client(trust_env=False) as http:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if http.get(f"{url}/health").is_success:
                    return
            time.sleep(0.2)
    raise RuntimeError("the server did not start")
