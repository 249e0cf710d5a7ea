"""The table of every adapter's requests, errors, tokens, latency and last use."""

from collections.abc import Callable, Iterator
from datetime import datetime

from rich.console import RenderableType

from lorakeet_cli.console import Table, line, seconds
from lorakeet_cli.status.tables import causes, failed, missing_routers
from lorakeet_core.types import Json

_HEADERS = ["Adapter", "Requests", "Failed", "Tokens", "Device", "P90", "Last used", "Causes"]
_UNUSED: Json = {
    "lastUsed": 0,
    "requests": 0,
    "errors": 0,
    "refused": 0,
    "causes": {},
    "promptTokens": 0,
    "outputTokens": 0,
    "deviceSeconds": 0,
    "firstToken": None,
}


def _tokens(row: Json) -> int:
    return int(row["promptTokens"] + row["outputTokens"])


def _first_token(row: Json) -> float | None:
    return row["firstToken"]["p90"] if row["firstToken"] else None


# In each order, the adapter with the highest figure comes first.
ORDERS: dict[str, Callable[[Json], float]] = {
    "requests": lambda row: row["requests"],
    "failed": failed,
    "slowest": lambda row: _first_token(row) or 0,
    "tokens": _tokens,
    "device": lambda row: row["deviceSeconds"],
    "unused": lambda row: -row["lastUsed"],
}


def usage_table(
    usage: Json, adapters: list[Json], order: str, most: int | None
) -> Iterator[RenderableType]:
    used = {row["name"]: row for row in usage["adapters"]}
    rows = [used.get(each["name"]) or _UNUSED | {"name": each["name"]} for each in adapters]
    rows.sort(key=lambda row: (-ORDERS[order](row), row["name"]))
    yield line(f"Requests since {_moment(usage['since'])}. P90 is the time to the first token.")
    if unused := sum(not row["lastUsed"] for row in rows):
        yield line(
            f"Not seen: {unused:,} of {len(rows):,}. Routers forget when they restart, and the "
            f"newest started at {_moment(usage['completeSince'])}."
        )
    yield from missing_routers(usage)
    yield Table(_HEADERS, map(_cells, rows[:most]))


def _cells(row: Json) -> list[object]:
    counts = (f"{count:,}" for count in (row["requests"], failed(row), _tokens(row)))
    times = seconds(row["deviceSeconds"] or None), seconds(_first_token(row))
    last_used = _moment(row["lastUsed"]) if row["lastUsed"] else "not seen"
    return [row["name"], *counts, *times, last_used, causes(row)]


def _moment(time: float) -> str:
    moment = datetime.fromtimestamp(time)
    return f"{moment:%H:%M:%S}" if moment.date() == datetime.now().date() else f"{moment:%F %H:%M}"
