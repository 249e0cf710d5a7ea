"""Tables, lines and progress bars for a terminal. Users' text is never read as markup."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from lorakeet_cli.table import Table
from lorakeet_core.quantities import format_seconds
from lorakeet_core.telemetry.logs import one_line

_LINE_SECONDS = 10.0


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
