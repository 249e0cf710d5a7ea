"""Shows how far a long job has come, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_LINE_SECONDS = 10.0


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Yields a function of how many are done and a remark. A log gets a line now and then."""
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
