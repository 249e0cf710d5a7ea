"""Traces a request in the router: a span for the whole, its tokenising, and each agent's call."""

from collections.abc import Mapping

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from lorakeet_router.inference.request_record import Attempt, RequestRecord

_W3C = TraceContextTextMapPropagator()


class Spans:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        # Each request id has the request's own span, and then one for each attempt.
        self._open: dict[str, list[Span]] = {}

    def begin(self, record: RequestRecord, headers: Mapping[bytes, bytes]) -> None:
        carrier = {name: headers.get(name.encode(), b"").decode("latin-1") for name in _W3C.fields}
        parent = _W3C.extract(carrier)
        start = _nanoseconds(record, record.started)
        name = f"POST {record.route}"
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, start_time=start)
        self._open[record.id] = [span]
        if span.is_recording():
            record.note_trace(f"{span.get_span_context().trace_id:032x}")

    def begin_call(self, record: RequestRecord, attempt: Attempt) -> str:
        """Start a call's span. Return its `traceparent`, even if the trace is not sampled."""
        spans = self._open[record.id]
        parent = set_span_in_context(spans[0])
        sent = _nanoseconds(record, attempt.sent)
        span = self._tracer.start_span("call agent", parent, SpanKind.CLIENT, start_time=sent)
        spans.append(span)
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, set_span_in_context(span))
        return carrier.get("traceparent", "")

    def observe(self, record: RequestRecord) -> None:
        whole, *calls = self._open.pop(record.id)
        if not whole.is_recording():
            return
        ended = record.started + record.seconds
        if record.attempts:
            start = _nanoseconds(record, record.started)
            span = self._tracer.start_span("prepare", set_span_in_context(whole), start_time=start)
            span.end(_nanoseconds(record, record.attempts[0].sent))
        for span, attempt in zip(calls, record.attempts, strict=True):
            _describe_call(span, attempt)
            span.end(_nanoseconds(record, attempt.ended or ended))
        _describe(whole, record)
        whole.end(_nanoseconds(record, ended))


def _describe(span: Span, record: RequestRecord) -> None:
    usage = record.usage
    attributes = {
        "http.request.method": "POST",
        "http.route": record.route,
        "error.type": record.outcome if record.status else None,
        "gen_ai.request.model": record.model,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "lorakeet.request.id": record.id,
        "lorakeet.outcome": record.outcome,
        "lorakeet.tenant": record.tenant,
        "lorakeet.pool": record.pool,
        "lorakeet.revision": record.digest,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
    }
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    if record.first_token_seconds is not None:
        first_token = _nanoseconds(record, record.started + record.first_token_seconds)
        span.add_event("first token", timestamp=first_token)
    if record.status >= 500:
        span.set_status(StatusCode.ERROR, record.error)


def _describe_call(span: Span, attempt: Attempt) -> None:
    span.set_attributes(
        {
            "lorakeet.agent": attempt.chosen.agent,
            "lorakeet.candidates": len(attempt.context.candidates),
            "lorakeet.predicted.cached_tokens": attempt.chosen.hit_tokens,
            "lorakeet.predicted.first_token_seconds": attempt.predicted_seconds,
        }
    )
    if attempt.failure:
        span.set_status(StatusCode.ERROR, attempt.failure)


def _nanoseconds(record: RequestRecord, monotonic: float) -> int:
    """Convert a monotonic time during the request to nanoseconds since the epoch."""
    return int((record.time + (monotonic - record.started)) * 1e9)
