"""Chooses what `lorakeet status` shows, and shows it once or repeatedly."""

import json
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass

from rich.console import Console, Group, RenderableType
from rich.live import Live

from lorakeet_cli.console import line
from lorakeet_cli.status import tables
from lorakeet_cli.status.client import AdminPort
from lorakeet_cli.status.usage import usage_table
from lorakeet_core.errors import LorakeetError, SetupError
from lorakeet_core.names import BASE_MODEL_PREFIX, DEFAULT_NAMESPACE
from lorakeet_core.types import Json

WATCH_SECONDS = 2.0
_PIPE_WIDTH = 1000


@dataclass(frozen=True)
class Subject:
    adapter: str | None
    request: str | None
    requests: str | None
    """Which requests to list: recent, slowest or failed."""
    history: bool
    usage: str | None = None
    """The order in which to list the adapters' usage."""

    def __post_init__(self) -> None:
        if self.request is not None and (self.adapter or self.requests or self.history):
            raise SetupError("--request goes with no ADAPTER, --requests or --history")
        if self.requests and self.history:
            raise SetupError("--requests and --history are two different lists: choose one")
        if self.usage and (
            self.adapter or self.request is not None or self.requests or self.history
        ):
            raise SetupError("--usage goes with no ADAPTER, --request, --requests or --history")

    def fetch(self, admin: AdminPort) -> Json:
        if self.request is not None:
            return admin.get("requests", self.request)
        if self.usage:
            return admin.get("usage")
        name = self.adapter
        if name and "/" not in name and not name.startswith(BASE_MODEL_PREFIX):
            name = f"{admin.tenant or DEFAULT_NAMESPACE}/{name}"
        if self.requests:
            found = admin.get("requests", show=self.requests, model=name or "", limit=20)
            if name and not found["requests"] and not name.startswith(BASE_MODEL_PREFIX):
                admin.get("adapters", name)  # A wrong name is an error, not an empty table.
            return found
        return admin.get("adapters", name) if name else admin.state()

    def show(self, admin: AdminPort, most_adapters: int | None = None) -> Iterable[RenderableType]:
        if self.request is not None:
            return tables.request_detail(self.fetch(admin))
        if self.requests:
            return tables.request_list(self.fetch(admin))
        if self.usage:
            adapters = admin.get("adapters")["adapters"]
            return usage_table(self.fetch(admin), adapters, self.usage, most_adapters)
        if self.history:
            found = self.fetch(admin)
            return [tables.history([found] if self.adapter else found["adapters"])]
        if self.adapter:
            return tables.adapter_detail(self.fetch(admin))
        if admin.tenant:
            return tables.tenant_overview(admin, most_adapters)
        return tables.overview(admin, most_adapters)


def show_status(admin_port: int, subject: Subject, *, as_json: bool, watch: bool) -> None:
    console = Console()
    # A row must stay on one line for grep, and a digest must stay whole to be copied.
    if not console.is_terminal or (subject.history and not watch):
        console.width = _PIPE_WIDTH
    with closing(AdminPort(admin_port)) as admin:
        if watch and as_json:
            with suppress(KeyboardInterrupt):
                while True:
                    print(json.dumps(subject.fetch(admin)), flush=True)
                    time.sleep(WATCH_SECONDS)
        elif watch:
            with suppress(KeyboardInterrupt):
                _watch(admin, subject, console)
        elif as_json:
            print(json.dumps(subject.fetch(admin), indent=2))
        else:
            console.print(Group(*subject.show(admin)))


def _watch(admin: AdminPort, subject: Subject, console: Console) -> None:
    def look() -> list[RenderableType]:
        return list(subject.show(admin, console.height if console.is_terminal else None))

    parts = look()  # A mistake is an error, but an outage later on is only shown.
    with Live(console=console, screen=console.is_terminal, auto_refresh=False) as screen:
        while True:
            frame = Group(line(f"{time.strftime('%H:%M:%S')}, Ctrl-C stops", "dim"), *parts)
            if console.is_terminal:
                screen.update(frame, refresh=True)
            else:
                console.print(frame)
            time.sleep(WATCH_SECONDS)
            try:
                parts = look()
            except LorakeetError as error:
                parts = [line(str(error), "yellow")]
