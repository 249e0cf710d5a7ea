"""Each request's spans, made when it ends from the times that were kept anyway."""

import time
from collections.abc import Iterator

from opentelemetry.trace import SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from lorakeet_core.protocol.generate import Output
from lorakeet_core.telemetry.tracing import trace_id_of
from lorakeet_node_agent.requests.manager import ActiveRequest
from lorakeet_node_agent.stats import WAITS

# A request may go back and forth between two waits. Of each, the longest one gets a span,
# and a few more if they are long enough to see.
_SPANS_FOR_EACH_WAIT = 4
_VISIBLE_SECONDS = 0.001


class RequestSpans:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._propagator = TraceContextTextMapPropagator()

    def note_tokens(self, active: ActiveRequest, output: Output) -> None:
        """Do nothing, since all spans are made at the end."""

    def note_end(self, active: ActiveRequest) -> None:
        if not trace_id_of(active.request.traceparent):
            return  # It is for routers to begin a trace, and to sample it.
        offset = time.time_ns() - time.monotonic_ns()

        def epoch_ns(moment: float) -> int:
            return int(moment * 1e9) + offset

        parent = self._propagator.extract({"traceparent": active.request.traceparent})
        arrived = epoch_ns(active.ticket.arrived)
        span = self._tracer.start_span("generate", parent, SpanKind.SERVER, start_time=arrived)
        if span.is_recording():
            span.set_attributes(_attributes(active))
            if failure := active.last.failure:
                span.set_attribute("error.type", failure.code)
                span.set_status(StatusCode.ERROR, failure.message)
            inside = set_span_in_context(span)
            for name, start, end in _phases(active):
                self._tracer.start_span(name, inside, start_time=epoch_ns(start)).end(epoch_ns(end))
        span.end(epoch_ns(active.ended_at))


def _phases(active: ActiveRequest) -> Iterator[tuple[str, float, float]]:
    waits = list(active.ticket.timeline.until(active.first_token_at or active.ended_at))
    if active.first_token_at:
        # Prefill is one span from its first chunk on, though others' work may come in between.
        begun = next((s.start for s in waits if s.wait == "prefill"), active.first_token_at)
        waits = [each for each in waits if each.start < begun]
        yield "prefill", begun, active.first_token_at
        yield "decode", active.first_token_at, active.ended_at
    elif active.submitted_at:
        # An engine says what a request waited for only with its first token.
        waits = list(active.ticket.timeline.until(active.submitted_at))
        yield "engine", active.submitted_at, active.ended_at
    for wait in WAITS:
        longest = sorted((s for s in waits if s.wait == wait), key=lambda s: s.start - s.end)
        yield from longest[:1]
        others = longest[1:_SPANS_FOR_EACH_WAIT]
        yield from (each for each in others if each.end - each.start >= _VISIBLE_SECONDS)


def _attributes(active: ActiveRequest) -> dict[str, AttributeValue]:
    request = active.request
    attributes: dict[str, AttributeValue] = {
        "lorakeet.request.id": request.id,
        "lorakeet.tenant": request.tenant,
        "lorakeet.outcome": active.outcome,
        "gen_ai.request.max_tokens": request.sampling.max_tokens,
        "gen_ai.usage.input_tokens": len(request.prompt),
        "gen_ai.usage.output_tokens": active.ticket.progress.generated,
    }
    if revision := request.revision:
        attributes |= {"gen_ai.request.model": revision.name, "lorakeet.revision": revision.digest}
    if active.outcome == "ok" and active.last.finish:
        attributes["gen_ai.response.finish_reasons"] = [active.last.finish]
    if timings := active.timings:
        hits = timings.hit_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = sum(hits.values())
        attributes |= {f"lorakeet.hit_tokens.{tier}": tokens for tier, tokens in hits.items()}
        attributes |= {f"lorakeet.seconds.{wait}": getattr(timings, wait) for wait in WAITS}
        if revision:
            attributes["lorakeet.adapter.level"] = timings.adapter_level
    return attributes
