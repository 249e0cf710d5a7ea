"""`lorakeet bench`, on a real Lorakeet, and on a server that answers in other servers' ways."""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import aclosing

import pytest
from aiohttp import web
from tokenizers import Tokenizer
from typer.testing import CliRunner

from lorakeet_cli.bench.client import Endpoint, Reply, base_url
from lorakeet_cli.bench.report import Targets, summarise
from lorakeet_cli.bench.run import Prompts, send_all
from lorakeet_cli.main import app
from lorakeet_cli.traffic.traces import Request, Trace, read_trace
from lorakeet_core.errors import SetupError
from support.cluster import Cluster, adapter_yaml, eventually
from support.ports import free_port

SMALL = ["--requests=12", "--rate=20", "--conversations=3", "--context-tokens=32"]
SMALL += ["--question-tokens=16", "--reply-tokens=4", "--turns=3"]


def lorakeet(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def cluster(tiny_model, tiny_adapters, tmp_path_factory):
    file = tmp_path_factory.mktemp("bench") / "adapters.yaml"
    file.write_text("---\n".join(adapter_yaml(name, tiny_adapters[name]) for name in "ab"))
    with Cluster(file, "--model", tiny_model, "--agents=1") as cluster:
        yield cluster


def test_a_run_agrees_with_the_servers_own_counts(cluster, tmp_path):
    def hit_tokens():
        return cluster.agents()["default-0"]["tiers"]["device"]["hitTokens"]

    trace = tmp_path / "trace.gz"
    plot = tmp_path / "plot.png"
    flags = f"--url={cluster.url}", f"--save-trace={trace}", f"--plot={plot}", "--json"
    figures = json.loads(lorakeet("bench", *SMALL, *flags))
    counts = figures["requests"], figures["failed"], figures["replyTokens"], figures["models"]
    assert counts == (12, 0, 48, 2)
    assert figures["hitRate"] > 0
    eventually(lambda: figures["hitRate"] == hit_tokens() / figures["promptTokens"])
    assert set(read_trace(trace).adapters) == {"default/a", "default/b"}
    assert plot.read_bytes().startswith(b"\x89PNG")

    table = lorakeet("bench", f"--url={cluster.url}/v1/", f"--trace={trace}", "--chat", "--skip=8")
    assert "4 requests" in table and "16 out" in table and "Between tokens" in table
    (state := tmp_path / "state.json").write_text(json.dumps(cluster.state()))
    predicted = json.loads(lorakeet("simulate", f"--trace={trace}", f"--profile={state}", "--json"))
    assert (
        predicted["profile"]["step"] == json.loads(state.read_text())["agents"][0]["rates"]["step"]
    )
    assert predicted["profile"]["stepTokens"] == 512


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model=absent"], "a first request for 'absent' at .* failed: HTTP 404"),
        (["--context-tokens=100000", "--requests=2", "--rate=99"], "every request failed.*context"),
        (["--url=ftp://x"], "--url should be like"),
        ([f"--url=127.0.0.1:{free_port()}"], "cannot be listed: no connection"),
        (["--plot=run.txt"], "should end in one of"),
        (["--save-trace=/no/folder/trace"], "cannot be written"),
        (["--requests=2000000"], "ask for fewer requests"),
    ],
    ids=range(7),
)
def test_bad_input_is_named(cluster, flags, cause):
    with pytest.raises(SetupError, match=cause):
        lorakeet("bench", f"--url={cluster.url}", *flags)


