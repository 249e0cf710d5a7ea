"""The whole fleet: adapters, agents, tiers, traffic and overrides."""
# MERGED One adapter in detail, and the history of all.
# MERGED A list of requests, and one's explanation.
# MERGED What several of the tables say of requests.

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from rich.console import RenderableType
from rich.text import Text

from lorakeet_cli.console import line, seconds, table
from lorakeet_cli.status.client import AdminPort
from lorakeet_core.protocol.digests import short_digest
from lorakeet_core.quantities import format_size
from lorakeet_core.types import Json

TALLY_HEADERS = ["Requests", "Errors", "Hit rate", "First token P50", "P90"]

_AGENT_HEADERS = ["Agent", "Up", "Running", "Waiting", "KV", "Slots", "Resident (* pinned)"]
_ADAPTER_HEADERS = ["Adapter", "Ready", "Pins", "Priority", "Revision", "Message"]
_TIER_HEADERS = ["Tier", "Holds", "Of", "Hit tokens", "Saved", "Read back", "Written", "Notes"]

_TERMS = {
    "router": "Router",
    "retries": "Failed tries",
    "network": "Network",
    "queue": "Queue",
    "slotWait": "Slot",
    "adapterLoad": "Adapter",
    "restore": "Restore",
    "prefill": "Prefill",
    "firstToken": "First token",
}
_COSTS = {key: _TERMS[key] for key in ("queue", "slotWait", "adapterLoad", "restore", "prefill")}


def tally_cells(tally: Json) -> list[object]:
    rate = tally["hitRate"]
    times = tally["firstToken"] or {}
    counts = tally["requests"], tally["errors"], None if rate is None else f"{rate:.0%}"
    return [*counts, seconds(times.get("p50")), seconds(times.get("p90"))]


def missing_routers(answer: Json) -> Iterator[Text]:
    if missing := answer["missingRouters"]:
        yield line(f"No answer from {', '.join(missing)}, whose requests are left out.", "yellow")


def overview(admin: AdminPort, most_adapters: int | None) -> Iterator[RenderableType]:
    """With a limit, adapters come last, and those in trouble are the first of them."""
    fleet = admin.get("fleet") | admin.get("adapters")
    details = [*_tiers(fleet["agents"]), *_traffic(admin.get("traffic")), *_overrides(admin)]
    if not fleet["agents"]:
        yield line("Lorakeet is starting.")
        return
    adapters = fleet["adapters"]
    if most_adapters is None:
        yield table(_ADAPTER_HEADERS, map(_adapter_row, adapters))
    yield table(_AGENT_HEADERS, map(_agent_row, fleet["agents"]))
    yield from details
    for problem in fleet["problems"]:
        yield line(f"{problem['where']}: {problem['message']}", "yellow")
    if most_adapters is not None:
        worst = sorted(adapters, key=lambda each: (each["ready"], not each["message"]))
        yield line(
            f"{sum(each['ready'] for each in adapters)} of {len(adapters)} adapters are ready."
        )
        yield table(_ADAPTER_HEADERS, map(_adapter_row, worst[:most_adapters]))


def _adapter_row(adapter: Json) -> Sequence[object]:
    canary = adapter.get("canary")
    tried = f", {canary['percent']}% {short_digest(canary['revision'])}" if canary else ""
    return (
        adapter["name"],
        "yes" if adapter["ready"] else "no",
        adapter["pinnedReplicas"],
        adapter["priority"],
        short_digest(adapter["revision"] or "-") + tried,
        adapter["message"],
    )


def _agent_row(agent: Json) -> Sequence[object]:
    in_use = agent.get("inUse", ())
    return (
        agent["name"],
        "yes" if agent["ready"] else "no",
        agent["running"],
        agent["waiting"],
        ", ".join(_held(name, tier) for name, tier in agent["tiers"].items() if tier.get("size"))
        or format_size(agent["tiers"]["device"]["bytes"]),
        f"{len(agent['resident'])}/{agent['slots']}",
        " ".join(
            name + "*" * (name in agent["pinned"]) + " (in use)" * (name in in_use)
            for name in agent["resident"]
        ),
    )


def _held(name: str, tier: Json) -> str:
    return f"{name} {format_size(tier['bytes'])}" + (" (failing)" if tier["failing"] else "")


def _tiers(agents: Sequence[Json]) -> Iterator[RenderableType]:
    names = dict.fromkeys(name for agent in agents for name in agent["tiers"])
    tiers = {name: [agent["tiers"][name] for agent in agents] for name in names}
    if rows := [_tier_row(name, own) for name, own in tiers.items() if any(t["size"] for t in own)]:
        yield table(_TIER_HEADERS, rows)


