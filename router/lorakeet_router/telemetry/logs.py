"""Logs the requests that went wrong for a cause of ours. The usage log has all of them."""
# MERGED One JSON line for each request. A thread writes them, so a slow file holds up no request.

import logging
import os
import threading
import time
from datetime import UTC, datetime

from pydantic_core import to_json

from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_router.inference.request_record import RequestRecord

# An outage fails every request, and its log must not add to it.
MOST_EACH_SECOND = 10

log = logging.getLogger(__name__)

VERSION = 1
FLUSH_SECONDS = 0.1
CLOSE_SECONDS = 2.0
MAX_UNWRITTEN_BYTES = 64 * 1024**2


class RequestLogs:
    def __init__(self) -> None:
        self._second = 0
        self._written = 0

    def observe(self, record: RequestRecord) -> None:
        if record.status < 500 and len(record.attempts) < 2:
            log.debug("request %s: %s", record.id, record.outcome, extra=log_fields(record))
            return
        if (second := int(record.ended or 0)) != self._second:
            self._second = second
            self._written = 0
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


class UsageLog:
    def __init__(self, descriptor: int) -> None:
        self.dropped = 0
        self._descriptor = descriptor
        self._unwritten = bytearray()
        self._closing = threading.Event()
        self._outage = OutageLog(log, "writing the usage log")
        self._thread = threading.Thread(target=self._keep_writing, name="usage", daemon=True)
        self._thread.start()

    def add(self, record: RequestRecord) -> None:
        if len(self._unwritten) > MAX_UNWRITTEN_BYTES:
            self.dropped += 1
        else:
            self._unwritten.extend(_line(record))

    def close(self) -> None:
        self._closing.set()
        self._thread.join(CLOSE_SECONDS)

    def _keep_writing(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        try:
            left = len(self._unwritten)
            while left:
                written = os.write(self._descriptor, self._unwritten[:left])
                del self._unwritten[:written]
                left -= written
            self._outage.ends()
        except OSError as error:
            self._outage.begins(error)


def _line(record: RequestRecord) -> bytes:
    caller = record.caller
    target = record.target
    usage = record.usage
    revision = target.revision if target else None
    fields = {
        "version": VERSION,
        "time": datetime.now(UTC),
        "requestId": record.id,
        "caller": caller and caller.tenant,
        "keyId": caller and caller.key_id,
        "owner": (target and target.owner) or None,
        "adapter": revision and revision.name,
        "pool": target and target.pool,
        "revision": revision and revision.digest,
        "outcome": record.outcome,
        "promptTokens": usage.prompt_tokens,
        "cachedTokens": usage.cached_tokens,
        "outputTokens": usage.completion_tokens,
        "seconds": round(time.monotonic() - record.started, 4),
    }
    return to_json(fields) + b"\n"
