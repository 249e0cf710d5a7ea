"""Tenants who do not trust each other, on a cluster that loses an agent."""

import asyncio
import contextlib
import json
import os
import random
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.cluster import LORAKEET, Cluster, adapter_yaml, eventually, failure, key_yaml
from support.models import random_prompt

ADMIN = {"LORAKEET_ADMIN_TOKEN": "hush-admin"}
KEYS = {
    tenant: f"hush {tenant}" for tenant in ("a", "b", "c", "paced", "counted", "single", "hasty")
}
LIMITS = """
tenants:
  c: {pools: []}
  paced: {requestsPerMinute: 2}
  counted: {tokensPerMinute: 30}
  single: {maxRequests: 1}
  hasty: {maxWait: 0.0001}
pools: {default: {maxSeqs: 12, slots: 2}}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tenants")


@pytest.fixture(scope="module")
def cluster(tiny_model, tiny_adapters, folder, brake):
    documents = [key_yaml(f"{tenant}/keys", ci=key) for tenant, key in KEYS.items()] + [
        adapter_yaml("a/sql", tiny_adapters["a"], aliases=["Org/Sql v2", "open"]),
        adapter_yaml("a/open", tiny_adapters["c"], sharedWith=["b", "c"]),
        adapter_yaml("a/broken", "./private-path", sharedWith=["*"]),
        adapter_yaml("b/sql", tiny_adapters["b"]),
        adapter_yaml("hasty/own", tiny_adapters["d"]),
    ]
    (folder / "all.yaml").write_text("---\n".join(documents))
    (folder / "settings").write_text(LIMITS)
    flags = ["--config", folder / "settings", "--usage-log", folder / "usage"]
    flags += ["--state-dir", folder / ".state"]
    with Cluster(folder, "--model", tiny_model, *flags, env=ADMIN | brake.env) as cluster:
        yield cluster
    written = [folder / "usage", *(folder / ".state").rglob("*.json")]
    assert "hush" not in cluster.output + "".join(path.read_text() for path in written)


def bearer(tenant):
    return {"Authorization": f"Bearer {KEYS.get(tenant, tenant)}".encode()}


def ask(cluster, tenant, model="base:default", headers=None, **more):
    body = {"model": model, "prompt": [5] * 20, "max_tokens": 12, "ignore_eos": True} | more
    headers = bearer(tenant) | (headers or {})
    return cluster.http.post(f"{cluster.url}/v1/completions", json=body, headers=headers)


def usage_lines(folder):
    """Return the usage log's whole lines. A request's line is written a while after its reply."""
    return [json.loads(line) for line in (folder / "usage").read_text().split("\n")[:-1]]


def usage_of(folder, request_id):
    (line,) = eventually(lambda: [u for u in usage_lines(folder) if u["requestId"] == request_id])
    return line


def test_each_tenant_lists_and_calls_only_its_own_and_what_is_shared(cluster, references):
    def listed(tenant):
        client = cluster.client.with_options(api_key=KEYS[tenant])
        return {model.id for model in client.models.list() if model.owned_by != "lorakeet"}

    assert listed("a") == {"a/sql", "Org/Sql v2", "a/open", "sql", "open"}
    assert (listed("b"), listed("c"), listed("paced")) == ({"b/sql", "sql", "a/open"}, set(), set())
    prompt = random_prompt(20)
    for tenant, model, weights in [
        ("a", "Org/Sql v2", "a"),
        ("b", "sql", "b"),
        ("b", "a/open", "c"),
    ]:
        reply = cluster.complete(model, prompt, headers=bearer(tenant))
        assert reply.text == references[weights].text(prompt, 8)
    missing = ask(cluster, "b", "a/none").text
    for tenant, model in [
        ("b", "a/sql"),
        ("b", "Org/Sql v2"),
        ("c", "a/open"),
        ("c", "base:default"),
    ]:
        response = ask(cluster, tenant, model)
        assert (response.status_code, response.text) == (404, missing.replace("a/none", model))
    assert ["private" in ask(cluster, tenant, "a/broken").text for tenant in "ab"] == [True, False]
    assert "'open' means a/open" in cluster.adapter("a/sql")["message"]


@pytest.mark.parametrize("model", ["base:default", "a/open"])
def test_no_tenant_hits_anothers_prompt_or_its_tokens(cluster, model):
    def hits(tenant):
        before = cluster.metric("reused_prompt_tokens_total")
        cached = cluster.complete(model, "the quick fox " * 20, headers=bearer(tenant)).cached
        return cached > 0, cluster.metric("reused_prompt_tokens_total") > before

    assert [hits(tenant) for tenant in "abab"] == [(False, False)] * 2 + [(True, True)] * 2


def test_a_key_works_while_its_secret_has_it(cluster, folder):
    for headers in ({}, {"Authorization": "Basic abc"}, bearer("wrong"), bearer("hush-admin")):
        response = cluster.http.get(f"{cluster.url}/v1/models", headers=headers)
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    with pytest.raises(openai.AuthenticationError):
        cluster.client.completions.create(model="a/sql", prompt="x")
    (folder / "more.yaml").write_text(key_yaml("b/more", old="hush-é:=\n"))
    eventually(lambda: ask(cluster, "hush-é:=", "sql").status_code == 200)
    (folder / "more.yaml").unlink()
    eventually(lambda: ask(cluster, "hush-é:=", "sql").status_code == 401)
    assert cluster.http.get(f"{cluster.url}/readyz").status_code == 200


def test_the_whole_fleet_is_shown_only_for_the_admin_ports_token(cluster):
    for path in ("/metrics", "/admin/fleet"):
        for headers, code in (({}, 401), (bearer("a"), 403)):
            assert cluster.http.get(cluster.admin_url + path, headers=headers).status_code == code
    status = ["status", "--admin-port", cluster.admin_port]
    assert "set LORAKEET_ADMIN_TOKEN" in failure(*status)
    assert b"a/sql" in subprocess.check_output([LORAKEET, *status], env=os.environ | ADMIN)


def test_rates_end_in_a_429_that_says_when_to_come_back(cluster):
    *served, refused = (ask(cluster, "paced") for _ in range(3))
    assert [response.status_code for response in served] == [200, 200]
    assert refused.status_code == 429 and 1 < int(refused.headers["retry-after"]) <= 30
    # Only prompt and output together are over the limit.
    first, second = (ask(cluster, "counted", max_tokens=25) for _ in range(2))
    assert (first.status_code, second.status_code) == (200, 429)
    assert "30 tokens a minute" in second.text


def test_usage_lines_and_counters_say_who_used_what(cluster, folder):
    names = [f'tenant_{kind}_tokens_total{{tenant="b"}}' for kind in ("prompt", "cached", "output")]
    ask(cluster, "b", "a/open")
    before = [cluster.metric(name) for name in names]
    reply = ask(cluster, "b", "a/open", headers={"x-request-id": 'trip "7"'})
    line = usage_of(folder, reply.headers["x-request-id"])
    assert line.pop("time").endswith("Z") and line.pop("seconds") > line.pop("deviceSeconds") > 0
    assert line == {
        "version": 1,
        "requestId": reply.headers["x-request-id"],
        "clientRequestId": 'trip "7"',
        "caller": "b",
        "keyId": "keys/ci",
        "owner": "a",
        "adapter": "a/open",
        "pool": "default",
        "revision": reply.headers["x-lorakeet-revision"],
        "outcome": "ok",
        "promptTokens": 20,
        "cachedTokens": 16,
        "outputTokens": 12,
    }
    assert [cluster.metric(n) - was for n, was in zip(names, before, strict=True)] == [20, 16, 12]
    line = usage_of(folder, ask(cluster, "wrong").headers["x-request-id"])
    assert (line["caller"], line["outcome"], line["promptTokens"]) == (None, "unauthorized", 0)


async def begin(cluster, tenant, model, prompt, stream=True):
    """Ask for a long reply on a connection of its own, and return that."""
    body = {"model": model, "prompt": prompt, "max_tokens": 16000, "ignore_eos": True}
    content = json.dumps(body | {"stream": stream})
    reader, writer = await asyncio.open_connection("127.0.0.1", int(cluster.url.split(":")[2]))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEYS[tenant]}\r\n"
    writer.write(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
    return reader, writer


async def test_waiting_is_bounded_and_so_are_requests_at_once(cluster, brake):
    with brake.applied():
        reply, own = await begin(cluster, "single", "base:default", [5])
        await reply.readuntil(b"data:")
        assert "requests at once: 1" in ask(cluster, "single").text
        own.close()
        await own.wait_closed()
    eventually(cluster.is_idle)
    # Its adapter is in no slot, and a load takes longer than it may wait.
    response = ask(cluster, "hasty", "own", stream=True)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert "waited 0.0001 s" in response.text


async def test_a_thousand_aborted_requests_leave_nothing_held(cluster, folder, references):
    rng = random.Random(0)
    at_once = asyncio.Semaphore(60)
    # Lines are written in order, so earlier tests have none to come after this one.
    usage_of(folder, ask(cluster, "wrong").headers["x-request-id"])
    lines_before = len(usage_lines(folder))

    async def abort(number):
        async with at_once:
            model = rng.choice(["sql", "a/open", "base:default"])
            prompt = random_prompt(rng.randrange(1, 200), number)
            reader, writer = await begin(cluster, "a", model, prompt, stream=number % 3 > 0)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(reader.read(1), rng.choice([0.001, 0.02, 0.3]))
            if number % 99 == 1:
                await reader.readuntil(b"data:")  # However slow the machine, some have begun.
            writer.close()
            await writer.wait_closed()

    def holds_nothing():
        agents = cluster.agents().values()
        return {(a["spareSlots"], a["tiers"]["device"]["heldBytes"]) for a in agents} == {(2, 0)}

    await asyncio.gather(*map(abort, range(1000)))
    eventually(lambda: len(usage_lines(folder)) >= lines_before + 1000)
    lines = usage_lines(folder)[lines_before:]
    assert Counter(line["outcome"] for line in lines) == {"aborted": 1000}
    assert {line["outputTokens"] > 0 for line in lines} == {False, True}
    assert cluster.metric('tenant_requests_in_flight{tenant="a"}') == 0
    eventually(lambda: cluster.is_idle() and holds_nothing())
    prompt = random_prompt(30)
    reply = cluster.complete("sql", prompt, headers=bearer("b"))
    assert reply.text == references["b"].text(prompt, 8)


def test_twenty_streams_outlive_an_agent_with_the_text_of_an_undisturbed_run(
    cluster, folder, brake
):
    client = cluster.client.with_options(api_key=KEYS["a"])
    count = 300

    def begin_stream(number):
        return client.completions.create(
            model=("sql", "a/open")[number % 2],
            prompt=random_prompt(30, number),
            max_tokens=count,
            temperature=number % 4 // 2,
            seed=number,
            stream=True,
            extra_body={"ignore_eos": True},
        )

    def text_of(stream):
        choices = [event.choices[0] for event in stream]
        assert choices[-1].finish_reason == "length"
        return "".join(choice.text for choice in choices)

    def agent_with_eight_begun():
        begun = [stream.result().response for stream in beginning if stream.done()]
        counts = Counter(response.headers["x-lorakeet-agent"] for response in begun)
        return next((name for name in counts if counts[name] >= 8), None)

    eventually(lambda: all(agent["pid"] for agent in cluster.agents().values()))
    with ThreadPoolExecutor(20) as threads:
        undisturbed = list(threads.map(lambda n: text_of(begin_stream(n)), range(20)))
        before = cluster.metric("failovers_total")
        with brake.applied():
            beginning = [threads.submit(begin_stream, number) for number in range(20)]
            busy = eventually(agent_with_eight_begun)
            os.kill(cluster.agents()[busy]["pid"], signal.SIGKILL)
        streams = [stream.result() for stream in beginning]
        assert list(threads.map(text_of, streams)) == undisturbed
    assert cluster.metric("failovers_total") - before >= 8
    for stream in streams:
        line = usage_of(folder, stream.response.headers["x-request-id"])
        assert (line["outcome"], line["promptTokens"], line["outputTokens"]) == ("ok", 30, count)
