"""Turns the admin port's JSON into tables: the overview, one adapter, and requests."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from rich.console import RenderableType
from rich.text import Text

from lorakeet_cli.console import Table, line, seconds
from lorakeet_cli.status.client import AdminPort
from lorakeet_core.protocol.adapter import SUSPENDED
from lorakeet_core.protocol.digests import short_digest
from lorakeet_core.quantities import format_size
from lorakeet_core.types import Json

_TRAFFIC_HEADERS = ["Requests", "Failed", "Hit rate", "First token P50", "P90"]

_AGENT_HEADERS = ["Agent", "Up", "Running", "Waiting", "KV", "Adapters", "Resident (* pinned)"]
_ADAPTER_HEADERS = ["Adapter", "Ready", "Pins", "Priority", "Revision", "Size", "Message"]
_TIER_HEADERS = ["Tier", "Holds", "Of", "Hit tokens", "Saved", "Read back", "Written", "Notes"]
# An agent may hold hundreds of adapters, and its row names this many.
_MOST_RESIDENT = 8

_TERMS = {
    "router": "Router",
    "retries": "Failed tries",
    "network": "Network",
    "wait": "Wait",
    "queue": "Queue",
    "slotWait": "Slot",
    "adapterLoad": "Adapter",
    "restore": "Restore",
    "prefill": "Prefill",
    "firstToken": "First token",
}
_COSTS = {key: _TERMS[key] for key in ("queue", "slotWait", "adapterLoad", "restore", "prefill")}
_COSTS |= {"addedWork": "Added", "cost": "Cost"}


def failed(traffic: Json) -> int:
    return int(traffic["errors"] + traffic["refused"])


def causes(traffic: Json) -> str:
    commonest = sorted(traffic["causes"].items(), key=lambda each: -each[1])
    return ", ".join(f"{count:,} {cause}" for cause, count in commonest)


def _traffic_cells(traffic: Json) -> list[object]:
    rate = traffic["hitRate"]
    times = traffic["firstToken"] or {}
    counts = traffic["requests"], failed(traffic), None if rate is None else f"{rate:.0%}"
    return [*counts, seconds(times.get("p50")), seconds(times.get("p90"))]


def missing_routers(answer: Json) -> Iterator[Text]:
    if missing := answer["missingRouters"]:
        yield line(f"No answer from {', '.join(missing)}, whose requests are left out.", "yellow")


def overview(admin: AdminPort, most_adapters: int | None) -> Iterator[RenderableType]:
    """Yield the fleet's tables. With a limit, adapters come last, led by those in trouble."""
    fleet = admin.get("fleet") | admin.get("adapters")
    details = [*_tiers(fleet["agents"]), *_traffic(admin.get("traffic")), *_overrides(admin)]
    if not (fleet["agents"] or fleet["ready"]):
        yield line("Lorakeet is starting.")
        return
    adapters = fleet["adapters"]
    if most_adapters is None:
        yield Table(_ADAPTER_HEADERS, map(_adapter_row, adapters))
    if fleet["agents"]:
        yield Table(_AGENT_HEADERS, map(_agent_row, fleet["agents"]))
    else:
        yield line("No pool has an agent now, so requests wait for one.", "yellow")
    yield from details
    for problem in fleet["problems"]:
        yield line(f"{problem['where']}: {problem['message']}", "yellow")
    if most_adapters is not None:
        worst = sorted(adapters, key=_troubled_first)
        yield line(
            f"{sum(each['ready'] for each in adapters)} of {len(adapters)} adapters are ready."
        )
        yield Table(_ADAPTER_HEADERS, map(_adapter_row, worst[:most_adapters]))


def tenant_overview(admin: AdminPort, most_adapters: int | None) -> Iterator[RenderableType]:
    adapters = admin.get("adapters")["adapters"]
    adapters.sort(key=_troubled_first)
    yield line(f"The adapters and requests of tenant {admin.tenant}.", "bold")
    yield from _traffic(admin.get("traffic"))
    yield Table(_ADAPTER_HEADERS, map(_adapter_row, adapters[:most_adapters]))


def _troubled_first(adapter: Json) -> tuple[bool, bool]:
    return adapter["ready"] or adapter["reason"] == SUSPENDED, not adapter["message"]


def _adapter_row(adapter: Json) -> Sequence[object]:
    canary = adapter.get("canary")
    canary_share = f", {canary['percent']}% {short_digest(canary['revision'])}" if canary else ""
    return (
        adapter["name"],
        "yes" if adapter["ready"] else "no",
        adapter["pinnedReplicas"],
        adapter["priority"],
        short_digest(adapter["revision"] or "-") + canary_share,
        ", ".join(_traits(adapter)),
        adapter["message"],
    )


