"""Background tasks, each known by what it is for."""
# MERGED A wake-up call for any number of tasks.
# MERGED Work that, unlike an executor's, does not hold up the exit of the process.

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
    """One task for each wanted key. A task that has ended is not started again."""

    def __init__(self, work: Callable[[K], Coroutine[Any, Any, None]]) -> None:
        self._work = work
        self._tasks: dict[K, asyncio.Task[None]] = {}

    def want(self, keys: Iterable[K]) -> None:
        wanted = dict.fromkeys(keys)
        for key in self._tasks.keys() - wanted.keys():
            self._tasks.pop(key).cancel()
        for key in wanted:
            if key not in self._tasks:
                self._tasks[key] = spawn(self._work(key))


class SingleFlight(Generic[K, T]):
    """Callers that ask for one key share one piece of work, which outlives any that give up."""

    def __init__(self) -> None:
        self.flights: dict[K, asyncio.Task[T]] = {}

    async def run(self, key: K, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self.flights:
            self.flights[key] = asyncio.create_task(work())
            self.flights[key].add_done_callback(lambda _: self._land(key))
        flight = self.flights[key]
        await asyncio.wait([flight])
        return flight.result()

    def _land(self, key: K) -> None:
        flight = self.flights.pop(key)
        if not flight.cancelled():
            flight.exception()  # Marks it as seen, in case every caller has left.


class OneAtATime:
    """Work that has had its turn runs to its end, even if its caller gives up."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._flights: SingleFlight[object, Any] = SingleFlight()

    @property
    def is_busy(self) -> bool:
        return self._turn.locked()

    async def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async def take_turn() -> T:
            try:
                return await work()
            finally:
                self._turn.release()

        await self._turn.acquire()
        result: T = await self._flights.run(object(), take_turn)
        return result


class OneEach:
    """With one call each in a shared queue, callers take turns however many they have."""

    def __init__(self) -> None:
        self._turns: WeakValueDictionary[Hashable, OneAtATime] = WeakValueDictionary()

    async def run(self, caller: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return await self._turns.setdefault(caller, OneAtATime()).run(work)


@asynccontextmanager
async def ending_new_tasks() -> AsyncIterator[None]:
    """On leaving, cancels and awaits each task that the loop has begun since entering."""
    older = asyncio.all_tasks()
    try:
        yield
    finally:
        # One that ends may start another.
        while tasks := asyncio.all_tasks() - older:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


_spawned: set[asyncio.Task[None]] = set()


def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task that is kept alive until it ends, and whose failure is logged at once."""
    task = asyncio.create_task(work)
    _spawned.add(task)
    task.add_done_callback(_reap)
    return task


def _reap(task: asyncio.Task[None]) -> None:
    _spawned.discard(task)
    if not task.cancelled() and task.exception():
        log.error("a background task failed", exc_info=task.exception())


class Signal:
    """Holds no state: a waiter checks its own condition, then waits for the next `notify`."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Until it is set, or the time has passed. It is left clear."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()


def in_background(work: Callable[..., T], *arguments: object) -> Future[T]:
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work(*arguments))
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result
