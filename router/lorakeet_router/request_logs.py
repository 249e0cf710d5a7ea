"""Logs the requests that went wrong for a cause of ours. The usage log has all of them."""

import logging

from lorakeet_router.tenants.record import RequestRecord

# An outage fails every request, and its log must not add to it.
MOST_EACH_SECOND = 10

log = logging.getLogger(__name__)


class RequestLogs:
    def __init__(self) -> None:
        self._second = self._written = 0

    def observe(self, record: RequestRecord) -> None:
        if record.status < 500 and len(record.attempts) < 2:
            log.debug("request %s: %s", record.id, record.outcome, extra=log_fields(record))
            return
        if (second := int(record.ended or 0)) != self._second:
            self._second, self._written = second, 0
        if self._written < MOST_EACH_SECOND:
            self._written += 1
            causes = [f"on {a.chosen.agent}, {a.failure}" for a in record.attempts if a.failure]
            story = "; ".join(causes) or record.error
            log.warning(
                "request %s ended %s: %s",
                record.id,
                record.outcome,
                story,
                extra=log_fields(record),
            )


def log_fields(record: RequestRecord) -> dict[str, str | None]:
    return {"request_id": record.id, "trace_id": record.trace_id}
