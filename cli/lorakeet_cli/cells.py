"""Tables and lines in which users' text stays text."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text

from lorakeet_core.logs import one_line
from lorakeet_core.quantities import format_seconds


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


def percentile_table(rows: Mapping[str, Mapping[str, float | None]]) -> Table:
    cells = ([name, *map(seconds, times.values())] for name, times in rows.items())
    return table(["", "P50", "P90", "P99"], cells)
