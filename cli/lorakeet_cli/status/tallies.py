"""What several of the tables say of requests."""

from collections.abc import Iterator

from rich.text import Text

from lorakeet_cli.cells import line, seconds
from lorakeet_cli.status.admin_port import Json

TALLY_HEADERS = ["Requests", "Errors", "Hit rate", "First token P50", "P90"]


def tally_cells(tally: Json) -> list[object]:
    rate, times = tally["hitRate"], tally["firstToken"] or {}
    counts = tally["requests"], tally["errors"], None if rate is None else f"{rate:.0%}"
    return [*counts, seconds(times.get("p50")), seconds(times.get("p90"))]


def missing_routers(answer: Json) -> Iterator[Text]:
    if missing := answer["missingRouters"]:
        yield line(f"No answer from {', '.join(missing)}, whose requests are left out.", "yellow")
