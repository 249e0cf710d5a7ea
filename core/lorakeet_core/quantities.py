"""Reads sizes and durations as people write them (`300GB`, `20 GiB`, `7d`), and writes them.

The chart reads them with these same tables and patterns, which `make generate` copies into it.
"""

import math
import re
from collections.abc import Iterable
from fractions import Fraction

from lorakeet_core.errors import quoted

KUBERNETES_UNITS = {
    "": 1,
    **{unit: 1000**power for power, unit in enumerate("kMGTPE", 1)},
    **{f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)},
}
# `Gb` may mean bits, and programs disagree about `5m`, `4g` and `8K`, so none of those is here.
SIZE_UNITS = {
    spelling: each
    for unit, each in KUBERNETES_UNITS.items()
    for spelling in (unit, f"{unit}B", f"{unit}B".upper(), f"{unit}b".lower() if unit else "bytes")
}
_DAY = 86400.0
# `M` may mean minutes or months, so it is not here.
DURATION_UNITS = {
    spelling: each
    for spellings, each in {
        "ns": 1e-9,
        "us µs μs": 1e-6,
        "ms": 0.001,
        "s S sec secs second seconds": 1.0,
        "m min mins minute minutes": 60.0,
        "h H hr hrs hour hours": 3600.0,
        "d D day days": _DAY,
        "w W week weeks": 7 * _DAY,
        "y Y year years": 365 * _DAY,
    }.items()
    for spelling in spellings.split()
}


def _one_of(units: Iterable[str]) -> str:
    """Return a pattern that tries the longest unit first, so that `ms` is not taken for `m`."""
    return "|".join(sorted(units, key=len, reverse=True))


_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
SIZE_PATTERN = rf"({_NUMBER}(?:[eE]\+?[0-9][0-9]?)?) *({_one_of(SIZE_UNITS)})"
DURATION_PART = rf"({_NUMBER}) *({_one_of(DURATION_UNITS)}) *"
DURATION_PATTERN = rf"(?:{_NUMBER}|(?:{DURATION_PART})+)"
NOT_A_SIZE = "is not a size such as 512MiB, 2Gi or 300GB"
NOT_A_DURATION = "is not a duration such as 30s, 1h30m or 7d"
_MOST_DECIMALS = 3


def parse_size(value: object) -> int:
    """Return a size in whole bytes. A bare number is in bytes already."""
    text = _scalar_text(value)
    if found := re.fullmatch(SIZE_PATTERN, text):
        return int(Fraction(found[1]) * SIZE_UNITS[found[2]])
    if found := re.fullmatch(rf"({_NUMBER}) *([KMGTPE])I?B?", text.upper()):
        start = found[1] + found[2]
        raise ValueError(f"{quoted(value)} is ambiguous: write {start}B or {start}iB")
    raise ValueError(f"{quoted(value)} {NOT_A_SIZE}")


def parse_duration(value: object) -> float:
    """Return a duration in seconds. A bare number is in seconds already."""
    if isinstance(value, float) and 0 <= value < math.inf:
        return value  # Its text may have an exponent.
    text = _scalar_text(value)
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if re.fullmatch(DURATION_PATTERN, text):
        parts = re.findall(DURATION_PART, text)
        return sum(float(number) * DURATION_UNITS[unit] for number, unit in parts)
    if found := re.fullmatch(rf"({_NUMBER}) *M", text):
        raise ValueError(
            f"{quoted(value)} is ambiguous: write {found[1]}m for minutes, or months in days (30d)"
        )
    raise ValueError(f"{quoted(value)} {NOT_A_DURATION}")


def size_text(size: int) -> str:
    """Write a size as the shortest Kubernetes quantity that `parse_size` reads back exactly."""
    texts = [str(size)]
    scale = 10**_MOST_DECIMALS
    for unit, each in KUBERNETES_UNITS.items():
        # Reading drops a fraction of a byte, so this rounds up.
        scaled = -(-size * scale // each)
        if size >= each and scaled * each // scale == size:
            whole, decimals = divmod(scaled, scale)
            number = f"{whole}.{decimals:0{_MOST_DECIMALS}}".rstrip("0").removesuffix(".")
            texts.append(number + unit)
    return min(reversed(texts), key=len)


def duration_text(seconds: float, *, days: bool = True) -> str:
    """Write a duration, rounded to the millisecond. Without `days`, it is one that Go reads."""
    left = round(seconds * 1000)
    text = ""
    for unit in ["d"] * days + ["h", "m", "s", "ms"]:
        count, left = divmod(left, round(DURATION_UNITS[unit] * 1000))
        if count:
            text += f"{count}{unit}"
    return text or "0s"


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def format_seconds(seconds: float) -> str:
    if seconds < 5e-5:
        return "0 ms"
    if seconds < 0.9995:
        digits = 3 if seconds >= 0.01 else 2
        return f"{1000 * seconds:.{digits}g} ms"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"


def _scalar_text(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError(f"expected a single value, not {type(value).__name__}")
    return str(value).strip()
