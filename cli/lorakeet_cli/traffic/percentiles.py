"""One way to take percentiles, so that measured and simulated figures compare."""

import math
from collections.abc import Iterable


def percentiles(values: Iterable[float]) -> dict[str, float | None]:
    """By nearest rank. With no values, each is None."""
    ranked = sorted(values)
    return {
        f"p{percent}": ranked[math.ceil(percent * len(ranked) / 100) - 1] if ranked else None
        for percent in (50, 90, 99)
    }
