"""Records work as CUDA graphs."""

import gc
from collections.abc import Callable

import torch

Work = Callable[[], object]
Capture = Callable[[Work], Work]
"""Given work on tensors that stay where they are, returns what does that work again."""


class CudaCapture:
    """Its graphs share one memory pool, so they must run one at a time and keep nothing in it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # Freeing an older graph in the middle of a capture would spoil it.
        gc.collect()

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        # torch.cuda.graph alone would leave the thread on this stream if the capture failed.
        with torch.cuda.stream(self._stream):
            # Kernels load, and cuBLAS takes its workspace for this stream, outside the capture.
            work()
            with torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            ):
                work()
        return graph.replay
