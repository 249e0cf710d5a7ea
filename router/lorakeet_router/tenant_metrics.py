"""This router's requests, by tenant. Only so many tenants have series of their own."""

import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from lorakeet_core.metric_families import gauges
from lorakeet_router.fleet import Fleet
from lorakeet_router.tallies import Tally, tally_families
from lorakeet_router.tenants.limits import Limiter
from lorakeet_router.tenants.record import RequestRecord

MAX_TENANTS = 1000
IDLE_SECONDS = 3600.0
# No namespace can have either name.
NO_TENANT, OTHERS = "", "_other"


class TenantMetrics(Collector):
    def __init__(self, fleet: Fleet, limiter: Limiter) -> None:
        self._fleet, self._limiter = fleet, limiter
        self._own: dict[str, Tally] = {}
        self._shared = {NO_TENANT: Tally(), OTHERS: Tally()}

    def observe(self, record: RequestRecord) -> None:
        if (caller := record.caller) is None:
            tally = self._shared[NO_TENANT]
        else:
            tally = self._tally_of(caller.tenant) or self._shared[OTHERS]
        tally.add(record)

    def collect(self) -> Iterator[Metric]:
        self._forget_idle()
        running = Counter[str]()
        for tenant, count in (+self._limiter.running).items():
            running[tenant if self._tally_of(tenant) else OTHERS] += count
        tallies = self._own | self._shared
        yield gauges(
            "lorakeet_tenant_requests_in_flight",
            "Its requests on this router.",
            ["tenant"],
            (([tenant], running[tenant]) for tenant in tallies),
        )
        yield from tally_families("lorakeet_tenant", "tenant", tallies)

    def _tally_of(self, tenant: str) -> Tally | None:
        if (tally := self._own.get(tenant)) is None and len(self._own) < MAX_TENANTS:
            tally = self._own[tenant] = Tally(last_started=time.monotonic())
        return tally

    def _forget_idle(self) -> None:
        """Only for a cause, since Prometheus misses the first rise of a series that returns."""
        since, running = time.monotonic() - IDLE_SECONDS, self._limiter.running
        idle = {
            t for t, tally in self._own.items() if tally.last_started < since and not running[t]
        }
        if idle and len(self._own) < MAX_TENANTS and (catalog := self._fleet.catalog):
            if not catalog.access.requires_keys:
                return
            idle -= {key.tenant for key in catalog.access.keys.values()}
        for tenant in idle:
            del self._own[tenant]
