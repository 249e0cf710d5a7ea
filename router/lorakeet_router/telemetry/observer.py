"""Hands each generation request to the history, the metrics, the logs and the traces."""

import logging
from collections.abc import Callable, Mapping
from itertools import chain
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily

from lorakeet_core.protocol.catalog import Catalog
from lorakeet_router.fleet.fleet import Fleet
from lorakeet_router.inference.request_record import RequestRecord
from lorakeet_router.telemetry.fleet_metrics import FleetMetrics, adapter_families
from lorakeet_router.telemetry.logs import FailureLog, UsageLog
from lorakeet_router.telemetry.request_history import RequestHistory
from lorakeet_router.telemetry.request_metrics import (
    AdapterMetrics,
    CanaryMetrics,
    PoolMetrics,
    TenantMetrics,
)
from lorakeet_router.telemetry.scrape import FunctionCollector, render
from lorakeet_router.tenants.limits import Limiter
from lorakeet_router.text.tokenizer_cache import TokenizerCache

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

log = logging.getLogger(__name__)

disable_created_metrics()  # type: ignore[no-untyped-call]


class RequestObserver:
    """All of one router's telemetry. It is told when each request begins and ends."""

    def __init__(
        self,
        router: str,
        fleet: Fleet,
        tokenizers: TokenizerCache,
        limiter: Limiter,
        usage: UsageLog | None = None,
        tracer: "Tracer | None" = None,
    ) -> None:
        self.history = RequestHistory(
            router, lambda: fleet.catalog.adapters if fleet.catalog else {}
        )
        self.registry = CollectorRegistry()
        self.spans = None
        self._fleet = fleet
        self._on_end = [self.history.observe, FailureLog().observe]
        for metrics in (
            PoolMetrics(fleet),
            TenantMetrics(fleet, limiter),
            AdapterMetrics(fleet),
            CanaryMetrics(fleet),
        ):
            self.registry.register(metrics)
            self._on_end.append(metrics.observe)
        self.registry.register(FleetMetrics(fleet, tokenizers))
        ProcessCollector("lorakeet_router", registry=self.registry)
        if usage:
            self._on_end.append(usage.observe)
        if tracer:
            from lorakeet_router.telemetry.tracing import Spans

            self.spans = Spans(tracer)
            self._on_end.append(self.spans.observe)

    def begin(self, record: RequestRecord, headers: Mapping[bytes, bytes]) -> None:
        self.history.begin(record)
        if self.spans:
            self.spans.begin(record, headers)

    def end(self, record: RequestRecord) -> None:
        failure = None
        for observe in self._on_end:
            try:
                observe(record)
            except Exception as error:  # A fault in one must not keep the request from the others.
                failure = failure or error
        if failure:
            log.error("the request %s could not be counted", record.id, exc_info=failure)

    async def scrape(self) -> list[bytes]:
        """Return the metrics page, in pieces."""
        adapters = await adapter_families(self._fleet.catalog or Catalog())
        return await render(chain(self.registry.collect(), adapters))

    def export_counter(self, name: str, text: str, read: Callable[[], float]) -> None:
        """Export a count that another part of the router keeps."""
        self.registry.register(
            FunctionCollector(lambda: CounterMetricFamily(f"lorakeet_{name}", text, read()))
        )