def _traits(adapter: Json) -> Iterator[str]:
    if adapter["deviceBytes"]:
        yield format_size(adapter["deviceBytes"])
    if adapter["activated"]:
        yield "activated"


def _agent_row(agent: Json) -> Sequence[object]:
    tiers = [_held(name, tier) for name, tier in agent["tiers"].items() if tier.get("size")]
    return (
        agent["name"],
        "yes" if agent["ready"] else "no",
        agent["running"],
        agent["waiting"],
        ", ".join(tiers) if tiers else format_size(agent["tiers"]["device"]["bytes"]),
        _adapter_room(agent),
        _residents(agent),
    )


def _adapter_room(agent: Json) -> str:
    count = len(agent["resident"])
    if agent["fixedSlots"]:
        return f"{count}/{agent['slots']} slots"
    memory = agent["adapterMemory"]
    used = format_size(memory["size"] - memory["free"])
    return f"{count} in {used} of {format_size(memory['size'])}"


def _residents(agent: Json) -> str:
    """Name the first few, led by those in use and then the pins."""
    pinned = set(agent["pinned"])
    in_use = set(agent["inUse"])
    names = sorted(agent["resident"], key=lambda name: (name not in in_use, name not in pinned))
    words = [
        name + ("*" if name in pinned else "") + (" (in use)" if name in in_use else "")
        for name in names[:_MOST_RESIDENT]
    ]
    if len(names) > _MOST_RESIDENT:
        words.append(f"and {len(names) - _MOST_RESIDENT:,} more")
    return " ".join(words)


def _held(name: str, tier: Json) -> str:
    return f"{name} {format_size(tier['bytes'])}" + (" (failing)" if tier["failing"] else "")


def _tiers(agents: Sequence[Json]) -> Iterator[RenderableType]:
    names = dict.fromkeys(name for agent in agents for name in agent["tiers"])
    tiers = {name: [agent["tiers"][name] for agent in agents] for name in names}
    if rows := [_tier_row(name, own) for name, own in tiers.items() if any(t["size"] for t in own)]:
        yield Table(_TIER_HEADERS, rows)


def _tier_row(name: str, tiers: Sequence[Json]) -> Sequence[object]:
    def total(key: str) -> float:
        return float(sum(tier[key] or 0 for tier in tiers))

    notes = [f"failing on {total('failing'):g}"] if total("failing") else []
    causes = dict.fromkeys(tier["stoppedBecause"] for tier in tiers)
    notes += (f"stopped: {cause}" for cause in causes if cause)
    if any(tier["budgetLeft"] is not None for tier in tiers):
        notes.append(f"{format_size(total('budgetLeft'))} of budget left")
    return (
        name,
        *(format_size(total(key)) for key in ("bytes", "size")),
        f"{total('hitTokens'):,.0f}",
        seconds(total("savedSeconds")),
        *(format_size(total(key)) for key in ("readBytes", "writtenBytes")),
        ", ".join(notes),
    )


def _traffic(traffic: Json) -> Iterator[RenderableType]:
    if (total := traffic["total"])["requests"]:
        rows = (
            [name, *_traffic_cells(own)] for name, own in (("all", total), *total["agents"].items())
        )
        yield Table(["Last 15 min", *_TRAFFIC_HEADERS], rows)
        if failed(total):
            yield line(f"Failed: {causes(total)}. `--usage failed` names the adapters.")
    yield from missing_routers(traffic)


def _overrides(admin: AdminPort) -> Iterator[RenderableType]:
    for pool in admin.get("settings")["pools"]:
        for setting in pool["settings"]:
            if setting["override"] is not None:
                now, before = (_spelled(setting[key]) for key in ("override", "configured"))
                change = f"{setting['key']} is overridden to {now}, from {before}"
                yield line(f"pool {pool['name']}: {change}", "yellow")
        for agent in pool["agents"]:
            for key, cause in agent["refusals"].items():
                yield line(f"{agent['name']} refuses the override of {key}: {cause}", "yellow")


