"""The operator's metrics. Anyone may read them, so no label names a tenant or adapter."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from prometheus_client.core import GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from lorakeet_core.config.settings import Settings
from lorakeet_core.names import namespace_of
from lorakeet_core.protocol.adapter import AdapterStatus
from lorakeet_core.protocol.catalog import Catalog
from lorakeet_core.protocol.footprint import ONE_SLOT
from lorakeet_core.telemetry.metrics import gauges
from lorakeet_operator.planner.claims import rank_of
from lorakeet_operator.planner.demand import Demand, demand_of, grantable
from lorakeet_operator.planner.plan import Plan
from lorakeet_operator.planner.status import PIN_SHORTFALLS
from lorakeet_operator.reconciler import Reconciler

PREFIX = "lorakeet_operator"
_UNMET_REASONS = ("Pinning", "NoRevision", *PIN_SHORTFALLS)


class ReconcilerMetrics(Collector):
    """A standby has no reconciler and reports no fleet, so that a sum over operators is right."""

    def __init__(self, reconciler: Reconciler | None) -> None:
        self._reconciler = reconciler

    def collect(self) -> Iterator[Metric]:
        reconciler = self._reconciler
        leads = reconciler is not None
        yield GaugeMetricFamily(f"{PREFIX}_leader", "Whether this operator leads.", leads)
        if reconciler is None:
            return
        yield SummaryMetricFamily(
            f"{PREFIX}_reconcile_seconds",
            "Passes of the planner, since it began to lead.",
            reconciler.passes,
            reconciler.pass_seconds,
        )
        failing = (([task], is_failing()) for task, is_failing in reconciler.failing.items())
        yield gauges(
            f"{PREFIX}_failing", "Whether a task fails, and is retried.", ["task"], failing
        )
        # Before its first pass it would report an empty fleet, and an autoscaler would act on that.
        if catalog := reconciler.published:
            # They are all computed at once, since a pass may come between two yields.
            yield from list(_fleet(reconciler, catalog))


def _fleet(reconciler: Reconciler, catalog: Catalog) -> Iterator[Metric]:
    settings = reconciler.settings
    wanted = {
        name: record.spec.replicas
        for name, record in reconciler.plan.records.items()
        if record.spec and record.wants_pins and name in catalog.adapters
    }
    yield _adapters(catalog, settings)
    yield from _pins(catalog, settings, wanted)
    for name, text, agents in (
        ("expected", "Agents that have a pod or a process.", catalog.agents),
        ("up", "Agents whose stream is open.", reconciler.agent_watch.live),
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
    demands = {pool: _demand(reconciler, pool, catalog, wanted) for pool in settings.pools}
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


def _demand(
    reconciler: Reconciler, pool: str, catalog: Catalog, wanted: Mapping[str, int]
) -> Demand:
    settings = reconciler.settings
    live = reconciler.agent_watch.live
    ranks = sorted(
        rank_of(name, entry.priority, entry.created)
        for name in wanted
        if (entry := catalog.adapters[name]).pool == pool and entry.status.revision
    )
    capacity = reconciler.capacity_of(pool)
    sizes = {
        name: record.serving.footprint
        for name, record in reconciler.plan.records.items()
        if record.serving and record.serving.footprint
    }
    # No number of agents would hold a pin that is too large for one.
    own = {n: wanted[n] for *_, n in ranks if sizes.get(n, ONE_SLOT).fits_in(capacity.pins)}
    namespaces = {namespace_of(name) for name in own}
    caps = {namespace: settings.tenant(namespace).max_pins for namespace in namespaces}
    agents = [state.gauges for agent, state in live.items() if agent.pool == pool]
    demand = demand_of(capacity, agents, grantable(own, caps), sizes)
    return replace(demand, rollouts=float(_is_rolling_out(reconciler.plan, pool)))


def _is_rolling_out(plan: Plan, pool: str) -> bool:
    return any(
        rollout.origin.pool == pool
        for name, status in plan.statuses.items()
        if not status.settled
        for rollout in plan.records[name].rollouts
    )


def _pool_label(pool: str, settings: Settings) -> str:
    # A tenant may write any name as the pool, and no label may show what a tenant wrote.
    return pool if pool in settings.pools else ""


def _state(status: AdapterStatus) -> str:
    if status.readiness != "not_ready":
        return status.readiness
    return "refused" if status.settled else "pending"


def _adapters(catalog: Catalog, settings: Settings) -> Metric:
    counts = Counter({(pool, "ready", "Ready"): 0 for pool in settings.pools})
    for entry in catalog.adapters.values():
        status = entry.status
        counts[_pool_label(entry.pool, settings), _state(status), status.ready.reason] += 1
    return gauges(
        f"{PREFIX}_adapters",
        "Adapters, by the reason of their condition Ready.",
        ["pool", "state", "reason"],
        counts.items(),
    )


def _pins(catalog: Catalog, settings: Settings, wanted: Mapping[str, int]) -> Iterator[Metric]:
    asked = Counter({(pool,): 0 for pool in settings.pools})
    held = asked.copy()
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
