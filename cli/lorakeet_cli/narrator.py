"""Tells the person at the terminal what becomes of their adapters."""

import json
import shlex

from lorakeet_cli.terminal import say
from lorakeet_core.catalog import Catalog, CatalogEntry
from lorakeet_core.catalog_store import CatalogStore
from lorakeet_core.digests import short_digest
from lorakeet_router.fleet import Fleet

# After this many adapters, routine good news is given as a count.
_MOST_LINES = 10


async def narrate(catalogs: CatalogStore) -> None:
    told: dict[str, str] = {}
    problems: set[str] = set()
    async for catalog in catalogs.watch():
        for name in told.keys() - catalog.adapters.keys():
            del told[name]
            say(f"{name} is deleted")
        for name, entry in catalog.adapters.items():
            if entry.status.settled and (news := _news(entry)) != told.get(name):
                is_routine = entry.status.ready.holds and name not in told
                if not is_routine or len(told) < _MOST_LINES:
                    say(f"{name} {news}")
                elif len(told) % 100 == 99:
                    say(f"{len(told) + 1} of {len(catalog.adapters)} adapters are checked")
                told[name] = news
        current = {f"{problem.where}: {problem.message}" for problem in catalog.problems}
        for problem in sorted(current - problems):
            say(problem)
        problems = current


async def announce_ready(fleet: Fleet, client_url: str, admin_port: int) -> None:
    while fleet.not_ready_because():
        await fleet.changed.wait()
    catalog = fleet.current_catalog()
    ready = sum(entry.status.ready.holds for entry in catalog.adapters.values())
    request = {
        "model": _model_to_try(catalog),
        "messages": [{"role": "user", "content": "What is a rainbow?"}],
        "max_tokens": 64,
        "temperature": 0,
    }
    print(
        f"\nLorakeet is ready at {client_url}/v1, with {ready} of {len(catalog.adapters)} adapters."
        f" Try:\n\n  curl {client_url}/v1/chat/completions -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(json.dumps(request))}\n\n"
        f"`lorakeet status --admin-port {admin_port}` shows adapters and agents. Ctrl-C stops.\n",
        flush=True,
    )


def _news(entry: CatalogEntry) -> str:
    status = entry.status
    if not status.ready.holds:
        return f"is not ready: {status.ready.message}"
    news = f"is ready at revision {short_digest(status.revision or '')}"
    if status.pinned.holds:
        return f"{news}, and pinned"
    return f"{news}, but {status.pinned.message}" if status.pinned.message else news


def _model_to_try(catalog: Catalog) -> str:
    serving = [name for name, entry in catalog.adapters.items() if entry.status.revision]
    by_priority = sorted(serving, key=lambda name: -catalog.adapters[name].priority)
    return next(iter([*by_priority, *catalog.base_models]))
