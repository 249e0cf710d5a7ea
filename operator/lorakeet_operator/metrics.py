"""The operator's metrics. Anyone may read them, so no label names a tenant or adapter."""
# MERGED How many agents a pool's work would fill. It does no I/O.
# MERGED Each term is a total for the pool over what one agent can take. So it is the same whichever routers
# MERGED sent the work, and however many agents it is spread over.

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from lorakeet_core.config.settings import PoolSettings, Settings
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.catalog import Catalog
from lorakeet_core.protocol.state_stream import Gauges
from lorakeet_core.telemetry.metrics import gauges
from lorakeet_operator.planner.claims import rank_of
from lorakeet_operator.reconciler import Reconciler

# An agent counts as full with this much prompt left to compute.
PREFILL_SECONDS = 2.0

PREFIX = "lorakeet_operator"
_UNMET_REASONS = (
    *("Pinning", "NoRevision", "PinFailed"),
    *("Outranked", "NamespaceCap", "TooFewAgents", "PinsDisabled"),
)


@dataclass(frozen=True)
class Demand:
    """In agents, by what would run out."""

    seats: float
    prefill: float
    slots: float
    pins: float
    """No load but an exact need, so an autoscaler should add no headroom to it."""

    @property
    def agents(self) -> float:
        return max(self.seats, self.prefill, self.slots, self.pins)


def demand_of(pool: PoolSettings, agents: Collection[Gauges], pins: Mapping[str, int]) -> Demand:
    """`pins` is what `grantable` gives."""
    requests = sum(agent.running + agent.waiting for agent in agents)
    prefill = sum(
        load.prefill_tokens * agent.rates.prefill_token
        for agent in agents
        for load in agent.load.values()
    )
    pins = pins if pool.pin_limit else {}
    # Once each, since a busy adapter spreads over as many agents as there are.
    unpinned = {name for agent in agents for name in agent.in_use} - pins.keys()
    return Demand(
        seats=requests / pool.max_seqs,
        # No second agent can help with one long prompt.
        prefill=min(prefill / PREFILL_SECONDS, requests),
        slots=(sum(pins.values()) + len(unpinned)) / pool.slots,
        # An adapter's replicas are each on an agent of their own.
        pins=max(sum(pins.values()) / pool.pin_limit, *pins.values()) if pins else 0,
    )


def grantable(wanted: Mapping[str, int], caps: Mapping[str, int | None]) -> dict[str, int]:
    """The pins that enough agents would hold. `wanted` is best first, and `caps` by namespace."""
    granted = {}
    used = Counter[str]()
    for name, replicas in wanted.items():
        namespace = namespace_of(name)
        cap = caps[namespace]
        if count := replicas if cap is None else min(replicas, cap - used[namespace]):
            granted[name] = count
            used[namespace] += count
    return granted


def _leadership(*, leads: bool) -> Metric:
    return GaugeMetricFamily(f"{PREFIX}_leader", "Whether this operator leads.", leads)


class StandbyMetrics(Collector):
    def collect(self) -> Iterator[Metric]:
        yield _leadership(leads=False)


