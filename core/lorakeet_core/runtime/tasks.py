"""Helpers for asyncio tasks and background threads."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
log = logging.getLogger(__name__)


class TaskSet(Generic[K]):
    """Runs one task for each wanted key. A task that has ended is not started again."""

    def __init__(self, work: Callable[[K], Coroutine[Any, Any, None]]) -> None:
        self._work = work
        self._tasks: dict[K, asyncio.Task[None]] = {}

    def set_keys(self, keys: Iterable[K]) -> None:
        """Start a task for each of these keys that has none, and cancel those of all other keys."""
        wanted = dict.fromkeys(keys)
        for key in self._tasks.keys() - wanted.keys():
            self._tasks.pop(key).cancel()
        for key in wanted:
            if key not in self._tasks:
                self._tasks[key] = spawn(self._work(key))


class SingleFlight(Generic[K, T]):
    """Callers that ask for one key share one task, which goes on if they are cancelled."""

    def __init__(self) -> None:
        self.tasks: dict[K, asyncio.Task[T]] = {}

    async def run(self, key: K, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self.tasks:
            self.tasks[key] = asyncio.create_task(work())
            self.tasks[key].add_done_callback(lambda _: self._forget(key))
        task = self.tasks[key]
        await asyncio.wait([task])
        return task.result()

    def _forget(self, key: K) -> None:
        task = self.tasks.pop(key)
        if not task.cancelled():
            task.exception()  # This marks the error as seen, in case every caller has left.


class SerialExecutor:
    """Runs one call at a time. A call that has begun runs to its end, even if it is cancelled."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._shielded: SingleFlight[object, Any] = SingleFlight()

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    async def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async def run_and_unlock() -> T:
            try:
                return await work()
            finally:
                self._lock.release()

        await self._lock.acquire()
        result: T = await self._shielded.run(object(), run_and_unlock)
        return result


class KeyedSerialExecutor:
    """Runs one call at a time for each caller, so that callers take turns in a shared queue."""

    def __init__(self) -> None:
        self._executors: WeakValueDictionary[Hashable, SerialExecutor] = WeakValueDictionary()

    async def run(self, caller: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return await self._executors.setdefault(caller, SerialExecutor()).run(work)


@asynccontextmanager
async def cancelling_new_tasks() -> AsyncIterator[None]:
    """On leaving, cancel and await each task that the loop has started since entering."""
    older = asyncio.all_tasks()
    try:
        yield
    finally:
        # A task may start another as it ends.
        while tasks := asyncio.all_tasks() - older:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


_spawned: set[asyncio.Task[None]] = set()


def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task that is kept alive until it ends, and whose failure is logged at once."""
    task = asyncio.create_task(work)
    _spawned.add(task)
    task.add_done_callback(_reap)
    return task


def _reap(task: asyncio.Task[None]) -> None:
    _spawned.discard(task)
    if not task.cancelled() and task.exception():
        log.error("a background task failed", exc_info=task.exception())


class Notifier:
    """Wakes all waiters, and holds no state: a waiter checks its own condition before it waits."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set or the time has passed, and then clear the event."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()


def run_in_daemon_thread(work: Callable[..., T], *arguments: object) -> Future[T]:
    """Run `work` on a daemon thread. Unlike an executor's, it does not delay the process's exit."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work(*arguments))
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result
