"""Counts torch's operations, and makes some of them run out of memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class TensorOperations(TorchDispatchMode):
    def __init__(self, should_fail=lambda: False):
        super().__init__()
        self.count = 0
        self.failures = 0
        self._should_fail = should_fail

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += 1
        if self._should_fail():
            self.failures += 1
            raise torch.OutOfMemoryError("CUDA out of memory")
        return operation(*args, **kwargs or {})

    def watching(self, function):
        def watched(*args):
            with self:
                return function(*args)

        return watched