class ReconcilerMetrics(Collector):
    def __init__(self, reconciler: Reconciler) -> None:
        self._reconciler = reconciler

    def collect(self) -> Iterator[Metric]:
        reconciler = self._reconciler
        yield _leadership(leads=True)
        yield SummaryMetricFamily(
            f"{PREFIX}_reconcile_seconds",
            "Passes over every adapter, since it began to lead.",
            reconciler.passes,
            reconciler.pass_seconds,
        )
        failing = (([task], is_failing()) for task, is_failing in reconciler.failing.items())
        yield gauges(
            f"{PREFIX}_failing", "Whether a task fails, and is retried.", ["task"], failing
        )
        # Before its first pass it would report an empty fleet, and an autoscaler would act on that.
        if catalog := reconciler.published:
            # All at once, since a pass may come between two of them.
            yield from list(self._fleet(catalog))

    def _fleet(self, catalog: Catalog) -> Iterator[Metric]:
        reconciler = self._reconciler
        settings = self._reconciler.settings
        wanted = {
            name: record.spec.replicas
            for name, record in reconciler.plan.records.items()
            if record.spec and record.spec.pinned and name in catalog.adapters
        }
        yield _adapters(catalog, settings)
        yield from _pins(catalog, settings, wanted)
        for name, text, agents in (
            ("expected", "Agents that have a pod or a process.", catalog.agents),
            ("up", "Agents whose stream is open.", reconciler.live),
        ):
            counts = Counter(agent.pool for agent in agents)
            by_pool = (([pool], counts[pool]) for pool in settings.pools)
            yield gauges(f"{PREFIX}_agents_{name}", text, ["pool"], by_pool)
        overridden = (
            ([pool, key], key in tiers.overrides)
            for pool, tiers in reconciler.overrides.tiers.items()
            for key in tiers.configured
        )
        yield gauges(
            f"{PREFIX}_override_active",
            "Whether a setting has been changed live.",
            ["pool", "key"],
            overridden,
        )
        yield GaugeMetricFamily(
            f"{PREFIX}_problems", "Faults in its input, as in /admin/state.", len(catalog.problems)
        )
        demands = {pool: self._demand(pool, catalog, wanted) for pool in settings.pools}
        yield gauges(
            "lorakeet_pool_demand",
            "How many agents the pool's work would fill.",
            ["pool"],
            (([pool], demand.agents) for pool, demand in demands.items()),
        )
        yield gauges(
            f"{PREFIX}_demand",
            "The terms of lorakeet_pool_demand, which is the largest.",
            ["pool", "term"],
            (([pool, term], n) for pool, own in demands.items() for term, n in vars(own).items()),
        )

    def _demand(self, pool: str, catalog: Catalog, wanted: Mapping[str, int]) -> Demand:
        settings = self._reconciler.settings
        live = self._reconciler.live
        ranks = sorted(
            rank_of(name, entry.priority, entry.created)
            for name in wanted
            if (entry := catalog.adapters[name]).pool == pool and entry.status.revision
        )
        own = {name: wanted[name] for *_, name in ranks}
        namespaces = {namespace_of(name) for name in own}
        caps = {namespace: settings.tenant(namespace).max_pins for namespace in namespaces}
        agents = [state.gauges for agent, state in live.items() if agent.pool == pool]
        return demand_of(settings.pools[pool], agents, grantable(own, caps))


def _pool_label(pool: str, settings: Settings) -> str:
    """A tenant may write any name there."""
    return pool if pool in settings.pools else ""


def _adapters(catalog: Catalog, settings: Settings) -> Metric:
    counts = Counter({(pool, "ready", "Ready"): 0 for pool in settings.pools})
    for entry in catalog.adapters.values():
        status = entry.status
        state = "ready" if status.ready.holds else "refused" if status.settled else "pending"
        counts[_pool_label(entry.pool, settings), state, status.ready.reason] += 1
    return gauges(
        f"{PREFIX}_adapters",
        "Adapters, by the reason of their condition Ready.",
        ["pool", "state", "reason"],
        counts.items(),
    )


def _pins(catalog: Catalog, settings: Settings, wanted: Mapping[str, int]) -> Iterator[Metric]:
    asked, held = (Counter({(pool,): 0 for pool in settings.pools}) for _ in range(2))
    unmet = Counter({(pool, reason): 0 for pool in settings.pools for reason in _UNMET_REASONS})
    for name, replicas in wanted.items():
        entry = catalog.adapters[name]
        pool = _pool_label(entry.pool, settings)
        status = entry.status
        asked[pool,] += replicas
        held[pool,] += status.pinned_replicas
        if replicas > status.pinned_replicas:
            unmet[pool, status.pinned.reason] += replicas - status.pinned_replicas
    yield gauges(f"{PREFIX}_pins_wanted", "Replicas of pinned adapters.", ["pool"], asked.items())
    yield gauges(f"{PREFIX}_pins_held", "Those that agents hold.", ["pool"], held.items())
    yield gauges(
        f"{PREFIX}_pins_unmet",
        "The rest, by the reason of their condition Pinned.",
        ["pool", "reason"],
        unmet.items(),
    )
