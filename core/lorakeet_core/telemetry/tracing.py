"""OpenTelemetry, set up from its standard variables. With no endpoint, no tracer is loaded."""

import logging
import math
import os
import re
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING

from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.runtime.tasks import run_in_daemon_thread

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Tracer

# How long a process that is stopping waits for the collector to take its last spans.
LAST_EXPORT_SECONDS = 1.5
_REPEAT_SECONDS = 600.0
_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-([0-9a-f]{2})")

log = logging.getLogger(__name__)


def is_tracing() -> bool:
    """Return whether spans are exported. Raises SetupError if the variables ask the impossible."""
    endpoint_variable, endpoint = _otlp_setting("ENDPOINT")
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or "otlp"
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if not endpoint or is_disabled or exporter == "none":
        return False
    if exporter != "otlp":
        raise SetupError(f"OTEL_TRACES_EXPORTER should be otlp or none, not {quoted(exporter)}")
    protocol_variable, protocol = _otlp_setting("PROTOCOL")
    if protocol.lower() not in ("", "http/protobuf"):
        raise SetupError(
            f"{protocol_variable} is {quoted(protocol)}, but spans are sent only as http/protobuf, "
            "which collectors usually take on port 4318"
        )
    if not re.fullmatch(r"(?i)https?://[^/\s]\S*", endpoint):
        # The endpoint is not quoted, since it may hold a password.
        raise SetupError(f"{endpoint_variable} should be a URL such as http://collector:4318")
    return True


@contextmanager
def tracing(service: str, instance: str) -> Iterator["Tracer | None"]:
    if not is_tracing():
        yield None
        return
    library = logging.getLogger("opentelemetry")
    library.handlers = [_ThrottledHandler()]
    library.propagate = False
    try:
        provider = _provider(service, instance)
    except ValueError as error:
        raise SetupError(f"an OTEL_ variable is wrong: {error}") from None
    try:
        yield provider.get_tracer("lorakeet", version("lorakeet"))
    finally:
        # By itself, the provider would wait half a minute for a collector that does not answer.
        if wait([run_in_daemon_thread(provider.shutdown)], LAST_EXPORT_SECONDS).not_done:
            log.warning("tracing: the collector has not taken the last spans")


def trace_id_of(traceparent: str) -> str | None:
    """Return the trace's id, or None if it is not sampled, since nobody could look it up."""
    match = _TRACEPARENT.fullmatch(traceparent)
    return match[1] if match and int(match[2], 16) & 1 else None


def _otlp_setting(name: str) -> tuple[str, str]:
    """Return the name and value of the variable that decides an OTLP setting for traces."""
    own = f"OTEL_EXPORTER_OTLP_TRACES_{name}"
    variable = own if os.environ.get(own) else f"OTEL_EXPORTER_OTLP_{name}"
    return variable, os.environ.get(variable, "")


def _provider(service: str, instance: str) -> "TracerProvider":
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    ours = {
        "service.name": service,
        "service.instance.id": instance,
        "service.version": version("lorakeet"),
    }
    # `create` lets what it is given win over the environment.
    resource = Resource.create(ours).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider


class _ThrottledHandler(logging.Handler):
    """Logs few of OpenTelemetry's warnings, which come for each failed try and each bad header."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._logged_at: dict[tuple[str, int], float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        place = (record.pathname, record.lineno)
        now = time.monotonic()
        if now - self._logged_at.get(place, -math.inf) < _REPEAT_SECONDS:
            return
        self._logged_at[place] = now
        if record.name == "opentelemetry.util.re":  # It would quote the collector's credentials.
            log.warning("tracing: OTEL_EXPORTER_OTLP_HEADERS should be name=value,name=value")
        else:
            log.warning("tracing: %.300s", record.getMessage())
