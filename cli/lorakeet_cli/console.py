"""Tables, lines and progress bars for a terminal. Users' text is never read as markup."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.segment import Segment
from rich.text import Text

from lorakeet_core.quantities import format_seconds
from lorakeet_core.telemetry.logs import one_line

_LINE_SECONDS = 10.0
_GAP = "  "
# The last column is folded down to this width before any other is cut.
_FOLDED_WIDTH = 10


class Table:
    """A table of plain text. Rich's own would take a second to lay out 3,000 adapters.

    Where the terminal is too narrow, the last column folds, and then the widest are cut.
    """

    def __init__(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self._headers = headers
        self._rows = [[one_line("-" if c is None else str(c)) for c in row] for row in rows]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        margins = len(_GAP) * len(self._headers)
        widths = self._widths(options.max_width - margins)
        yield Segment.line()
        yield Segment(_lines(self._headers, widths, console), console.get_style("table.header"))
        rule = "-" if options.ascii_only else "─"
        yield Segment(f" {rule * (sum(widths) + margins - len(_GAP))}\n")
        for row in self._rows:
            yield Segment(_lines(row, widths, console))
        yield Segment.line()

    def _widths(self, room: int) -> list[int]:
        columns = zip(self._headers, *self._rows, strict=True)
        *widths, last = (min(max(map(cell_len, column)), max(room, 1)) for column in columns)
        last = min(last, max(room - sum(widths), _FOLDED_WIDTH))
        while sum(widths) + last > room and max(widths, default=0) > 1:
            widths[widths.index(max(widths))] -= 1
        return [*widths, last]


def _lines(row: Sequence[str], widths: Sequence[int], console: Console) -> str:
    *cells, last = row
    start = " " + "".join(_fitted(*each) + _GAP for each in zip(cells, widths, strict=False))
    if cell_len(last) > widths[-1]:
        folded = Text(last).wrap(console, widths[-1], overflow="fold")
        last = f"\n{' ' * cell_len(start)}".join(each.plain.rstrip() for each in folded)
    return f"{start}{last}".rstrip() + "\n"


def _fitted(text: str, width: int) -> str:
    if cell_len(text) > width:
        return set_cell_size(text, width - 1) + "…"
    return set_cell_size(text, width)


def line(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)


def seconds(value: float | None) -> str | None:
    if value is None:
        return None
    return f"-{format_seconds(-value)}" if value < 0 else format_seconds(value)


def percentile_table(rows: Mapping[str, Mapping[str, float | None]]) -> Table:
    cells = ([name, *map(seconds, times.values())] for name, times in rows.items())
    return Table(["", "P50", "P90", "P99"], cells)


def say(text: str) -> None:
    print(one_line(text), flush=True)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Yield a function that shows a count and a remark: as a bar, or as a line now and then."""
    if not sys.stderr.isatty():
        written_at = time.monotonic()

        def write(done: int, remark: str) -> None:
            nonlocal written_at
            if (now := time.monotonic()) - written_at >= _LINE_SECONDS:
                written_at = now
                print(f"{title}: {done:,} of {total:,} {remark}".strip(), file=sys.stderr)

        yield write
        return
    counts = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    columns = TextColumn(title, markup=False), *counts, TextColumn("{task.description}")
    with Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=2
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, remark: bar.update(task, completed=done, description=remark)
