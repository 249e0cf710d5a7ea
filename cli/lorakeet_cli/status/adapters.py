"""One adapter in detail, and the history of all."""

from collections.abc import Iterable, Iterator

from rich.console import RenderableType

from lorakeet_cli.cells import line, table
from lorakeet_cli.status.admin_port import Json
from lorakeet_cli.status.tallies import TALLY_HEADERS, missing_routers, tally_cells
from lorakeet_core.digests import short_digest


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
