"""Each thread that calls torch gets an OpenMP team of its own, and idle teams spin."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from lorakeet_node_agent.engine.streams import take_side_stream

T = TypeVar("T")
_THREAD_COUNT_LOCK = threading.Lock()


def size_team(team: int) -> None:
    with _THREAD_COUNT_LOCK:
        torch.get_num_threads()  # A thread's first call copies the last count set anywhere.
        torch.set_num_threads(team)


def prepare_side_thread(device: torch.device) -> None:
    size_team(1)
    take_side_stream(device)


def engine_thread(team: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "engine", initializer=size_team, initargs=(team,))


def side_threads(workers: int, name: str, device: torch.device) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, name, initializer=prepare_side_thread, initargs=(device,))


def in_background(work: Callable[..., T], *arguments: object) -> Future[T]:
    """Unlike an executor's work, it does not hold up the exit of a process that has failed."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work(*arguments))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result