def _tier_row(name: str, tiers: Sequence[Json]) -> Sequence[object]:
    def total(key: str) -> float:
        return float(sum(tier[key] or 0 for tier in tiers))

    notes = [f"failing on {total('failing'):g}"] * bool(total("failing"))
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
            [name, *tally_cells(own)] for name, own in (("all", total), *total["agents"].items())
        )
        yield table(["Last 15 min", *TALLY_HEADERS], rows)
    yield from missing_routers(traffic)


def _overrides(admin: AdminPort) -> Iterator[RenderableType]:
    for pool in admin.get("settings")["pools"]:
        for setting in pool["settings"]:
            if setting["override"] is not None:
                now, before = (_spelled(setting[key]) for key in ("override", "configured"))
                news = f"{setting['key']} is overridden to {now}, from {before}"
                yield line(f"pool {pool['name']}: {news}", "yellow")
        for agent in pool["agents"]:
            for key, cause in agent["refusals"].items():
                yield line(f"{agent['name']} refuses the override of {key}: {cause}", "yellow")


def _spelled(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def detail(adapter: Json) -> Iterator[RenderableType]:
    facts = [f"pool {adapter['pool']}", f"priority {adapter['priority']}"]
    for label, key in (("also called", "aliases"), ("shared with", "sharedWith")):
        facts += [f"{label} {', '.join(adapter[key])}"] * bool(adapter[key])
    yield line(f"{adapter['name']}: {'; '.join(facts)}", "bold")
    keys = ("type", "status", "reason", "message")
    rows = ([condition[key] for key in keys] for condition in adapter["conditions"])
    yield table(["Condition", "Holds", "Reason", "Message"], rows)
    if adapter["holdings"]:
        yield table(["Agent", "Side", "Where", "State"], map(_holding_row, adapter["holdings"]))
    if adapter["revision"]:
        yield table(["Side", "Share", "Revision", *TALLY_HEADERS], _side_rows(adapter))
    yield from missing_routers(adapter)


def history(adapters: Iterable[Json]) -> RenderableType:
    rows = (
        (each["name"], p["digest"], f"{p['time'][:19]}Z", p["copies"], p["version"], p["uri"])
        for each in adapters
        for p in each.get("history", ())
    )
    return table(["Adapter", "Digest", "Since", "Copies", "Version", "Uri"], rows)


def _holding_row(held: Json) -> list[object]:
    states = ("pinned" * held["pinned"], "in use" * held["inUse"], held["failure"])
    return [held["agent"], held["side"], held["level"], ", ".join(filter(None, states))]


def _side_rows(adapter: Json) -> Iterator[list[object]]:
    canary = adapter["canary"]
    sides = {"stable": (100 - (canary["percent"] if canary else 0), adapter["revision"])}
    if canary:
        sides["canary"] = canary["percent"], canary["revision"]
    for side, (percent, revision) in sides.items():
        yield [side, f"{percent}%", short_digest(revision), *tally_cells(adapter["traffic"][side])]


_COSTS |= {"addedWork": "Added", "cost": "Cost"}


def listing(answer: Json) -> Iterator[RenderableType]:
    rows = (
        (
            request["id"],
            f"{datetime.fromtimestamp(request['time']):%H:%M:%S}",
            seconds(request["firstTokenSeconds"]),
            request["outcome"],
            request["model"],
        )
        for request in answer["requests"]
    )
    yield table(["Request", "Time", "First token", "Outcome", "Model"], rows)
    yield from missing_routers(answer)


def explanation(request: Json) -> Iterator[RenderableType]:
    facts = {key: request[key] for key in ("model", "side", "tenant", "router", "traceId")}
    yield line(f"Request {request['id']}: {request['outcome']}", "bold")
    yield line(", ".join(f"{key} {value}" for key, value in facts.items() if value), "dim")
    yield line(request["verdict"])
    if actual := request["actual"]:
        predicted = request["predicted"]
        rows = [
            (label, seconds(predicted.get(key)), seconds(actual[key]))
            for key, label in _TERMS.items()
            if key != "retries" or actual[key]
        ]
        tiers = ", ".join(f"{count} {tier}" for tier, count in actual["hitsByTier"].items())
        hits = f"{actual['hitTokens']} of {request['promptTokens']}" + f" ({tiers})" * bool(tiers)
        rows.append(("Cached tokens", predicted["hitTokens"], hits))
        rows.append(("Adapter was in", predicted["adapterLevel"], actual["adapterLevel"]))
        yield table(["", "Predicted", "Actual"], rows)
    if request["choice"]:
        yield line(request["choice"])
    for attempt in request["attempts"]:
        yield table(
            ["Agent (* chosen)", "Hits", *_COSTS.values()], map(_costs, attempt["candidates"])
        )
        if attempt["failure"]:
            yield line(f"{attempt['agent']} failed it: {attempt['failure']}", "yellow")


def _costs(candidate: Json) -> list[object]:
    name = candidate["agent"] + "*" * candidate["chosen"]
    return [name, candidate["hitTokens"], *(seconds(candidate[key]) for key in _COSTS)]
