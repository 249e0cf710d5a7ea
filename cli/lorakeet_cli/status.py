"""`lorakeet status`: the router's /admin/state, as tables."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import httpx
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lorakeet_cli.service import ADMIN_TOKEN, admin_token
from lorakeet_cli.terminal import one_line
from lorakeet_core.digests import short_digest
from lorakeet_core.errors import SetupError
from lorakeet_core.names import LOOPBACK
from lorakeet_core.quantities import format_size

_PIPE_WIDTH = 1000


def show_status(admin_port: int, *, as_json: bool, history: bool) -> None:
    state = _fetch_state(f"http://{LOOPBACK}:{admin_port}")
    if as_json:
        print(json.dumps(state, indent=2))
        return
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH  # One line a row, for grep.
    if not state["agents"]:
        console.print("Lorakeet is starting.")
        return
    if history:
        rows = (row for adapter in state["adapters"] for row in _history_rows(adapter))
        console.width = _PIPE_WIDTH  # A digest is to be copied, and must stay whole.
        console.print(_table(["Adapter", "Digest", "Since", "Copies", "Version", "Uri"], rows))
        return
    headers = ["Adapter", "Ready", "Pins", "Priority", "Revision", "Message"]
    console.print(_table(headers, map(_adapter_row, state["adapters"])))
    headers = ["Agent", "Up", "Running", "Waiting", "KV", "Slots", "Resident (* pinned)"]
    console.print(_table(headers, map(_agent_row, state["agents"])))
    for problem in state["problems"]:
        console.print(Text(one_line(f"{problem['where']}: {problem['message']}"), "yellow"))


def _fetch_state(url: str) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {token}"} if (token := admin_token()) else {}
    try:
        response = httpx.get(f"{url}/admin/state", headers=headers, timeout=10, trust_env=False)
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise SetupError(f"{url} needs its token: set {ADMIN_TOKEN} to it")
        state = response.json()
    except httpx.HTTPError:
        raise SetupError(f"nothing answers at {url}: is `lorakeet up` running?") from None
    except ValueError:
        state = None
    if not isinstance(state, dict) or "agents" not in state:
        raise SetupError(f"{url} is not Lorakeet's admin port: see --admin-port")
    return state


def _adapter_row(adapter: dict[str, Any]) -> Sequence[object]:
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


def _history_rows(adapter: dict[str, Any]) -> Iterator[Sequence[object]]:
    for past in adapter.get("history", ()):
        since = f"{past['time'][:19]}Z"
        yield adapter["name"], past["digest"], since, past["copies"], past["version"], past["uri"]


def _agent_row(agent: dict[str, Any]) -> Sequence[object]:
    return (
        agent["name"],
        "yes" if agent["ready"] else "no",
        agent["running"],
        agent["waiting"],
        ", ".join(_tier(name, tier) for name, tier in agent["tiers"].items() if tier.get("size"))
        or format_size(agent["tiers"]["device"]["bytes"]),
        f"{len(agent['resident'])}/{agent['slots']}",
        " ".join(name + "*" * (name in agent["pinned"]) for name in agent["resident"]),
    )


def _tier(name: str, tier: dict[str, Any]) -> str:
    return f"{name} {format_size(tier['bytes'])}" + (" (failing)" if tier["failing"] else "")


def _table(headers: list[str], rows: Iterable[Sequence[object]]) -> Table:
    columns = [Column(header, no_wrap=True) for header in headers[:-1]]
    last = Column(headers[-1], overflow="fold")
    table = Table(*columns, last, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(Text(one_line(str(cell))) for cell in row))
    return table
