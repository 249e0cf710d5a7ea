"""Measures what the distinct adapters of a batch add to a decoding step."""

import math
from typing import NamedTuple

# An adapter's read is a small part of a step, so it takes hundreds of steps to tell from noise.
_FADE = 0.998
_MIN_SAMPLES = 16
_STANDARD_ERRORS = 3
# A quantity must vary by itself at least this much, or its effect cannot be told from the others'.
_LEAST_OWN_SHARE = 1e-3


class DecodeStep(NamedTuple):
    sequences: int
    context: int
    adapter_bytes: int
    seconds: float


_SEQUENCES, _CONTEXT, _BYTES, _SECONDS = range(len(DecodeStep._fields))


class AdapterReads:
    """Fits the change in time between steps to the changes in their batches, by least squares.

    What changes slowly, such as the host's speed, drops out of the differences.
    """

    def __init__(self) -> None:
        self.seconds_per_byte = 0.0
        """This is 0 until it stands out from the noise."""
        self._last: DecodeStep | None = None
        self._samples = 0.0
        self._products = [[0.0 for _ in DecodeStep._fields] for _ in DecodeStep._fields]

    def add(self, step: DecodeStep) -> None:
        last = self._last or step
        self._last = step
        if (step.sequences, step.adapter_bytes) == (last.sequences, last.adapter_bytes):
            return
        if abs(step.seconds - last.seconds) > min(step.seconds, last.seconds):
            return  # A step that took twice as long as its neighbour was probably stalled.
        changes = [now - before for now, before in zip(step, last, strict=True)]
        self._products = [
            [total * _FADE + first * second for total, second in zip(row, changes, strict=True)]
            for row, first in zip(self._products, changes, strict=True)
        ]
        self._samples = self._samples * _FADE + 1
        if self._samples >= _MIN_SAMPLES:
            self.seconds_per_byte = self._fit()

    def _fit(self) -> float:
        left = self._products
        for other in (_SEQUENCES, _CONTEXT):
            if self._varies_by_itself(left, other):
                left = _without(left, other)
        if not self._varies_by_itself(left, _BYTES):
            return 0.0
        slope = left[_BYTES][_SECONDS] / left[_BYTES][_BYTES]
        noise = max(_without(left, _BYTES)[_SECONDS][_SECONDS], 0.0) / self._samples
        error = math.sqrt(noise / left[_BYTES][_BYTES])
        return slope if slope > _STANDARD_ERRORS * error else 0.0

    def _varies_by_itself(self, left: list[list[float]], index: int) -> bool:
        return left[index][index] > _LEAST_OWN_SHARE * self._products[index][index]


def _without(products: list[list[float]], index: int) -> list[list[float]]:
    """Return the sums of products, less what one of the quantities explains of each."""
    pivot = products[index]
    return [
        [total - row[index] * part / pivot[index] for total, part in zip(row, pivot, strict=True)]
        for row in products
    ]
