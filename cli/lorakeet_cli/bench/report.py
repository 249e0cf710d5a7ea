"""The figures of a run, and their plot."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from lorakeet_cli.bench.client import Reply
from lorakeet_cli.traffic.workloads import percentiles
from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.types import Json

FORMATS = (".png", ".svg", ".pdf")
_MOST_POINTS = 2000


@dataclass(frozen=True)
class Targets:
    """The latencies, in seconds, that a request must meet to count in the goodput."""

    first_token: float
    between_tokens: float

    def are_met_by(self, reply: Reply) -> bool:
        if reply.failure or reply.arrivals[0] > self.first_token:
            return False
        return (_mean_gap(reply) or 0.0) <= self.between_tokens


def summarise(replies: Sequence[Reply], targets: Targets) -> Json:
    answered = [reply for reply in replies if not reply.failure]
    end = max((each.due + max(each.arrivals, default=0) for each in replies), default=0.0)
    seconds = end - min((each.due for each in replies), default=0.0)
    good = sum(map(targets.are_met_by, replies))
    prompt_tokens = sum(each.prompt_tokens or 0 for each in answered)
    reply_tokens = sum(map(_tokens, answered))
    # Some servers leave the count out when it is 0.
    cached = [each.cached_tokens for each in answered if each.cached_tokens is not None]
    failures: Json = {}
    for reply in replies:
        if reply.failure:
            failures.setdefault(reply.failure, {"count": 0, "first": reply.message})["count"] += 1
    return {
        "requests": len(replies),
        "failed": len(replies) - len(answered),
        "failures": failures,
        "seconds": seconds,
        "promptTokens": prompt_tokens or None,
        "replyTokens": reply_tokens,
        "otherLengths": sum(map(_has_other_length, answered)),
        "hitRate": sum(cached) / prompt_tokens if cached and prompt_tokens else None,
        "ttft": percentiles(each.arrivals[0] for each in answered),
        "tbt": percentiles(b - a for each in answered for a, b in pairwise(each.arrivals)),
        "tpot": percentiles(gap for each in answered if (gap := _mean_gap(each)) is not None),
        "goodRequests": good,
        "goodput": good / seconds if seconds else 0.0,
        "lateness": max((each.lateness for each in replies), default=0.0),
    }


def _tokens(reply: Reply) -> int:
    return reply.reply_tokens or len(reply.arrivals)


def _has_other_length(reply: Reply) -> bool:
    """Return whether the server ignored `ignore_eos` or the limit, as many that accept them do."""
    counts = reply.reply_tokens, reply.asked_tokens
    return None not in counts and counts[0] != counts[1]


def _mean_gap(reply: Reply) -> float | None:
    """Return the mean time between tokens, and not between events, which may have several."""
    gaps = _tokens(reply) - 1
    return (reply.arrivals[-1] - reply.arrivals[0]) / gaps if gaps else None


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
