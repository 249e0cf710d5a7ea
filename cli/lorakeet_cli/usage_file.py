"""`--usage-log`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from lorakeet_core.errors import SetupError
from lorakeet_router.tenants.usage_log import UsageLog


@contextmanager
def usage_log(path: Path | None) -> Iterator[UsageLog | None]:
    if path is None:
        yield None
        return
    with ExitStack() as stack:
        try:
            file = sys.stdout.buffer if path == Path("-") else stack.enter_context(path.open("ab"))
        except OSError as error:
            raise SetupError(f"--usage-log {path} cannot be written: {error.strerror}") from None
        yield stack.enter_context(closing(UsageLog(file.fileno())))
