"""The spans and logs of one run of `lorakeet up`, in which every secret says "hush"."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from support.cluster import Cluster, adapter_yaml, eventually, key_yaml
from support.collector import collector

SETTINGS = "{tenants: {hasty: {maxWait: 0.05}}, pools: {default: {maxSeqs: 1}}}"
CALLERS_SPAN = "c" * 16
TRACES = {
    name: f"{number:032x}"
    for number, name in enumerate(
        ("cold", "warm", "unsampled", "aborted", "timed_out", "invalid", "bad_key", "cut"), 1
    )
}
# Two processes read the wall clock, each at a moment of its own.
SKEW_NS = 50_000_000


@pytest.fixture(scope="module")
def run(tiny_model, tiny_adapters, tmp_path_factory, brake):
    folder = tmp_path_factory.mktemp("traces")
    documents = [key_yaml(f"{tenant}/keys", ci=f"hush-{tenant}") for tenant in ("a", "hasty")]
    documents.append(adapter_yaml("a/sql", tiny_adapters["a"], sharedWith=["hasty"]))
    (folder / "all.yaml").write_text("---\n".join(documents))
    (folder / "settings").write_text(SETTINGS)
    with collector() as seen:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": seen.url,
            "OTEL_EXPORTER_OTLP_HEADERS": "x-key=hush-collector",
            "OTEL_BSP_SCHEDULE_DELAY": "600000",  # Only an orderly stop sends the spans.
            "LORAKEET_LOG_FORMAT": "json",
            "LORAKEET_LOG_LEVEL": "debug",
            "LORAKEET_ADMIN_TOKEN": "hush-admin",
        }
        flags = ["--model", tiny_model, "--agents", 1, "--config", folder / "settings"]
        with Cluster(folder, *flags, env=env | brake.env) as cluster:
            ids = send_requests(cluster, brake)
    logs = [json.loads(line) for line in cluster.output.splitlines() if line.startswith("{")]
    return SimpleNamespace(ids=ids, logs=logs, output=cluster.output, **vars(seen))


def send_requests(cluster, brake):
    ids = {}

    @contextlib.contextmanager
    def ask(name, status=200, key="hush-a", traceparent=None, **changes):
        sampled = int(name != "unsampled")
        traceparent = traceparent or f"00-{TRACES[name]}-{CALLERS_SPAN}-0{sampled}"
        headers = {"Authorization": f"Bearer {key}", "traceparent": traceparent}
        body = {"model": "a/sql", "prompt": "hush now " * 20, "max_tokens": 4, "ignore_eos": True}
        body |= {"cache_salt": "hush-salt", "user": "hush-user"} | changes
        url = f"{cluster.url}/v1/completions"
        with cluster.http.stream("POST", url, json=body, headers=headers) as response:
            assert response.status_code == status, response.read()
            ids[name] = response.headers["x-request-id"]
            lines = response.iter_lines()
            next(lines)  # A stream has begun, and any other reply has ended.
            yield

    def finish(name, *arguments, **options):
        with ask(name, *arguments, **options):
            pass

    for name in ("cold", "warm", "unsampled"):
        finish(name)
    finish("malformed", traceparent="00-hush-01")
    finish("invalid", 400, temperature="hush")
    finish("bad_key", 401, key="hush-wrong")
    with brake.applied(), ask("aborted", stream=True, max_tokens=16000):
        finish("timed_out", 429, key="hush-hasty")
    eventually(cluster.is_idle)
    with brake.applied(), ask("cut", stream=True, max_tokens=16000):
        cluster.process.terminate()
        assert cluster.process.wait(60) == 0
    return ids


def spans_of(run, name):
    """Return a request's spans by their names. Of several with one name, the first is kept."""
    trace = TRACES.get(name) or next(
        s.trace for s in run.spans if s.attributes.get("lorakeet.request.id") == run.ids[name]
    )
    spans = sorted((s for s in run.spans if s.trace == trace), key=lambda s: -s.start)
    return {span.name: span for span in spans}


