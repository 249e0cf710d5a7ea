"""Runs one simulation, or searches over several, and shows the figures."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from rich.console import Console, RenderableType

from lorakeet_cli.console import line, percentile_table, progress
from lorakeet_cli.simulator.adapters import DiskTooSmall
from lorakeet_cli.simulator.cluster import Outcome, simulate
from lorakeet_cli.simulator.scenario import Scenario
from lorakeet_cli.traffic.traces import Trace
from lorakeet_core.config.layers import build_settings
from lorakeet_core.config.settings import GIB
from lorakeet_core.errors import SetupError
from lorakeet_core.quantities import format_seconds, format_size
from lorakeet_core.types import Json
from lorakeet_node_agent.admission.adapter_memory import MIN_AUTO_SLOTS

_FIRST_STRIDE = 1.15
MAX_AGENTS = 1024
_MAX_SLOTS = 256
_SPEEDUP_STEPS = 2**20


@dataclass(frozen=True)
class Limits:
    first_token: float
    """The P90 of the time to the first token."""
    token: float = math.inf
    """The median of replies' mean times for each later token."""


class Bound:
    """Holds one simulation to the limits, and ends it once too many requests have been slow."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._slow = 0

    def may_hold(self, outcome: Outcome) -> bool:
        self._slow += outcome.first_tokens[-1] > self._limits.first_token
        return self._has_few_slow(outcome)

    def holds(self, outcome: Outcome) -> bool:
        slow_replies = sum(gap > self._limits.token for gap in outcome.gaps)
        return self._has_few_slow(outcome) and slow_replies <= len(outcome.gaps) // 2

    def _has_few_slow(self, outcome: Outcome) -> bool:
        return self._slow + outcome.too_long <= outcome.requests // 10


def least(
    holds: Callable[[int], bool], start: int, low: int, high: int, within: float
) -> int | None:
    """Find the least value that holds, up to a fraction `within` more, or None if none does."""
    failing = low - 1
    enough = high + 1
    guess = min(max(start, low), high)
    stride = _FIRST_STRIDE
    while enough - failing > 1 and (failing < low or enough > high):
        if holds(guess):
            enough = guess
            guess = max(min(int(guess / stride), guess - 1), low)
        else:
            failing = guess
            guess = min(max(int(guess * stride), guess + 1), high)
        stride = min(stride**2, 4)
    if enough > high:
        return None
    while enough - failing > max(within * enough, 1):
        middle = (failing + enough) // 2
        if holds(middle):
            enough = middle
        else:
            failing = middle
    return enough


@dataclass(frozen=True)
class Trial:
    trace: Trace
    scenario: Scenario
    speedup: float = 1.0


@dataclass(frozen=True)
class _Dimension:
    """A setting to search over, in whole steps. More steps must never make a request slower."""

    start: int
    low: int
    high: int
    trial: Callable[[int], Trial]
    value: Callable[[int], float]
    shown: Callable[[float], str] = "{:,.4g}".format


def run_once(trial: Trial, title: str = "Simulating", bound: Bound | None = None) -> Outcome:
    with progress(title, len(trial.trace.requests)) as show:

        def go_on(outcome: Outcome) -> bool:
            show(len(outcome.first_tokens), "")
            return bound is None or bound.may_hold(outcome)

        return simulate(trial.trace.sped_up(trial.speedup), trial.scenario, go_on)


def find(
    what: str, limits: Limits, first: Trial, within: float = 0.02
) -> tuple[Trial, Outcome, float]:
    """Find the least of `what` that keeps within the limits, or the highest speed-up."""
    dimension = _dimension(what, first)
    outcomes = {}

    def holds(steps: int) -> bool:
        title = f"Trying {what} {dimension.shown(dimension.value(steps))}"
        bound = Bound(limits)
        try:
            outcomes[steps] = run_once(dimension.trial(steps), title, bound)
        except DiskTooSmall:
            if what != "agents" or steps == dimension.high:
                raise
            return False
        return bound.holds(outcomes[steps])

    if (steps := least(holds, dimension.start, dimension.low, dimension.high, within)) is None:
        most = dimension.shown(dimension.value(dimension.high))
        cause = (
            f"even with {what} at {most}, over a tenth of the requests are too long "
            f"or take more than {format_seconds(limits.first_token)}"
        )
        if limits.token < math.inf:
            cause += f", or most replies take more than {format_seconds(limits.token)} a token"
        raise SetupError(cause)
    return dimension.trial(steps), outcomes[steps], dimension.value(steps)


def _dimension(what: str, first: Trial) -> _Dimension:
    scenario = first.scenario

    def changed(**fields: Any) -> Trial:
        return replace(first, scenario=replace(scenario, **fields))

    def setting(unit: int) -> Callable[[int], Trial]:
        given = scenario.settings.model_dump(by_alias=True, exclude_unset=True)
        return lambda steps: changed(
            settings=build_settings(given, [f"{what}={steps * unit}"], model=None, default_model="")
        )

    if what == "agents":
        return _Dimension(scenario.agents, 1, MAX_AGENTS, lambda n: changed(agents=n), int)
    if what == "slots":
        pool = scenario.pool
        fewest = (pool.max_pinned or 0) + 1
        start = pool.fixed_slots or MIN_AUTO_SLOTS
        most = _MAX_SLOTS
        if not (pool.kv.device.size or pool.adapters.device_size or scenario.profile.adapter_room):
            # Slots take their memory from KV, so too many would make requests slower again.
            half = scenario.profile.total_bytes // 2
            most = min(most, half // scenario.memory.adapters.largest_bytes)
        return _Dimension(start, fewest, max(start, fewest, most), setting(1), int)
    if what == "kv.ram.size":
        if not scenario.pool.kv.ram.enabled:
            raise SetupError("--find kv.ram.size needs kv.ram.enabled")
        unit = min(GIB, 1 << (4 * scenario.block_bytes).bit_length())
        start = scenario.tiers.ram.size // unit
        most = 2**14 * GIB // unit
        return _Dimension(start, 0, most, setting(unit), lambda steps: steps * unit, format_size)

    def speedup(steps: int) -> float:
        return _SPEEDUP_STEPS / steps

    def faster(steps: int) -> Trial:
        return replace(first, speedup=speedup(steps))

    start = round(_SPEEDUP_STEPS / first.speedup)
    return _Dimension(start, _SPEEDUP_STEPS // 2**12, _SPEEDUP_STEPS * 2**8, faster, speedup)


def describe(trial: Trial, outcome: Outcome) -> Json:
    scenario = trial.scenario
    trace = trial.trace
    tiers = scenario.tiers
    seconds = trace.seconds / trial.speedup
    sizes = {"device": scenario.device_blocks * scenario.block_bytes, "ram": tiers.ram.size}
    return outcome.as_json() | {
        "simulated": True,
        "bestHitRate": trace.best_hit_rate(),
        "seconds": seconds,
        "speedup": trial.speedup,
        "policy": scenario.settings.routing.policy,
        "agents": scenario.agents,
        "adapters": len(trace.adapters),
        "slots": scenario.pool.slots,
        "maxSeqs": scenario.max_seqs,
        "adapterRoom": scenario.memory.adapters.room.bytes,
        "lendsKv": scenario.memory.is_shared,
        "kvBytes": sizes | {disk.name: disk.size for disk in tiers.disks},
        "stateDelay": scenario.state_delay,
        "profile": scenario.profile.model_dump(by_alias=True),
    }


def show(figures: Json, profile_name: str, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        Console().print(*_report(figures, profile_name), sep="\n")


def _report(figures: Json, profile_name: str) -> Iterator[RenderableType]:
    if found := figures.get("found"):
        value = found["value"]
        value = format_size(value) if found["what"] == "kv.ram.size" else f"{value:.4g}"
        most = "highest" if found["what"] == "speedup" else "least"
        bound = format_seconds(found["p90"])
        if found["tpot"] is not None:
            bound += f" and a median token within {format_seconds(found['tpot'])}"
        yield line(f"The {most} {found['what']} for a P90 within {bound}: {value}", "bold")
    yield line(
        f"Simulated: {figures['requests']:,} requests in {format_seconds(figures['seconds'])}, "
        f"{figures['adapters']:,} adapters, policy {figures['policy']}"
    )
    sizes = ", ".join(f"{format_size(size)} {tier}" for tier, size in figures["kvBytes"].items())
    yield line(f"{figures['agents']} agent(s), each with KV of {sizes}")
    room = format_size(figures["adapterRoom"])
    lent = ", which the device's KV lends" if figures["lendsKv"] else ""
    yield line(f"Slots: {figures['slots']}, in {room}{lent}. Batches of {figures['maxSeqs']}")
    yield line(f"Rates: {profile_name}. State comes {format_seconds(figures['stateDelay'])} late")
    rows = {"First token": "ttft", "Each later one": "tpot", "Between tokens": "tbt"}
    yield percentile_table({title: figures[key] for title, key in rows.items()})
    shares = (f"{rate:.1%} {tier}" for tier, rate in figures["hitRateByTier"].items() if rate)
    yield line(
        f"Hit rate  {figures['hitRate']:.1%} ({', '.join(shares) or 'none'}); "
        f"a cache without a limit has {figures['bestHitRate']:.1%}"
    )
    if count := figures["pinsWithoutSlot"]:
        yield line(f"{count:,} pins have no slot: add slots or agents, or raise maxPinned", "red")
    if count := figures["tooLong"]:
        yield line(f"{count:,} requests are refused as too long for the context or device", "red")
