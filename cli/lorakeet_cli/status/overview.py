"""The whole fleet: adapters, agents, tiers, traffic and overrides."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from lorakeet_cli.cells import line, seconds, table
from lorakeet_cli.status.admin_port import AdminPort, Json, OlderRouter
from lorakeet_cli.status.tallies import TALLY_HEADERS, missing_routers, tally_cells
from lorakeet_core.digests import short_digest
from lorakeet_core.quantities import format_size

_AGENT_HEADERS = ["Agent", "Up", "Running", "Waiting", "KV", "Slots", "Resident (* pinned)"]
_ADAPTER_HEADERS = ["Adapter", "Ready", "Pins", "Priority", "Revision", "Message"]
_TIER_HEADERS = ["Tier", "Holds", "Of", "Hit tokens", "Saved", "Read back", "Written", "Notes"]


def overview(admin: AdminPort, most_adapters: int | None) -> Iterator[RenderableType]:
    """With a limit, adapters come last, and those in trouble are the first of them."""
    try:
        fleet = admin.get("fleet") | admin.get("adapters")
        details = [*_tiers(fleet["agents"]), *_traffic(admin.get("traffic")), *_overrides(admin)]
    except OlderRouter:
        fleet, details = admin.state(), []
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
