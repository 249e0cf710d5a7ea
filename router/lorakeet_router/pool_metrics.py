"""This router's requests, by pool."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from lorakeet_core.errors import RequestError
from lorakeet_router.fleet import Fleet
from lorakeet_router.tallies import Distribution, Tally, histograms, tally_families
from lorakeet_router.tenants.record import RequestRecord

FIRST_TOKEN_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_DURATION_BOUNDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600, 1800)
_TOKEN_BOUNDS = (0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)
_RATIO_BOUNDS = (0.125, 0.25, 0.5, 0.8, 1, 1.25, 2, 4, 8, 16)
# By the attribute of `_Pool` that each shows.
_HISTOGRAMS = {
    "first_token": ("time_to_first_token_seconds", "From a request's arrival to its first token."),
    "predicted": ("predicted_time_to_first_token_seconds", "What routing expected that to be."),
    "surprise": ("first_token_actual_to_predicted_ratio", "The one over the other."),
    "per_token": ("time_per_output_token_seconds", "A whole reply's mean, after its first token."),
    "duration": ("request_duration_seconds", "From arrival to the end of a whole reply."),
}


def _codes(kind: type[RequestError]) -> Iterator[str]:
    yield kind.code
    for subclass in kind.__subclasses__():
        yield from _codes(subclass)


class _Pool:
    def __init__(self) -> None:
        # All start at 0, since `rate` cannot see the rise with which a series appears.
        self.tally = Tally(dict.fromkeys(("ok", "aborted", *_codes(RequestError)), 0))
        self.first_token = Distribution(FIRST_TOKEN_BOUNDS)
        self.predicted = Distribution(FIRST_TOKEN_BOUNDS)
        self.surprise = Distribution(_RATIO_BOUNDS)
        self.per_token = Distribution(_TOKEN_BOUNDS)
        self.duration = Distribution(_DURATION_BOUNDS)


class PoolMetrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        # A request that is refused before its model is known has the pool "".
        self._pools = defaultdict(_Pool, {"": _Pool()})

    def observe(self, record: RequestRecord) -> None:
        pool = self._pools[record.target.pool if record.target else ""]
        pool.tally.add(record)
        if (first_token := record.first_token_seconds) is None:
            return
        pool.first_token.add(first_token)
        if predicted := record.predicted_seconds:
            pool.predicted.add(predicted)
            pool.surprise.add(first_token / predicted)
        if record.outcome == "ok":
            pool.duration.add(seconds := record.seconds)
            if (later_tokens := record.usage.completion_tokens - 1) > 0:
                pool.per_token.add((seconds - first_token) / later_tokens)

    def collect(self) -> Iterator[Metric]:
        known = self._fleet.catalog.base_models.values() if self._fleet.catalog else ()
        pools = {name: self._pools[name] for name in sorted({*known, *self._pools})}
        yield from tally_families("lorakeet", "pool", {n: p.tally for n, p in pools.items()})
        for attribute, (name, text) in _HISTOGRAMS.items():
            series = (([pool], getattr(own, attribute)) for pool, own in pools.items() if pool)
            yield histograms(f"lorakeet_{name}", text, ["pool"], series)
