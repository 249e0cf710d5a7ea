"""Each thread that calls torch gets an OpenMP team of its own, and idle teams spin."""
# MERGED MERGED: write a docstring.

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

# MERGED Waiting for a GPU, whose default stream has the batch. A CPU's work is done when it returns.
# MERGED Small tensors that the host makes for a step.
# MERGED Tells a failed allocation from other errors. After one, the device is still sound.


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


def take_side_stream(device: torch.device) -> None:
    """For the calling thread, from now on."""
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream(device))
