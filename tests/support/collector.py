"""An OTLP/HTTP receiver on loopback, which decodes the real protobufs."""

import contextlib
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    failed: bool
    attributes: dict
    resource: dict


@contextlib.contextmanager
def collector():
    """Yield the receiver's `url`, with the `spans`, `bodies` and `headers` that it has got.

    While the event `answers` is cleared, it leaves every call waiting.
    """
    seen = SimpleNamespace(spans=[], bodies=[], headers=[], answers=threading.Event())
    seen.answers.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            seen.answers.wait()
            if self.path == "/v1/traces":
                seen.bodies.append(body)
                seen.headers.append(self.headers)
                seen.spans.extend(_spans_in(body))
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        seen.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield seen
        finally:
            server.shutdown()


def _spans_in(body):
    return [
        Span(
            span.name,
            span.trace_id.hex(),
            span.span_id.hex(),
            span.parent_span_id.hex(),
            span.start_time_unix_nano,
            span.end_time_unix_nano,
            span.status.code == span.status.STATUS_CODE_ERROR,
            _values(span.attributes),
            _values(process.resource.attributes),
        )
        for process in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in process.scope_spans
        for span in scope.spans
    ]


def _values(pairs):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}
