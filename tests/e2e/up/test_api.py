"""The OpenAI API of one running cluster, through the `openai` client."""

import functools
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from lorakeet_core.protocol.digests import revision_digest
from support.cluster import LORAKEET, Cluster, adapter_yaml, eventually
from support.models import random_prompt

CHAT = [{"role": "user", "content": "Tell me about the quick brown fox and the lazy dog."}]
MODELS = {"tiny": None, "a": "a", "default/c": "c", "team-a/sql": "b", "team-b/sql": "d"}


@pytest.fixture(scope="module")
def cluster(tiny_model, tiny_adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    documents = [adapter_yaml(name, tiny_adapters[of]) for name, of in MODELS.items() if of]
    documents.append(adapter_yaml("tiny", tiny_adapters["a"]))
    documents.append(adapter_yaml("lost", "./[bold]\u202enowhere"))
    (folder / "adapters.yaml").write_text("---\n".join(documents))
    settings = ["--set", "servedNames=[tiny]", "--set", "maxSeqs=8"]
    with Cluster(folder, "--model", tiny_model, *settings) as cluster:
        yield cluster


def test_models_lists_what_can_be_called(cluster):
    listed = {model.id: model.root for model in cluster.client.models.list()}
    adapters = {"default/a", "default/c", "default/tiny", "team-a/sql", "team-b/sql"}
    # The bare name `tiny` means the base model.
    bare = {"a": "default/a", "c": "default/c"}
    assert listed == {name: name for name in ("tiny", "base:default", *adapters)} | bare


def test_an_adapter_named_like_the_base_model_is_pointed_out(cluster):
    assert [problem["where"] for problem in cluster.state()["problems"]] == ["default/tiny"]


@pytest.mark.parametrize("model", MODELS)
def test_chat_equals_the_reference_whole_and_streamed(cluster, references, model):
    reference = references[MODELS[model]]
    prompt = reference.chat_prompt(CHAT)
    expected = reference.text(prompt, 30, ignore_eos=False)
    ask = {"model": model, "messages": CHAT, "max_tokens": 30, "temperature": 0}
    whole = cluster.client.chat.completions.create(**ask)
    assert (whole.model, whole.choices[0].message.content) == (model, expected)
    assert whole.usage.prompt_tokens == len(prompt)
    assert whole.usage.prompt_tokens_details.cached_tokens == 0

    usage = {"include_usage": True}
    *chunks, last = cluster.client.chat.completions.create(**ask, stream=True, stream_options=usage)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 16 * 16 > 0
    for reply in (whole, *chunks, last):
        type(reply).model_validate(reply.to_dict())


def test_a_mixed_batch_equals_the_reference_cold_and_cached(cluster, references):
    jobs = [(model, random_prompt(40 + 9 * n, n)) for n, model in enumerate([*MODELS] * 4)]
    expected = [references[MODELS[model]].text(prompt, 24) for model, prompt in jobs]
    with ThreadPoolExecutor(len(jobs)) as threads:
        cold, again = (
            list(threads.map(lambda job: cluster.complete(*job, 24), jobs)) for _ in range(2)
        )
    for (_, prompt), text, first, second in zip(jobs, expected, cold, again, strict=True):
        assert (first.text, second.text, first.cached) == (text, text, 0)
        # Under load, a short prompt may be cheaper to run again on the other agent.
        whole_blocks = (len(prompt) - 1) // 16 * 16
        assert second.cached == (whole_blocks if first.agent == second.agent else 0)
    assert any(reply.cached for reply in again)


def test_a_second_turn_reaches_the_agent_that_holds_the_first(cluster, references):
    agents = set()
    for seed in range(24):
        name = ("a", None)[seed % 2]
        prompt = random_prompt(20, 100 + seed)
        first = cluster.complete(name or "tiny", prompt, 30)
        history = prompt + references[name].greedy(prompt, 30)
        second = cluster.complete(name or "tiny", [*history, 5, 6, 7])
        assert (second.agent, first.cached, second.cached) == (first.agent, 0, 48)
        agents.add(first.agent)
        agents.update(cluster.complete("tiny", [seed]).agent for _ in range(2))
    assert len(agents) == 2


def test_a_salt_has_a_cache_of_its_own(cluster):
    prompt = random_prompt(40, 77)
    salts = [None, "x", "y", "x", None]
    hits = [cluster.complete("a", prompt, cache_salt=salt).cached for salt in salts]
    assert hits == [0, 0, 0, 32, 32]


def test_headers_name_the_request_agent_and_revision(cluster, tiny_adapters):
    with cluster.stream("a", "hi", 2) as (_, headers):
        assert headers["x-lorakeet-revision"] == revision_digest(tiny_adapters["a"])
        assert headers["x-lorakeet-agent"] in cluster.agents()
        assert headers["x-request-id"]


def test_the_end_token_stops_a_reply_unless_ignored(cluster, references):
    prompts = ([token] for token in range(2, 384))
    prompt = next(p for p in prompts if len(references[None].greedy(p, 10, stop=(1,))) < 10)
    stopped = cluster.complete("tiny", prompt, 10, ignore_eos=False)
    assert stopped.text == references[None].text(prompt, 10, ignore_eos=False)
    assert stopped.finish == "stop" and stopped.usage["completion_tokens"] < 10
    assert cluster.complete("tiny", prompt, 10).usage["completion_tokens"] == 10


def test_a_stop_string_ends_the_reply_and_the_work(cluster):
    text = cluster.complete("a", "fox", 40).text
    stop = next(text[i : i + 3] for i in range(10, 40) if text[i : i + 3].isascii())
    reply = cluster.complete("a", "fox", 16000, stop=stop)
    assert (reply.text, reply.finish) == (text[: text.index(stop)], "stop")
    eventually(cluster.is_idle)


def test_sampling_settings_take_effect(cluster):
    def text(**options):
        return cluster.complete("a", "fox", 30, **{"temperature": 1.5} | options).text

    assert text(seed=1) == text(seed=1) != text(seed=2)
    assert text() != text()
    assert text(top_k=1) == text(top_p=0) == text(temperature=0)


def test_what_clients_send_out_of_habit_is_accepted(cluster):
    create = cluster.client.chat.completions.create
    ask = {"model": "a", "temperature": 0}
    first = create(**ask, messages=CHAT, max_tokens=5).choices[0].message
    parts = [{"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]}]
    habits = {"n": 1, "user": "me", "presence_penalty": 0.0, "logprobs": False, "stop": None}
    again = create(**ask, messages=parts, max_completion_tokens=5, **habits).choices[0].message
    assert again.content == first.content
    assert create(**ask, messages=[*CHAT, first.model_dump(), *CHAT], max_tokens=1).choices


def tool(name, **function):
    return {"type": "function", "function": {"name": name} | function}


def fitting(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


BAD_BODIES = [
    ({"model": "sql"}, 404, "no model 'sql'"),
    ({"model": "base:nowhere"}, 404, "no model"),
    ({"model": "lost"}, 503, "there is no folder"),
    ({"model": None}, 400, "model"),
    ({"messages": []}, 400, "messages"),
    ({"messages": [{"role": "user", "content": 123}]}, 400, "messages.0.content"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
    ({"messages": [{"role": "wizard", "content": ""}]}, 400, "messages.0.role"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "surrogate"),
    ({"messages": [{"role": "user", "content": "\x01" * 17_000}]}, 400, "16384-token context"),
    ({"max_tokens": -1}, 400, "max_tokens"),
    ({"max_tokens": 10**30}, 400, "max_tokens can be at most"),
    ({"temperature": -1}, 400, "temperature"),
    ({"temperature": float("nan")}, 400, "not valid JSON"),
    ({"top_p": 1.5}, 400, "top_p"),
    ({"seed": 2**64}, 400, "seed"),
    ({"stop": [""]}, 400, "stop"),
    ({"stream": "yes"}, 400, "stream"),
    ({"n": 129}, 400, "n: "),
    ({"frequency_penalty": 2.5}, 400, "frequency_penalty"),
    ({"repetition_penalty": 0}, 400, "repetition_penalty"),
    ({"min_tokens": 9, "max_tokens": 8}, 400, "min_tokens"),
    ({"logit_bias": {"384": 1}}, 400, "logit_bias: token ids must be from 0 to 383"),
    ({"logit_bias": {"-1": 1}}, 400, "logit_bias"),
    ({"logit_bias": dict.fromkeys(range(20_000), "x")}, 400, "at most 16384 tokens"),
    ({"stop_token_ids": [384]}, 400, "stop_token_ids: token ids"),
    ({"top_logprobs": 3}, 400, "needs logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, 400, "top_logprobs"),
    ({"modalities": ["audio"]}, 400, "'modalities' is supported here only as"),
    ({"prediction": {"type": "content"}}, 400, "'prediction' is not supported"),
    ({"chat_template_kwargs": {"messages": []}}, 400, "messages cannot be set"),
    ({"tools": [{"type": "function"}]}, 400, "tools.0.function"),
    ({"tools": [{"type": "custom", "custom": {}}]}, 400, "tools.0"),
    ({"tools": [tool("a"), tool("a")]}, 400, "two are named 'a'"),
    ({"tools": [tool(f"a{n}") for n in range(513)]}, 400, "512"),
    ({"tool_choice": "required"}, 400, "needs tools"),
    ({"tools": [tool("a")], "tool_choice": tool("b")}, 400, "'b' is not among"),
    ({"tools": [tool("a", parameters={"type": "array"}, strict=True)]}, 400, "of type object"),
    ({"response_format": {"type": "yaml"}}, 400, "response_format"),
    (fitting({"type": "wizard"}), 400, "wizard"),
    (fitting({"type": "array", "uniqueItems": True}), 400, "uniqueItems"),
    (fitting({"type": "integer", "minimum": 2, "maximum": 1}), 400, "minimum"),
    (fitting({"$ref": "#/$defs/lost"}), 400, "lost"),
    (fitting({"$ref": "#"}), 400, "schema"),
    (fitting({"type": "string", "pattern": "("}), 400, "schema"),
    (fitting({"enum": ["x" * 1000] * 1100}), 400, "at most 1 MiB"),
    (fitting(functools.reduce(lambda s, _: {"items": s}, range(180), {})), 400, "schema"),
    ({"temprature": 0}, 400, "did you mean 'temperature'"),
    ({"prompt": ""}, 400, "empty"),
    ({"prompt": [384]}, 400, "from 0 to 383"),
    ({"prompt": [-1]}, 400, "from 0 to 383"),
    ({"prompt": [True]}, 400, "prompt"),
    ({"prompt": ["one", [384]]}, 400, "from 0 to 383"),
    ({"prompt": ["one", ""]}, 400, "empty"),
    ({"prompt": ["one"] * 1025}, 400, "at most 1024 prompts"),
    ({"prompt": ["one"] * 9, "n": 128}, 400, "times the number of prompts"),
    ({"prompt": "x", "suffix": "y"}, 400, "'suffix'"),
]


def assert_error(response, status, cause):
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    assert cause in error["message"]


@pytest.mark.parametrize(("changes", "status", "cause"), BAD_BODIES)
def test_a_bad_request_names_its_cause(cluster, changes, status, cause):
    path, body = ("", {}) if "prompt" in changes else ("/chat", {"messages": CHAT})
    content = json.dumps({"model": "a", "stream": True} | body | changes)
    response = cluster.http.post(f"{cluster.url}/v1{path}/completions", content=content)
    assert_error(response, status, cause)


def test_bad_bodies_and_routes_have_the_same_shape(cluster):
    url = f"{cluster.url}/v1/completions"
    post = cluster.http.post
    for content in (b"", b"{", b"\xff", b"[" * 100_000):
        assert_error(post(url, content=content), 400, "not valid JSON")
    assert_error(post(url, content=b"[]"), 400, "JSON object")
    assert_error(post(url, content=bytes(17 * 2**20)), 413, "16 MiB")
    assert_error(post(url, content=(bytes(2**20) for _ in range(17))), 413, "16 MiB")
    assert_error(cluster.http.get(url), 405, "GET")
    assert_error(post(f"{cluster.url}/v1/embeddings"), 404, "/v1/embeddings")
    assert_error(cluster.http.get(f"{cluster.url}/admin/state"), 404, "/admin/state")
    with pytest.raises(openai.BadRequestError) as caught:
        cluster.client.chat.completions.create(model="a", messages=CHAT, n=300)
    assert caught.value.param == "n"


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_aborts_requests_that_run_and_requests_that_wait(cluster, stream):
    aborted = functools.partial(cluster.agents_metric, "requests_total", outcome="aborted")
    before = aborted()
    sockets = []
    for index in range(20):
        body = {"model": "a", "prompt": [index], "max_tokens": 16000, "ignore_eos": True}
        content = json.dumps(body | {"stream": stream})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n"
        sockets.append(socket.create_connection(("127.0.0.1", int(cluster.url.split(":")[2]))))
        sockets[-1].sendall((head + content).encode())
    eventually(lambda: sum(a["running"] + a["waiting"] for a in cluster.agents().values()) == 20)
    assert any(agent["waiting"] for agent in cluster.agents().values())
    for connection in sockets:
        connection.close()
    eventually(lambda: cluster.is_idle() and aborted() - before >= 20)
    assert aborted() - before == 20


def test_metrics_count_tokens_and_gain_no_series_from_unknown_models(cluster):
    def samples():
        text = cluster.http.get(f"{cluster.admin_url}/metrics").text
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }

    def traffic(unknown):
        cluster.complete("a", random_prompt(20, 55), 7)
        cluster.http.post(f"{cluster.url}/v1/completions", json={"model": unknown, "prompt": "x"})
        return samples()

    before = traffic("one")
    after = traffic("two")
    assert before.keys() == after.keys()
    expected = {
        ("lorakeet_prompt_tokens_total", "default"): 20,
        ("lorakeet_cached_tokens_total", "default"): 16,
        ("lorakeet_output_tokens_total", "default"): 7,
        ("lorakeet_time_to_first_token_seconds_count", "default"): 1,
        ("lorakeet_requests_total", "model_not_found", ""): 1,
    }
    assert {key: after[key] - before[key] for key in expected} == expected


def test_status_shows_adapters_and_agents_as_text(cluster):
    command = [LORAKEET, "status", "--admin-port", cluster.admin_port]
    lines = subprocess.check_output(command, text=True).splitlines()
    rows = {line.split()[0]: line for line in reversed(lines) if line.strip()}
    assert rows["default/a"].split()[1] == rows["default-1"].split()[1] == "yes"
    assert "[bold]?nowhere" in rows["default/lost"]

    def shown():
        return json.loads(subprocess.check_output([*command, "--json"]))

    eventually(lambda: shown()["adapters"] == cluster.state()["adapters"])
    assert set(shown()["agents"][0]["tiers"]) == {"device", "ram", "fast", "cold"}


@pytest.mark.parametrize("path", ["/healthz", "/readyz"])
def test_probes_pass_although_an_adapter_is_refused(cluster, path):
    assert cluster.http.get(cluster.url + path).status_code == 200
