"""Tables and lines in which users' text stays text."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text

from lorakeet_cli.status.admin_port import Json
from lorakeet_core.logs import one_line
from lorakeet_core.quantities import format_seconds

TALLY_HEADERS = ["Requests", "Errors", "Hit rate", "First token P50", "P90"]


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    columns = [Column(header, no_wrap=True) for header in headers[:-1]]
    last = Column(headers[-1], overflow="fold")
    whole = Table(*columns, last, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        whole.add_row(*(line("-" if cell is None else str(cell)) for cell in row))
    return whole


def line(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)


def seconds(value: float | None) -> str | None:
    return None if value is None else "-" * (value < 0) + format_seconds(abs(value))


def tally_cells(tally: Json) -> list[object]:
    rate, times = tally["hitRate"], tally["firstToken"] or {}
    counts = tally["requests"], tally["errors"], None if rate is None else f"{rate:.0%}"
    return [*counts, seconds(times.get("p50")), seconds(times.get("p90"))]


def missing_routers(answer: Json) -> Iterator[Text]:
    if missing := answer["missingRouters"]:
        yield line(f"No answer from {', '.join(missing)}, whose requests are left out.", "yellow")
