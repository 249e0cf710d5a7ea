"""How every benchmark prints its figures."""

import math
import platform
import re
import statistics
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from lorakeet_cli.host import usable_cores


def report(label: str, values: Sequence[float], unit: str) -> None:
    median = statistics.median(values)
    low = min(values)
    high = max(values)
    print(
        f"  {label:<24}{_short(median):>8} {unit:<6} ({_short(low)} to {_short(high)})", flush=True
    )


def report_mean(ratios: Sequence[float]) -> None:
    """Of many noisy rounds, where the range says little about the mean."""
    if len(logs := list(map(math.log, ratios))) > 1:
        mean = statistics.fmean(logs)
        error = statistics.stdev(logs) / math.sqrt(len(logs))
        print(f"  {'geometric mean':<24}{math.exp(mean):8.3f} ± {error:.3f} (standard error)")


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def machine() -> str:
    details = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", details.read_text() if details.exists() else "")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    return f"{usable_cores()} cores of {model[1] if model else platform.machine()}; {libraries}"


def _short(value: float) -> str:
    return f"{value:.3g}" if value < 999 else f"{value:,.0f}"
