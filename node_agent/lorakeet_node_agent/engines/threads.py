"""Threads for torch work.

Each thread that calls torch gets an OpenMP thread pool of its own, and idle pools spin. So only the
engine's thread gets more than one torch thread.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

_THREAD_COUNT_LOCK = threading.Lock()


def set_torch_threads(threads: int) -> None:
    """Set how many threads torch uses for work that the calling thread starts."""
    with _THREAD_COUNT_LOCK:
        torch.get_num_threads()  # A thread's first call copies the last count set anywhere.
        torch.set_num_threads(threads)


def prepare_side_thread(device: torch.device) -> None:
    """Give the calling thread one torch thread, and a CUDA stream apart from the batch's."""
    set_torch_threads(1)
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream(device))


def side_threads(workers: int, name: str, device: torch.device) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, name, initializer=prepare_side_thread, initargs=(device,))
