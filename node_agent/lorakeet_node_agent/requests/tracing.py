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

# A request may go back and forth between two waits. Of each, the longest stretch gets a span,
# and a few more if they are long enough to see.
_SPANS_FOR_EACH_WAIT = 4
_VISIBLE_SECONDS = 0.001


class JobSpans:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._propagator = TraceContextTextMapPropagator()

    def note_tokens(self, job: ActiveRequest, output: Output) -> None:
        pass

    def note_end(self, job: ActiveRequest) -> None:
        if not trace_id_of(job.request.traceparent):
            return  # It is for routers to begin a trace, and to sample it.
        offset = time.time_ns() - time.monotonic_ns()

        def epoch_ns(moment: float) -> int:
            return int(moment * 1e9) + offset

        parent = self._propagator.extract({"traceparent": job.request.traceparent})
        span = self._tracer.start_span(
            "generate", parent, SpanKind.SERVER, start_time=epoch_ns(job.ticket.arrived)
        )
        if span.is_recording():
            span.set_attributes(_attributes(job))
            if failure := job.last.failure:
                span.set_attribute("error.type", failure.code)
                span.set_status(StatusCode.ERROR, failure.message)
            inside = set_span_in_context(span)
            for name, start, end in _phases(job):
                self._tracer.start_span(name, inside, start_time=epoch_ns(start)).end(epoch_ns(end))
        span.end(epoch_ns(job.ended_at))


def _phases(job: ActiveRequest) -> Iterator[tuple[str, float, float]]:
    stretches = list(job.ticket.timeline.until(job.first_token_at or job.ended_at))
    if job.first_token_at:
        # One span, from its first chunk on, though others' work may come between the chunks.
        begun = next((s.start for s in stretches if s.wait == "prefill"), job.first_token_at)
        stretches = [stretch for stretch in stretches if stretch.start < begun]
        yield "prefill", begun, job.first_token_at
        yield "decode", job.first_token_at, job.ended_at
    elif job.submitted_at:
        # An engine says what a request waited for only with its first token.
        stretches = list(job.ticket.timeline.until(job.submitted_at))
        yield "engine", job.submitted_at, job.ended_at
    for wait in WAITS:
        longest = sorted((s for s in stretches if s.wait == wait), key=lambda s: s.start - s.end)
        yield from longest[:1]
        others = longest[1:_SPANS_FOR_EACH_WAIT]
        yield from (
            stretch for stretch in others if stretch.end - stretch.start >= _VISIBLE_SECONDS
        )


def _attributes(job: ActiveRequest) -> dict[str, AttributeValue]:
    request = job.request
    attributes: dict[str, AttributeValue] = {
        "lorakeet.request.id": request.id,
        "lorakeet.tenant": request.tenant,
        "lorakeet.outcome": job.outcome,
        "gen_ai.request.max_tokens": request.sampling.max_tokens,
        "gen_ai.usage.input_tokens": len(request.prompt),
        "gen_ai.usage.output_tokens": job.ticket.progress.generated,
    }
    if revision := request.revision:
        attributes |= {"gen_ai.request.model": revision.name, "lorakeet.revision": revision.digest}
    if job.outcome == "ok" and job.last.finish:
        attributes["gen_ai.response.finish_reasons"] = [job.last.finish]
    if timings := job.timings:
        hits = timings.hit_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = sum(hits.values())
        attributes |= {f"lorakeet.hit_tokens.{tier}": tokens for tier, tokens in hits.items()}
        attributes |= {f"lorakeet.seconds.{wait}": getattr(timings, wait) for wait in WAITS}
        if revision:
            attributes["lorakeet.adapter.level"] = timings.adapter_level
    return attributes
