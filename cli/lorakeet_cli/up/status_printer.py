"""Prints what becomes of each adapter, and how to try the system once it is ready."""

import json
import shlex
import shutil
import sys

from lorakeet_cli.console import say
from lorakeet_cli.services.environment import ADMIN_TOKEN
from lorakeet_core.catalog.store import CatalogFeed
from lorakeet_core.names import LOOPBACK
from lorakeet_core.protocol.catalog import Catalog, CatalogEntry, Problem
from lorakeet_core.protocol.digests import short_digest
from lorakeet_router.admin.auth import AdminAuth
from lorakeet_router.router import Router

# When more adapters than this arrive together, those that are ready are only counted.
_MOST_LINES = 10


async def print_status_changes(catalogs: CatalogFeed) -> None:
    printed: dict[str, str] = {}
    problems: set[Problem] = set()
    in_bulk = False
    async for catalog in catalogs.watch():
        for name in printed.keys() - catalog.adapters.keys():
            del printed[name]
            say(f"{name} is deleted")
        in_bulk |= len(catalog.adapters) - len(printed) > _MOST_LINES
        checked_before = len(printed)
        for name, entry in catalog.adapters.items():
            if entry.status.settled and (text := _describe(entry)) != printed.get(name):
                if not (in_bulk and entry.status.ready.holds and name not in printed):
                    say(f"{name} {text}")
                printed[name] = text
        is_done = len(printed) == len(catalog.adapters)
        if in_bulk and (is_done or len(printed) // 100 > checked_before // 100):
            say(f"{len(printed)} of {len(catalog.adapters)} adapters are checked")
            in_bulk = not is_done
        for problem in catalog.problems:
            line = f"{problem.where}: {problem.message}"
            if problem not in problems and not any(line in text for text in printed.values()):
                say(line)
        problems = set(catalog.problems)


async def print_banner_when_ready(
    router: Router, client_url: str, admin_port: int, guard: AdminAuth
) -> None:
    while router.not_ready_because():
        await router.fleet.changed.wait()
    catalog = router.fleet.directory.catalog
    ready = sum(entry.status.ready.holds for entry in catalog.adapters.values())
    if not catalog.adapters:
        say("Found no adapter. PATH holds Adapter YAML, or else folders that PEFT saved.")
    command = "lorakeet" if shutil.which("lorakeet") == sys.argv[0] else shlex.quote(sys.argv[0])
    key = ""
    if catalog.access.requires_keys:
        say(f"API keys are needed, and {len(catalog.access.keys)} are known.")
        key = '-H "Authorization: Bearer $KEY" '
        if guard.reads_are_open:
            command = f"{ADMIN_TOKEN}={guard.token} {command}"
    dashboard = f"http://{LOOPBACK}:{admin_port}/ui"
    if guard.reads_are_open:  # The token was made for this run, so it can be learnt only here.
        dashboard += f"#token={guard.token}"
    request = {
        "model": _model_to_try(catalog),
        "messages": [{"role": "user", "content": "What is a rainbow?"}],
        "max_tokens": 64,
        "temperature": 0,
    }
    print(
        f"\nLorakeet is ready at {client_url}/v1, with {ready} of {len(catalog.adapters)} adapters."
        f" Try:\n\n  curl {client_url}/v1/chat/completions -H 'Content-Type: application/json' \\\n"
        f"    {key}-d {shlex.quote(json.dumps(request))}\n\n"
        f"The dashboard is at {dashboard}\n"
        f"`{command} status --admin-port {admin_port}` shows adapters and agents. Ctrl-C stops.\n",
        flush=True,
    )


def _describe(entry: CatalogEntry) -> str:
    status = entry.status
    if not status.ready.holds:
        return f"is not ready: {status.ready.message}"
    text = f"is ready at revision {short_digest(status.revision or '')}"
    if status.pinned.holds:
        text += ", and pinned"
    if canary := entry.canary:
        text += f", with canary {short_digest(canary.revision)} at {canary.percent}%"
    return f"{text}, but {status.notes}" if status.notes else text


def _model_to_try(catalog: Catalog) -> str:
    serving = [name for name, entry in catalog.adapters.items() if entry.status.serving.holds]
    by_priority = sorted(serving, key=lambda name: -catalog.adapters[name].priority)
    return next(iter([*by_priority, *catalog.base_models]))