def _spelled(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def adapter_detail(adapter: Json) -> Iterator[RenderableType]:
    facts = [f"pool {adapter['pool']}", f"priority {adapter['priority']}", *_traits(adapter)]
    for label, key in (("also called", "aliases"), ("shared with", "sharedWith")):
        if adapter[key]:
            facts.append(f"{label} {', '.join(adapter[key])}")
    yield line(f"{adapter['name']}: {'; '.join(facts)}", "bold")
    keys = ("type", "status", "reason", "message")
    rows = ([condition[key] for key in keys] for condition in adapter["conditions"])
    yield Table(["Condition", "Holds", "Reason", "Message"], rows)
    if adapter["holdings"]:
        yield Table(["Agent", "Side", "Where", "State"], map(_holding_row, adapter["holdings"]))
    if adapter["revision"]:
        yield Table(["Side", "Share", "Revision", *_TRAFFIC_HEADERS], _side_rows(adapter))
        traffic = adapter["traffic"]
        if since := traffic["since"]:
            yield line(f"Requests since {datetime.fromtimestamp(since):%H:%M:%S}.", "dim")
        for side in ("stable", "canary"):
            if traffic[side] and failed(traffic[side]):
                yield line(f"Failed on the {side} side: {causes(traffic[side])}", "yellow")
    yield from missing_routers(adapter)


def history(adapters: Iterable[Json]) -> RenderableType:
    rows = (
        (each["name"], p["digest"], f"{p['time'][:19]}Z", p["copies"], p["version"], p["uri"])
        for each in adapters
        for p in each.get("history", ())
    )
    return Table(["Adapter", "Digest", "Since", "Copies", "Version", "Uri"], rows)


def _holding_row(held: Json) -> list[object]:
    states = [label for label, key in (("pinned", "pinned"), ("in use", "inUse")) if held.get(key)]
    if held["failure"]:
        states.append(held["failure"])
    return [held["agent"], held["side"], held["level"], ", ".join(states)]


def _side_rows(adapter: Json) -> Iterator[list[object]]:
    sides = {"stable": (100, adapter["revision"])}
    if canary := adapter["canary"]:
        sides["stable"] = 100 - canary["percent"], adapter["revision"]
        sides["canary"] = canary["percent"], canary["revision"]
    for side, (percent, revision) in sides.items():
        traffic = _traffic_cells(adapter["traffic"][side])
        yield [side, f"{percent}%", short_digest(revision), *traffic]


def request_list(answer: Json) -> Iterator[RenderableType]:
    requests = answer["requests"]
    headers = ["Request", "Time", "First token", "Outcome", "Model"]
    if any(request["clientRequestId"] for request in requests):
        headers.append("Client id")
    rows = (
        (
            request["id"],
            f"{datetime.fromtimestamp(request['time']):%H:%M:%S}",
            seconds(request["firstTokenSeconds"]),
            request["outcome"],
            request["model"],
            request["clientRequestId"],
        )[: len(headers)]
        for request in requests
    )
    yield Table(headers, rows)
    if answer["hasMore"]:
        yield line(f"Only these {len(requests)} are shown. --request ID finds any other.", "dim")
    yield from missing_routers(answer)


def request_detail(request: Json) -> Iterator[RenderableType]:
    keys = "clientRequestId", "model", "side", "tenant", "router", "traceId"
    facts = {key: request[key] for key in keys}
    facts["device time"] = seconds(request["deviceSeconds"] or None)
    yield line(f"Request {request['id']}: {request['outcome']}", "bold")
    yield line(", ".join(f"{key} {value}" for key, value in facts.items() if value), "dim")
    yield line(request["verdict"])
    if actual := request["actual"]:
        # A tenant is told of no prediction, and of fewer terms.
        predicted = request.get("predicted", {})
        rows = [
            (label, seconds(predicted.get(key)), seconds(actual[key]))
            for key, label in _TERMS.items()
            if key in actual and (key != "retries" or actual[key])
        ]
        tiers = ", ".join(f"{count} {tier}" for tier, count in actual["hitsByTier"].items())
        hits = f"{actual['hitTokens']} of {request['promptTokens']}"
        if tiers:
            hits += f" ({tiers})"
        rows.append(("Cached tokens", predicted.get("hitTokens"), hits))
        rows.append(("Adapter was in", predicted.get("adapterLevel"), actual.get("adapterLevel")))
        yield Table(["", "Predicted", "Actual"], rows)
    if request.get("choice"):
        yield line(request["choice"])
    for attempt in request.get("attempts", ()):
        yield Table(
            ["Agent (* chosen)", "Hits", *_COSTS.values()], map(_costs, attempt["candidates"])
        )
        if attempt["failure"]:
            yield line(f"{attempt['agent']} failed it: {attempt['failure']}", "yellow")


def _costs(candidate: Json) -> list[object]:
    name = f"{candidate['agent']}*" if candidate["chosen"] else candidate["agent"]
    return [name, candidate["hitTokens"], *(seconds(candidate[key]) for key in _COSTS)]
