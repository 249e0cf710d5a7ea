"""The figures of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from lorakeet_cli.bench.endpoint import Json, Reply
from lorakeet_cli.traffic.percentiles import percentiles


@dataclass(frozen=True)
class Targets:
    """What a request must meet to count in the goodput, in seconds."""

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
    """Many servers accept `ignore_eos`, or the limit itself, and then ignore it."""
    counts = reply.reply_tokens, reply.asked_tokens
    return None not in counts and counts[0] != counts[1]


def _mean_gap(reply: Reply) -> float | None:
    """By tokens and not by events, since an event may have several."""
    gaps = _tokens(reply) - 1
    return (reply.arrivals[-1] - reply.arrivals[0]) / gaps if gaps else None