def test_a_callers_trace_goes_on_through_the_router_to_the_engine(run):
    spans = spans_of(run, "cold")
    whole, call, generate = (spans[n] for n in ("POST /v1/completions", "call agent", "generate"))
    assert (whole.parent, call.parent, generate.parent) == (CALLERS_SPAN, whole.id, call.id)
    assert [span.resource["service.name"] for span in (call, generate)] == [
        "lorakeet-router",
        "lorakeet-agent",
    ]
    assert whole.start <= spans["prepare"].end <= call.start <= call.end <= whole.end
    assert call.start - SKEW_NS < generate.start < generate.end < call.end + SKEW_NS
    phases = sorted((s for s in run.spans if s.parent == generate.id), key=lambda s: s.start)
    assert "queue" in spans
    assert [s.name for s in phases if s.name != "queue"] == ["adapter_load", "prefill", "decode"]
    times = [generate.start, *(t for s in phases for t in (s.start, s.end)), generate.end]
    assert times == sorted(times)
    loading = (spans["adapter_load"].end - spans["adapter_load"].start) / 1e9
    assert loading == pytest.approx(generate.attributes["lorakeet.seconds.adapter_load"], abs=1e-6)
    assert not any(span.failed for span in spans.values())


def test_the_router_and_the_agent_tell_of_the_same_request(run):
    spans = spans_of(run, "warm")
    router = spans["POST /v1/completions"].attributes
    agent = spans["generate"].attributes
    for shared in router.keys() & agent.keys():
        assert router[shared] == agent[shared]
    assert agent["lorakeet.request.id"] == run.ids["warm"]
    assert (agent["gen_ai.request.model"], agent["gen_ai.usage.output_tokens"]) == ("a/sql", 4)
    assert agent["gen_ai.usage.cache_read.input_tokens"] == agent["lorakeet.hit_tokens.device"] > 0
    assert "adapter_load" not in spans


def test_an_unsampled_trace_has_no_spans_and_a_malformed_one_starts_anew(run):
    assert not spans_of(run, "unsampled")
    assert all(s.attributes.get("lorakeet.request.id") != run.ids["unsampled"] for s in run.spans)
    spans = spans_of(run, "malformed")
    assert spans["POST /v1/completions"].parent == "" and "decode" in spans


@pytest.mark.parametrize(
    ("name", "on_router", "on_agent", "last_phase"),
    [
        ("aborted", "aborted", "aborted", "decode"),
        ("timed_out", "waited_too_long", "waited_too_long", "queue"),
        ("cut", "unavailable", "aborted", "decode"),
        ("invalid", "invalid_request", None, None),
        ("bad_key", "unauthorized", None, None),
    ],
)
def test_however_a_request_ends_so_do_its_spans(run, name, on_router, on_agent, last_phase):
    spans = spans_of(run, name)
    assert spans["POST /v1/completions"].attributes["lorakeet.outcome"] == on_router
    if on_agent:
        generate = spans["generate"]
        assert generate.attributes["lorakeet.outcome"] == on_agent
        assert (generate.failed, spans[last_phase].end) == (on_agent != "aborted", generate.end)
    else:
        assert "generate" not in spans


def test_a_failed_request_is_logged_with_its_ids_on_both_sides(run):
    lines = [line for line in run.logs if line.get("requestId") == run.ids["timed_out"]]
    assert sorted(line["service"] for line in lines) == ["agent", "up"]
    for line in lines:
        assert line["traceId"] == TRACES["timed_out"] and "waited_too_long" in line["message"]


def test_no_prompt_key_or_token_is_in_a_log_or_a_span(run):
    logged = {line.get("requestId") for line in run.logs}
    assert logged >= set(run.ids.values())
    assert "hush" not in run.output and not any(b"hush" in body for body in run.bodies)
