"""Copies blocks between one rank's KV cache and the agent's shared memory, beside the steps."""

from collections.abc import Callable

import numpy
import torch

from lorakeet_connector.messages import Copy


class Copier:
    def __init__(self, views: list[torch.Tensor]) -> None:
        """`views` are the cache's bytes, with the block as their first dimension."""
        self.block_bytes = sum(view[0].numel() for view in views)
        self._views = views
        self._stream = torch.cuda.Stream(views[0].device) if views and views[0].is_cuda else None

    def fence(self) -> Callable[[], None]:
        """Return a function that waits for the work that this thread has launched so far."""
        if self._stream is None:
            return lambda: None
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._stream.device))
        return event.synchronize

    def prepare_thread(self) -> None:
        """Choose the rank's GPU. Otherwise a new thread would take memory on the first one."""
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)

    @torch.inference_mode()
    def copy(self, copy: Copy, memory: torch.Tensor) -> None:
        """Return once the copy has ended."""
        for block, offset in zip(copy.blocks, copy.offsets, strict=True):
            for view in self._views:
                on_device = view[block]
                on_host = memory[offset : offset + on_device.numel()].view(on_device.shape)
                offset += on_device.numel()
                if copy.to_device:
                    self._copy(on_device, on_host)
                else:
                    self._copy(on_host, on_device)
        if self._stream is not None:
            self._stream.synchronize()

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if self._stream is None:
            # torch would start a second team of threads, on the cores that the step is using.
            numpy.copyto(target.numpy(), source.numpy())
        else:
            target.copy_(source)
