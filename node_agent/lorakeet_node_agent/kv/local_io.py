"""The real `TierIO`: this host's clock, threads, disks and memory, with an engine's copier."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from lorakeet_core.runtime.free_memory import free_memory
from lorakeet_node_agent.kv.disk.directory import Folder
from lorakeet_node_agent.kv.host_pool import HostBlock
from lorakeet_node_agent.kv.io import BlockCopier
from lorakeet_node_agent.kv.options import DiskOptions
from lorakeet_node_agent.kv.tasks import Task

CLOSE_SECONDS = 1.0


class Copier(BlockCopier, Protocol):
    def prepare_thread(self) -> None: ...


class LocalTierIO:
    def __init__(self, model_identity: str, copier: Copier, wake: Callable[[], None]) -> None:
        """Workers call `wake`, which must make the store's thread call `settle`."""
        self.model_identity = model_identity
        self.block_bytes = copier.block_bytes
        self.block_tokens = copier.block_tokens
        self.new_slab = copier.new_slab
        self.copy_out = copier.copy_out
        self.copy_in = copier.copy_in
        self.copy_within = copier.copy_within
        self._copier = copier
        self._wake = wake
        self._ended: deque[Task] = deque()
        self._epoch = time.time() - time.monotonic()
        self._threads: dict[threading.Thread, queue.SimpleQueue[Task | None]] = {}
        self._folders: list[Folder] = []
        self._thread_local = threading.local()

    def now(self) -> float:
        return self._epoch + time.monotonic()

    def free_memory(self) -> int:
        return free_memory()

    def workers(self, name: str, count: int) -> Callable[[Task], None]:
        tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        # They are daemons, since a thread that hangs on a disk must not keep the process alive.
        unstarted = [
            threading.Thread(target=self._work, args=(tasks,), name=name, daemon=True)
            for _ in range(count)
        ]

        def submit(task: Task) -> None:
            tasks.put(task)
            if unstarted:
                thread = unstarted.pop()
                thread.start()
                self._threads[thread] = tasks

        return submit

    def settle(self) -> None:
        while self._ended:
            self._ended.popleft().settle()

    def disk(self, options: DiskOptions) -> Folder:
        self._folders.append(Folder(options.folder, options.ttl))
        return self._folders[-1]

    def buffer(self, blocks: int) -> Sequence[HostBlock]:
        if not hasattr(self._thread_local, "buffer"):
            slab = self.new_slab(blocks)
            self._thread_local.buffer = [HostBlock(slab, index) for index in range(blocks)]
        buffer: list[HostBlock] = self._thread_local.buffer
        return buffer

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        for tasks in self._threads.values():
            tasks.put(None)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        # A thread that may yet write keeps the locks, until the process ends.
        if not any(thread.is_alive() for thread in self._threads):
            for folder in self._folders:
                folder.close()

    def _work(self, tasks: queue.SimpleQueue[Task | None]) -> None:
        self._copier.prepare_thread()
        while (task := tasks.get()) is not None:
            task.run()
            self._ended.append(task)
            if task.is_last():
                self._wake()