def test_neither_command_needs_torch():
    modules = "lorakeet_cli.main, lorakeet_cli.bench.run, lorakeet_cli.simulator.run"
    check = (
        f"import sys, {modules}; assert not {{'torch', 'numpy', 'llguidance'}} & {{*sys.modules}}"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_word_is_a_token_and_equal_blocks_are_equal_text(smollm):
    tokenizer = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    prompts = Prompts(512)
    requests = Request(0, 1000, 1, (1, 2)), Request(0, 900, 1, (1, 3))
    one, other = (tokenizer.encode(prompts.text_of(each)).ids for each in requests)
    assert (len(one), len(other)) == (1000, 900)
    assert one[:512] == other[:512] and one[512:528] != other[512:528]
    assert Prompts(512).text_of(requests[0]) != prompts.text_of(requests[0])


def test_the_figures_of_known_replies():
    replies = [
        Reply(0, 0.01, [1.0, 1.1, 1.2], 100, 3, 80),
        Reply(1, 0.02, [3.0, 3.1], 100, 2, None),
        Reply(2, 0.0, [0.5, 1.5], 200, 11, 20),
        Reply(3, 0.0, [0.5, 2.0], 100, 2, 0),
        Reply(4, failure="HTTP 429", message="slow down"),
    ]
    figures = summarise(replies, Targets(2, 0.2))
    assert (figures["goodRequests"], figures["goodput"], figures["hitRate"]) == (2, 0.4, 0.2)
    assert figures["ttft"] == {"p50": 0.5, "p90": 3.0, "p99": 3.0}
    assert figures["tbt"] == pytest.approx({"p50": 0.1, "p90": 1.5, "p99": 1.5})
    assert figures["failures"] == {"HTTP 429": {"count": 1, "first": "slow down"}}


@pytest.fixture
async def serve():
    async def start(handler, host="127.0.0.1"):
        site = web.Application()
        site.router.add_route("*", "/{path:.*}", handler)
        await (server := web.AppRunner(site, shutdown_timeout=0.01)).setup()
        await web.TCPSite(server, "127.0.0.1", 0).start()
        servers.append(server)
        url = base_url(f"{host}:{server.addresses[0][1]}")
        return aclosing(Endpoint(url, None, chat=True, timeout=30))

    servers = []
    yield start
    for server in servers:
        await server.cleanup()


def events(*deltas, end="\n\n"):
    return "".join(f"data: {json.dumps({'choices': [delta]})}{end}" for delta in deltas)


ROLE = {"delta": {"role": "assistant", "content": ""}}
WORD = {"delta": {"content": "Hi"}}
STOP = {"delta": {}, "finish_reason": "stop"}


@pytest.mark.parametrize(
    ("stream", "arrivals", "failure"),
    [
        (events(ROLE, WORD, WORD, STOP) + "data: [DONE]", 2, None),
        (": ping\r\n\r\n" + events(WORD, STOP, end="\r\n\r\n").replace("data: ", "data:"), 1, None),
        (events(ROLE, STOP), 1, None),
        (events(WORD), 1, "bad stream"),
        (events(WORD) + 'data: {"error": {"message": "gone"}}\n\n', 1, "error event"),
        ("data: [1]\n\n", 0, "bad stream"),
        ("<html>", 0, "bad stream"),
        ("data: [DONE]\n\n", 0, "bad stream"),
        ("\ufeff" + events(WORD, WORD, STOP), 2, None),
        ("data:\n\nevent: ping\ndata: ping\n\n" + events(WORD, STOP), 1, None),
        ("event: completion\n" + events(WORD, STOP), 1, None),
        (events(WORD) + 'event: error\ndata: {"message": "x"}\n\ndata: [DONE]', 1, "error event"),
        (events(WORD) + 'data: {"object": "error"}\n\ndata: [DONE]', 1, "error event"),
        (events(WORD, {"finish_reason": "abort"}) + "data: [DONE]", 1, "error event"),
    ],
    ids=range(14),
)
async def test_a_stream_counts_only_if_it_is_whole(serve, stream, arrivals, failure):
    async def answer(request):
        return web.Response(text=stream)

    async with await serve(answer) as endpoint:
        reply = await endpoint.complete(b"{}", time.monotonic())
    assert (len(reply.arrivals), reply.failure) == (arrivals, failure)


async def test_it_does_not_wait_for_replies_and_does_without_ignore_eos(serve):
    everyone = asyncio.Barrier(150)
    replies = []

    async def answer(request):
        if "ignore_eos" in (body := await request.json()):
            return web.json_response({"error": {"message": "unknown field"}}, status=400)
        if body["max_completion_tokens"] > 1:
            await everyone.wait()
        return web.Response(text=events(WORD, STOP))

    async with await serve(answer) as endpoint:
        await endpoint.probe("m")
        trace = Trace([Request(n / 1000, 16, 2, (n,), "m") for n in range(150)], 16)
        await send_all(trace, endpoint, replies.append)
    assert [reply.failure for reply in replies] == [None] * 150 and not endpoint.holds_lengths
    assert min(replies, key=lambda reply: reply.due).arrivals[0] >= 0.149


async def test_counts_may_come_apart_and_a_reply_of_another_length_is_noted(serve):
    counts = {"prompt_tokens": 16, "completion_tokens": None}, {"completion_tokens": 2}
    usage = "".join(f"data: {json.dumps({'usage': each})}\n\n" for each in counts)

    async def answer(request):
        return web.Response(text=events(WORD, WORD, STOP) + usage)

    replies = []
    trace = Trace([Request(0, 16, n, (n,), "m") for n in (1, 2, 3)], 16)
    async with await serve(answer) as endpoint:
        await send_all(trace, endpoint, replies.append)
    figures = summarise(replies, Targets(2, 0.2))
    assert (figures["promptTokens"], figures["replyTokens"], figures["otherLengths"]) == (48, 6, 2)
    unknown = summarise([Reply(0, 0, [1.0], asked_tokens=5)], Targets(2, 0.2))
    assert (unknown["promptTokens"], unknown["otherLengths"]) == (None, 0)


@pytest.mark.parametrize("refused", ["ignore_eos", "stream_options", "max_completion_tokens"])
async def test_it_drops_only_the_field_that_is_refused_and_keeps_no_cookie(serve, refused):
    async def answer(request):
        assert not request.cookies
        status = 422 if refused in await request.json() else 200
        return web.Response(text=events(WORD, STOP), status=status, headers={"Set-Cookie": "to=1"})

    async with await serve(answer, "localhost") as endpoint:
        await endpoint.probe("m")
    body = json.loads(endpoint.body("m", "Hi", 7))
    assert {"ignore_eos", "stream_options", "max_completion_tokens"} - body.keys() == {refused}
    assert body.get("max_completion_tokens", body.get("max_tokens")) == 7


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_a_reply_is_whole_at_done_whatever_its_connection_does(serve, monkeypatch, hangs_up):
    async def answer(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(f"{events(WORD, STOP)}data: [DONE]\n\n".encode())
        if hangs_up:
            await asyncio.sleep(0.05)
            request.transport.close()
        await asyncio.Event().wait()

    monkeypatch.setattr("lorakeet_cli.bench.client.LINGER_SECONDS", 60 if hangs_up else 0.01)
    async with await serve(answer) as endpoint, asyncio.timeout(20):
        reply = await endpoint.complete(b"{}", time.monotonic())
    assert (len(reply.arrivals), reply.failure) == (1, None)


def test_outputs_are_tried_before_the_run_and_left_as_they_were(tmp_path):
    def refused(*flags):
        with pytest.raises(SetupError) as error:
            lorakeet("bench", f"--url=127.0.0.1:{free_port()}", *flags)
        return str(error.value)

    line = '{"timestamp": 0, "input_length": 9, "output_length": 1, "hash_ids": [1]}'
    (trace := tmp_path / "trace").write_text(line)
    trace.chmod(0o755)
    for plot in (tmp_path / f"{'x' * 300}.png", trace / "run.png"):
        assert "cannot be written" in refused(f"--plot={plot}")
    assert "a file of their own" in refused(f"--trace={trace}", f"--save-trace={trace}")
    assert "no connection" in refused(f"--save-trace={trace}", f"--plot={tmp_path}/run.png")
    assert list(tmp_path.iterdir()) == [trace] and trace.read_text() == line
