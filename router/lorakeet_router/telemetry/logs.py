"""Two logs of requests: warnings for those that failed, and the usage log of them all."""

import logging
import os
import threading
from datetime import UTC, datetime

from pydantic_core import to_json

from lorakeet_core.names import namespace_of
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_router.inference.request_record import RequestRecord

# An outage fails every request, and its log must not add to it.
MAX_WARNINGS_PER_SECOND = 10
USAGE_LOG_VERSION = 1
FLUSH_SECONDS = 0.1
CLOSE_SECONDS = 2.0
MAX_UNWRITTEN_BYTES = 64 * 1024**2

log = logging.getLogger(__name__)


class FailureLog:
    """Warns of each request that ended in a server error or needed a second agent."""

    def __init__(self) -> None:
        self._second = 0
        self._written = 0

    def observe(self, record: RequestRecord) -> None:
        if record.status < 500 and len(record.attempts) < 2:
            if log.isEnabledFor(logging.DEBUG):
                log.debug("request %s: %s", record.id, record.outcome, extra=log_fields(record))
            return
        if (second := int(record.ended or 0)) != self._second:
            self._second = second
            self._written = 0
        if self._written < MAX_WARNINGS_PER_SECOND:
            self._written += 1
            causes = [f"on {a.chosen.agent}, {a.failure}" for a in record.attempts if a.failure]
            cause = "; ".join(causes) or record.error
            fields = log_fields(record)
            log.warning("request %s ended %s: %s", record.id, record.outcome, cause, extra=fields)


def log_fields(record: RequestRecord) -> dict[str, str | None]:
    return {"request_id": record.id, "trace_id": record.trace_id}


class UsageLog:
    """Writes a JSON line for each request. A thread does it, so a slow file holds up nothing."""

    def __init__(self, descriptor: int) -> None:
        self.dropped = 0
        self._descriptor = descriptor
        self._unwritten = bytearray()
        self._closing = threading.Event()
        self._outage = OutageLog(log, "writing the usage log")
        self._thread = threading.Thread(target=self._keep_writing, name="usage", daemon=True)
        self._thread.start()

    def observe(self, record: RequestRecord) -> None:
        if len(self._unwritten) > MAX_UNWRITTEN_BYTES:
            self.dropped += 1
        else:
            self._unwritten.extend(_usage_line(record))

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


def _usage_line(record: RequestRecord) -> bytes:
    adapter = record.adapter
    fields = {
        "version": USAGE_LOG_VERSION,
        "time": datetime.now(UTC),
        "requestId": record.id,
        "clientRequestId": record.client_id,
        "caller": record.tenant,
        "keyId": record.caller.key_id if record.caller else None,
        "owner": namespace_of(adapter) if adapter else None,
        "adapter": adapter,
        "pool": record.pool,
        "revision": record.digest,
        "outcome": record.outcome,
        "promptTokens": record.usage.prompt_tokens,
        "cachedTokens": record.usage.cached_tokens,
        "outputTokens": record.usage.completion_tokens,
        "seconds": round(record.seconds, 4),
        "deviceSeconds": round(record.usage.device_seconds, 6),
    }
    return to_json(fields) + b"\n"
