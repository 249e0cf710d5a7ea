"""Reads and writes sizes as Kubernetes does (`512Mi`), and durations as Go does (`1h30m`)."""

import re
from decimal import Decimal

from lorakeet_core.errors import quoted

_NUMBER = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_SIZE_UNITS = {
    "": 1,
    **{unit: 1000**power for power, unit in enumerate("kMGTPE", 1)},
    **{f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)},
}
_DURATION_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
SIZE_PATTERN = rf"({_NUMBER}(?:[eE]\+?\d\d?)?)({'|'.join(_SIZE_UNITS)})"
_DURATION_PART = rf"({_NUMBER})({'|'.join(_DURATION_UNITS)})"
DURATION_PATTERN = rf"(?:{_NUMBER}|(?:{_DURATION_PART})+)"


def parse_size(value: object) -> int:
    if not (found := re.fullmatch(SIZE_PATTERN, _scalar_text(value))):
        raise ValueError(f"{quoted(value)} is not a size such as 512Mi, 2Gi or 10G")
    return int(Decimal(found[1]) * _SIZE_UNITS[found[2]])


def parse_duration(value: object) -> float:
    """Return a duration in seconds. A bare number is in seconds already."""
    text = _scalar_text(value)
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not re.fullmatch(DURATION_PATTERN, text):
        raise ValueError(f"{quoted(value)} is not a duration such as 30s, 5m or 1h30m")
    parts = re.findall(_DURATION_PART, text)
    return sum(float(number) * _DURATION_UNITS[unit] for number, unit in parts)


def size_text(size: int) -> str:
    """Write a size in the largest unit that `parse_size` reads back exactly."""
    count, unit = min((size // each, unit) for unit, each in _SIZE_UNITS.items() if not size % each)
    return f"{count}{unit}"


def duration_text(seconds: float) -> str:
    """Write a duration as `parse_duration` reads it, rounded to the millisecond."""
    left = round(seconds * 1000)
    text = ""
    for unit, each in reversed(_DURATION_UNITS.items()):
        count, left = divmod(left, round(each * 1000))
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
