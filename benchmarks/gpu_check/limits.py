"""The device's bandwidth and matrix rate, measured in the same run as what is held to them."""

import statistics
import time
from dataclasses import dataclass

import torch

from figures import report

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
REPEATS = 10


@dataclass(frozen=True)
class Limits:
    bandwidth: float
    """Bytes a second: the best of reading a tensor, and of copying it (read plus written)."""
    flops: float


def measure_limits(side, dtype):
    # Many times the size of any cache.
    source = torch.ones(8 * side**2, device=DEVICE)
    target = torch.empty_like(source)
    reading = _best_rate(source.sum, source.nbytes)
    copying = _best_rate(lambda: target.copy_(source), 2 * source.nbytes)
    # A GPU multiplies zeros faster than it does weights.
    left, right = torch.randn((2, side, side), dtype=dtype, device=DEVICE)
    return Limits(max(reading, copying), _best_rate(lambda: left @ right, 2 * side**3))


def seconds_on_device(work):
    _wait_for_device()
    started = time.perf_counter()
    work()
    _wait_for_device()
    return time.perf_counter() - started


def report_against(label, values, unit, *, least=None, most=None):
    """Report a figure with its target, and whether the median meets it."""
    report(label, values, unit)
    median = statistics.median(values)
    if least is not None:
        print(f"    the target is {least} {unit} or more: {'met' if median >= least else 'MISSED'}")
    else:
        print(f"    the target is {most} {unit} or less: {'met' if median <= most else 'MISSED'}")


def _best_rate(work, amount):
    def repeated():
        for _ in range(REPEATS):
            work()

    return REPEATS * amount / min(seconds_on_device(repeated) for _ in range(5))


def _wait_for_device():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
