"""Each thread that calls torch gets an OpenMP team of its own, and idle teams spin."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

_THREAD_COUNT_LOCK = threading.Lock()


def size_team(team: int) -> None:
    with _THREAD_COUNT_LOCK:
        torch.get_num_threads()  # A thread's first call copies the last count set anywhere.
        torch.set_num_threads(team)


def torch_threads(workers: int, name: str, team: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, name, initializer=size_team, initargs=(team,))
