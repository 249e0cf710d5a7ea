"""The agent's Prometheus metrics. Anyone may read them, so no label names a tenant or adapter."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet_core import errors
from lorakeet_core.protocol.common import DEVICE, AdapterLocation
from lorakeet_core.protocol.footprint import UNLIMITED, Footprint
from lorakeet_core.protocol.generate import Output
from lorakeet_core.protocol.state_stream import TierStats
from lorakeet_core.telemetry import metrics
from lorakeet_core.telemetry.metrics import tier_families
from lorakeet_node_agent.admission.slot_table import SlotTable
from lorakeet_node_agent.agent import Agent
from lorakeet_node_agent.requests.manager import ActiveRequest
from lorakeet_node_agent.stats import WAITS

PREFIX = "lorakeet_agent"
_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)

# These start at 0, since `rate` cannot see the rise with which a series appears.
_FAILURES = (
    errors.RequestError,
    errors.BadRequest,
    errors.ContextTooLong,
    errors.Overloaded,
    errors.WaitedTooLong,
    errors.Unavailable,
    errors.UnknownRevision,
)
_OUTCOMES = ("ok", "aborted", *(failure.code for failure in _FAILURES))
_DROPS = (
    *("full", "short", "budget", "queue", "memory", "expired"),
    *("superseded", "deleted", "other_model", "damaged", "failing"),
)
_FAULTS = ("damaged", "missing", "read", "timeout", "slow", "no_space", "read_only", "write")
_ORIGINS: dict[AdapterLocation, str] = {"ram": "ram", "disk": "disk", "absent": "remote"}


class AgentMetrics(Collector):
    def __init__(self, agent: Agent, pool: str) -> None:
        self._agent = agent
        self._labels = {"pool": pool, "agent": agent.info.name}
        self._registry = CollectorRegistry()
        ProcessCollector(PREFIX, registry=self._registry)
        agent.requests.observers.append(_RequestMetrics(self._registry))

    def collect(self) -> Iterator[Metric]:
        for family in (*_state_metrics(self._agent), *self._registry.collect()):
            family.samples = [
                sample._replace(labels=self._labels | sample.labels)
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
            yield family


class _RequestMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, PREFIX, registry=registry)

        def histogram(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(name, text, labels, PREFIX, registry=registry, buckets=_BUCKETS)

        self._ended = counter("requests", "Requests that have ended.", "outcome")
        for outcome in _OUTCOMES:
            self._ended.labels(outcome)
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self._cached = counter("cached_tokens", "Prompt tokens served from a cache.")
        self._output = counter("output_tokens", "Tokens generated.")
        self._first_token = histogram(
            "time_to_first_token_seconds", "From a request's arrival here to its first token."
        )
        waits = histogram("wait_seconds", "Each request's time to first token, by cause.", "wait")
        self._waits = {wait: waits.labels(wait) for wait in WAITS}

    def note_tokens(self, active: ActiveRequest, output: Output) -> None:
        self._output.inc(len(output.tokens))
        if timings := output.timings:
            self._prompt.inc(len(active.request.prompt))
            self._first_token.observe(sum(getattr(timings, wait) for wait in WAITS))
            for wait, histogram in self._waits.items():
                histogram.observe(getattr(timings, wait))

    def note_end(self, active: ActiveRequest) -> None:
        self._ended.labels(active.outcome).inc()
        self._cached.inc(active.cached_tokens)


def _state_metrics(agent: Agent) -> Iterator[Metric]:
    gauges = agent.gauges()
    pool = agent.pool
    store = agent.store
    ram = agent.pool.loader.ram
    slot_table = pool.admission.slots
    overrides = agent.reconciler.received.overrides if agent.reconciler.received else {}
    for name, text, value in (
        ("requests_running", "Requests that have a seat in the batch.", gauges.running),
        ("requests_waiting", "Requests that wait for a seat or an adapter.", gauges.waiting),
        ("seats", "The most requests that may run at once.", agent.info.max_seqs),
        ("prefill_token_seconds", "To compute one prompt token.", gauges.rates.prefill_token),
        ("adapter_store_bytes", "Adapters' files on its disk.", store.bytes),
        ("adapter_store_size_bytes", "The most that its disk may hold.", store.limit),
        ("adapter_ram_bytes", "Adapters' weights in host RAM.", ram.bytes),
        ("adapter_ram_size_bytes", "The most that host RAM may hold.", ram.limit),
        ("overrides", "Settings that are overridden live.", len(overrides)),
    ):
        yield GaugeMetricFamily(f"{PREFIX}_{name}", text, value)
    for name, text, value in (
        ("adapter_evictions", "Adapters put out of their slots.", slot_table.evictions),
        ("pauses", "Replies paused to make room for another tenant.", pool.admission.pauses),
        ("adapter_load_failures", "Failed tries to fetch, read or load.", pool.load_failures),
    ):
        yield CounterMetricFamily(f"{PREFIX}_{name}", text, value)
    yield from _adapter_memory(slot_table)
    yield metrics.counters(
        f"{PREFIX}_adapter_loads",
        "Loads into a slot, by where the adapter was when it was needed.",
        ["origin"],
        (([origin], pool.loads_by_origin[location]) for location, origin in _ORIGINS.items()),
    )
    tiers = [([tier], _from_zero(tier, stats)) for tier, stats in gauges.tiers.items()]
    yield from tier_families(f"{PREFIX}_kv", ["tier"], tiers)


def _adapter_memory(table: SlotTable) -> Iterator[Metric]:
    taken = _taken_by_state(table)
    slots = {state: each.slots for state, each in taken.items()} | {"empty": _empty_slots(table)}
    yield metrics.gauges(
        f"{PREFIX}_slots",
        "Adapter slots, by state. Only those that the free memory could fill count as empty.",
        ["state"],
        (([state], count) for state, count in slots.items()),
    )
    size = table.memory.room.usable_bytes(table.used)
    if size >= UNLIMITED:
        return
    name = f"{PREFIX}_adapter_memory"
    sizes = {state: each.bytes for state, each in taken.items()} | {"free": size - table.used.bytes}
    yield metrics.gauges(
        f"{name}_bytes",
        "The device's memory for adapters, by state.",
        ["state"],
        (([state], count) for state, count in sizes.items()),
    )
    yield GaugeMetricFamily(f"{name}_size_bytes", "The most that adapters may take.", size)
    pin_size = table.pin_room.usable_bytes(taken["pinned"]) if table.pin_room.slots else 0
    yield GaugeMetricFamily(f"{name}_pin_size_bytes", "The most that pins may take.", pin_size)


def _taken_by_state(table: SlotTable) -> Mapping[str, Footprint]:
    """Count each slot in the first state that fits it, so that the states add up."""
    states: dict[str, list[Footprint]] = {"pinned": [], "in_use": [], "idle": []}
    for slot in table:
        if slot.revision in table.pins:
            states["pinned"].append(slot.footprint)
        elif slot.users or slot.loading:
            states["in_use"].append(slot.footprint)
        else:
            states["idle"].append(slot.footprint)
    return {state: Footprint.total(footprints) for state, footprints in states.items()}


def _empty_slots(table: SlotTable) -> int:
    """Return how many more adapters would fit, if their matrices were like the loaded ones'."""
    used = table.used
    typical = used.lora_bytes // used.slots if used.slots else table.memory.largest_bytes
    return Footprint.of_adapter(typical).times_in(table.memory.room.minus(used))


def _from_zero(tier: str, stats: TierStats) -> TierStats:
    if tier == DEVICE:
        return stats
    drops = dict.fromkeys(_DROPS, 0) | stats.drops
    return replace(stats, drops=drops, faults=dict.fromkeys(_FAULTS, 0) | stats.faults)
