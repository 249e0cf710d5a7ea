"""OpenTelemetry's standard variables, and a collector that does not answer."""

import logging
import subprocess
import sys
import threading

import pytest

from lorakeet_core.errors import SetupError
from lorakeet_core.telemetry import tracing as tracing_module
from lorakeet_core.telemetry.tracing import trace_id_of, tracing
from support.cluster import eventually
from support.collector import collector


@pytest.fixture
def configure(monkeypatch):
    library = logging.getLogger("opentelemetry")
    monkeypatch.setattr(library, "handlers", [])
    monkeypatch.setattr(library, "propagate", True)
    monkeypatch.setattr(tracing_module, "LAST_EXPORT_SECONDS", 60)

    def configure(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"OTEL_{name}", value)

    return configure


def test_with_no_endpoint_a_router_loads_no_tracer():
    script = """
import sys, lorakeet_cli.up.command, lorakeet_cli.services.router, lorakeet_node_agent.server
from lorakeet_core.telemetry.tracing import tracing
with tracing("service", "one") as tracer:
    assert tracer is None
    print(list({"opentelemetry.sdk.trace", "opentelemetry.exporter"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


@pytest.mark.parametrize("switch", [{"SDK_DISABLED": "TRUE"}, {"TRACES_EXPORTER": "none"}])
def test_it_can_be_switched_off(configure, switch):
    configure(EXPORTER_OTLP_ENDPOINT="any", EXPORTER_OTLP_PROTOCOL="grpc", **switch)
    with tracing("service", "one") as tracer:
        assert tracer is None


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"EXPORTER_OTLP_PROTOCOL": "grpc"}, "OTLP_PROTOCOL is 'grpc', but"),
        ({"EXPORTER_OTLP_TRACES_PROTOCOL": "http/json"}, "TRACES_PROTOCOL is 'http/json'"),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "127.0.0.1:4318"}, "TRACES_ENDPOINT should be a URL"),
        ({"TRACES_EXPORTER": "zipkin"}, "should be otlp or none"),
        ({"BSP_MAX_QUEUE_SIZE": "0"}, "max_queue_size"),
    ],
)
def test_what_cannot_work_is_refused(configure, variables, cause):
    with collector() as seen:
        configure(EXPORTER_OTLP_ENDPOINT=seen.url, **variables)
        with pytest.raises(SetupError, match=cause), tracing("service", "one"):
            pass


def test_the_environment_names_the_service_and_chooses_the_sampler(configure, caplog):
    with collector() as seen:
        configure(
            EXPORTER_OTLP_TRACES_ENDPOINT=f"{seen.url}/v1/traces",
            EXPORTER_OTLP_PROTOCOL="grpc",
            EXPORTER_OTLP_TRACES_PROTOCOL="http/protobuf",
            EXPORTER_OTLP_HEADERS="x-key=good,hush",
            SERVICE_NAME="theirs",
            RESOURCE_ATTRIBUTES="zone=b",
            TRACES_SAMPLER="parentbased_traceidratio",
        )
        for ratio in "01":
            configure(TRACES_SAMPLER_ARG=ratio)
            with tracing("ours", "one") as tracer:
                tracer.start_span(ratio).end()
    (span,) = seen.spans
    names = [span.resource[name] for name in ("service.name", "service.instance.id", "zone")]
    assert (span.name, names, seen.headers[0]["x-key"]) == ("1", ["theirs", "one", "b"], "good")
    assert "HEADERS should be" in caplog.text and "hush" not in caplog.text


def test_a_collector_that_never_answers_holds_up_nothing(configure, caplog, monkeypatch):
    monkeypatch.setattr(tracing_module, "LAST_EXPORT_SECONDS", 0.05)
    with collector() as seen:
        threads = set(threading.enumerate())
        seen.answers.clear()
        configure(EXPORTER_OTLP_ENDPOINT=seen.url, EXPORTER_OTLP_TIMEOUT="60")
        configure(BSP_MAX_QUEUE_SIZE="4", BSP_MAX_EXPORT_BATCH_SIZE="4")
        with tracing("service", "one") as tracer:
            for _ in range(100):
                tracer.start_span("span").end()
        full, last = caplog.messages
        # An exporter that went on trying would write in the logs of later tests.
        seen.answers.set()
        eventually(lambda: set(threading.enumerate()) <= threads)
    assert "full" in full and "has not taken the last spans" in last


def test_a_collector_that_refuses_every_batch_is_logged_once(configure, caplog):
    with collector() as seen:
        configure(EXPORTER_OTLP_ENDPOINT=f"{seen.url}/wrong", BSP_MAX_EXPORT_BATCH_SIZE="1")
        with tracing("service", "one") as tracer:
            for _ in range(5):
                tracer.start_span("span").end()
    assert sum("404" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    ("traceparent", "trace"),
    [
        (f"00-{'a' * 32}-{'b' * 16}-03", "a" * 32),
        (f"00-{'a' * 32}-{'b' * 16}-02", None),
        (f"00-{'0' * 32}-{'b' * 16}-01", None),
        (f"00-{'a' * 32}-{'0' * 16}-01", None),
        ("", None),
    ],
)
def test_only_a_sampled_trace_has_an_id(traceparent, trace):
    assert trace_id_of(traceparent) == trace
