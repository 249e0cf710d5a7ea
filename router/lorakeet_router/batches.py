"""Counts requests some at a time. Done between other work, it runs cold and takes twice as long."""

import logging
from collections.abc import Callable

from lorakeet_router.tenants.record import RequestRecord

SIZE = 64

log = logging.getLogger(__name__)


class Batches:
    def __init__(self, count: Callable[[RequestRecord], None]) -> None:
        self._count = count
        self._waiting: list[RequestRecord] = []

    def add(self, record: RequestRecord) -> None:
        self._waiting.append(record)
        if len(self._waiting) >= SIZE:
            self.flush()

    def flush(self) -> None:
        """Before the counts are read."""
        waiting, self._waiting = self._waiting, []
        for record in waiting:
            try:
                self._count(record)
            except Exception:  # The others, and whoever happened to flush, are not to blame.
                log.exception("the request %s could not be counted", record.id)
