"""Runs what tenants wrote in a child process, with limits on its CPU time and its memory."""

import asyncio
import functools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from lorakeet_core.errors import OverLimit, Unavailable
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime import worker_main
from lorakeet_core.runtime.tasks import SerialExecutor

START_CPU_SECONDS = 120.0
# A child that uses no CPU is stopped or swapped out, which is not the input's fault.
_WAIT_FACTOR = 10
_WAIT_SECONDS = 30
_KEPT_VARIABLES = ("PYTHON", "LD_", "LANG", "LC_", "TZ", "HOME")

T = TypeVar("T")


class OutOfMemory(OverLimit):
    """A worker ran out of memory, as opposed to time or stack."""


class Worker:
    """A process that holds `service(*arguments)`. It starts on demand, and ends with its owner."""

    def __init__(self, service: type, *arguments: object, memory: int) -> None:
        self._start = START_CPU_SECONDS, service, arguments
        self.memory = memory
        """The most memory that the process may take, from its next start."""
        self._child: _Child | None = None
        self._calls = SerialExecutor()

    @property
    def is_running(self) -> bool:
        return self._child is not None

    async def call(self, method: str, *arguments: object, cpu_seconds: float) -> Any:
        """Call a method. Raises OverLimit, Unavailable, its LorakeetError, or else ValueError."""
        return await self._calls.run(lambda: self._call(cpu_seconds, method, arguments))

    def stop_if_idle(self) -> None:
        """End the process if it is idle, to free its memory until the next call."""
        if not self._calls.is_busy:
            self._child = None

    async def _call(self, cpu_seconds: float, method: str, arguments: tuple[object, ...]) -> Any:
        while True:
            is_new = self._child is None
            try:
                result, failure = await self._exchange(cpu_seconds, method, arguments)
                break
            except _ChildDied as death:
                self._child = None
                (code,) = death.args
            # A reused process may have died idle, or of memory that earlier calls kept, so retry.
            if is_new or code == -signal.SIGPROF:
                raise _cause_of_death(code, cpu_seconds, self.memory)
        if failure:
            raise failure
        return result

    async def _exchange(self, cpu_seconds: float, *call: object) -> tuple[Any, Exception | None]:
        if self._child is None:
            child = _Child(self.memory)
            if failure := (await child.exchange(*self._start))[1]:
                raise Unavailable(f"a worker process could not set itself up: {failure}")
            self._child = child
        return await self._child.exchange(cpu_seconds, *call)


def run_in_worker(
    function: Callable[..., T], *arguments: object, memory: int, cpu_seconds: float
) -> T:
    """Call a function in a worker process of its own, and block. It raises like `Worker.call`."""

    async def call() -> T:
        worker = Worker(functools.partial, function, memory=memory)
        result: T = await worker.call("__call__", *arguments, cpu_seconds=cpu_seconds)
        return result

    return asyncio.run(call())


def _cause_of_death(code: int, cpu_seconds: float, memory: int) -> OverLimit | Unavailable:
    if code == -signal.SIGPROF:
        return OverLimit(f"is still running after {cpu_seconds:.0f} s")
    if code in (worker_main.OUT_OF_MEMORY, -signal.SIGABRT):
        return OutOfMemory(f"grows past {format_size(memory)} of memory")
    if code == -signal.SIGSEGV:
        return OverLimit("overflows the stack")
    return Unavailable(f"a worker process ended, with status {code}")


class _ChildDied(Exception):
    """The child process has ended. The one argument is its exit status."""


class _Child:
    def __init__(self, memory: int) -> None:
        # The child gets none of our credentials.
        environment = {k: v for k, v in os.environ.items() if k.startswith(_KEPT_VARIABLES)}
        try:
            self._socket, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", worker_main.__name__, str(memory)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=environment | {"TOKENIZERS_PARALLELISM": "false"},
                    start_new_session=True,
                )
        except OSError as error:
            raise Unavailable(f"a worker process cannot start: {error.strerror}") from None
        self._socket.setblocking(False)
        weakref.finalize(self, _end, self._process, self._socket)

    async def exchange(self, cpu_seconds: float, *call: object) -> tuple[Any, Exception | None]:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_WAIT_SECONDS + _WAIT_FACTOR * cpu_seconds):
                await loop.sock_sendall(self._socket, worker_main.frame((cpu_seconds, *call)))
                size = int.from_bytes(await self._receive(worker_main.HEADER_BYTES))
                reply: tuple[Any, Exception | None] = pickle.loads(await self._receive(size))
                return reply
        except OSError:
            self._process.kill()
            raise _ChildDied(await asyncio.to_thread(self._process.wait)) from None

    async def _receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            piece = await asyncio.get_running_loop().sock_recv(self._socket, size - len(data))
            if not piece:
                raise ConnectionResetError
            data += piece
        return data


def _end(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    process.kill()
    connection.close()
    with suppress(RuntimeError):  # No thread starts while Python shuts down.
        threading.Thread(target=process.wait, daemon=True).start()
