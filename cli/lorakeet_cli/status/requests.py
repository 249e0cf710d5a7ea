"""A list of requests, and one's explanation."""

from collections.abc import Iterator
from datetime import datetime

from rich.console import RenderableType

from lorakeet_cli.cells import line, seconds, table
from lorakeet_cli.status.admin_port import Json
from lorakeet_cli.status.tallies import missing_routers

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
