"""Draws a run."""

import importlib.util
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from lorakeet_cli.bench.endpoint import Reply
from lorakeet_cli.bench.summary import Targets
from lorakeet_core.errors import SetupError, quoted

FORMATS = (".png", ".svg", ".pdf")
_MOST_POINTS = 2000


def require_plottable(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise SetupError(f"--plot {quoted(str(path))} should end in one of {', '.join(FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise SetupError("--plot needs matplotlib: install Lorakeet with its [plot] extra")


def draw(replies: Sequence[Reply], targets: Targets, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    answered = [reply for reply in replies if not reply.failure]
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    over_time, spread = figure.subplots(1, 2, width_ratios=(3, 2))
    dots = over_time.scatter(
        [each.due for each in answered],
        [each.arrivals[0] for each in answered],
        c=[(each.cached_tokens or 0) / (each.prompt_tokens or 1) for each in answered],
        s=14,
        vmin=0,
        vmax=1,
    )
    figure.colorbar(dots, label="Prompt that was cached", format=PercentFormatter(1))
    over_time.axhline(targets.first_token, color="grey", linestyle="--", label="Target")
    if failed := [each.due for each in replies if each.failure]:
        edge = over_time.get_xaxis_transform()
        over_time.plot(failed, [0.97] * len(failed), "rx", transform=edge, label="Failed")
    over_time.set(xlabel="Sent at (s)", ylabel="Time to first token (s)", yscale="log")
    over_time.legend()
    times = {
        "To first token": [each.arrivals[0] for each in answered],
        "Between tokens": [b - a for each in answered for a, b in pairwise(each.arrivals)],
    }
    for label, values in times.items():
        ranked = sorted(values)[::-1][:: len(values) // _MOST_POINTS + 1]
        if ranked:
            spread.ecdf([max(value, 1e-5) for value in ranked], label=label)
    spread.set(xlabel="Seconds", ylabel="Share at or below", xscale="log")
    spread.yaxis.set_major_formatter(PercentFormatter(1))
    spread.grid(alpha=0.3)
    spread.legend()
    try:
        figure.savefig(path)
    except OSError as error:
        raise SetupError(f"{quoted(str(path))} cannot be written: {error.strerror}") from None
