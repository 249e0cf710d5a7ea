"""A table of plain text. Rich's own would take a second to lay out 3,000 adapters."""

from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.text import Text

from lorakeet_core.telemetry.logs import one_line

_GAP = "  "
# The last column is folded down to this width before any other is cut.
_FOLDED_WIDTH = 10


class Table:
    """Where the terminal is too narrow, the last column folds, and then the widest are cut."""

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
