"""How `lorakeet up` starts, fails to start, and stops."""

import asyncio
import http.server
import os
import re
import shutil
import signal
import socket
import threading

import openai
import psutil
import pytest

from lorakeet_cli.host import share_cores
from lorakeet_cli.up import supervisor
from lorakeet_cli.up.supervisor import Supervisor
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_node_agent.launch import Launch
from support.cluster import FREE_PORTS, Cluster, adapter_yaml, eventually, failure, has_ended
from support.models import make_tiny_model, random_prompt
from support.reference import Reference

PROMPT = random_prompt(20)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_it(tiny_model, tmp_path, brake, how):
    env = brake.env | {"TMPDIR": str(tmp_path)}
    with Cluster(tmp_path, "--model", tiny_model, env=env) as cluster:
        agents = cluster.children()
        assert len(agents) == 2
        for process in (*agents, psutil.Process(cluster.process.pid)):
            assert {c.laddr.ip for c in process.net_connections()} == {"127.0.0.1"}
        with brake.applied(), cluster.stream("base:default", PROMPT, 16000) as (pieces, _):
            code = cluster.stop(how)
            if how != signal.SIGKILL:
                with pytest.raises(openai.APIError, match="shutting down"):
                    list(pieces)
        if how != signal.SIGKILL:
            assert code == 0 and all(map(has_ended, agents))
            assert not list(tmp_path.glob("lorakeet-*")), "the temporary state folder is removed"
        eventually(lambda: all(map(has_ended, agents)))


def test_ctrl_c_while_the_agents_load(tiny_model, tmp_path):
    cluster = Cluster(tmp_path, "--model", tiny_model)
    eventually(lambda: len(cluster.children()) == 2)
    agents = cluster.children()
    assert cluster.stop(signal.SIGINT) == 0
    assert all(map(has_ended, agents)) and "Traceback" not in cluster.output


def test_a_state_folder_keeps_revisions_across_runs(
    tiny_model, tiny_adapters, references, tmp_path
):
    source = shutil.copytree(tiny_adapters["a"], tmp_path / "source")
    manifest = tmp_path / "a.yaml"
    manifest.write_text(adapter_yaml("a", source, pinned=True))
    arguments = [manifest, "--model", tiny_model, "--state-dir", tmp_path / "state"]
    with Cluster(*arguments, "--agents", 1):
        assert "is using the state folder" in failure("up", *FREE_PORTS, *arguments)
    shutil.copytree(tiny_adapters["b"], source, dirs_exist_ok=True)
    with Cluster(*arguments, "--agents", 2) as cluster:
        assert cluster.complete("a", PROMPT).text == references["a"].text(PROMPT, 8)
        eventually(lambda: len(cluster.adapter("a")["agents"]) == 2)
    with Cluster(*arguments, "--agents", 1, "--set", "maxRank=2") as cluster:
        assert "maxRank of 2" in cluster.adapter("a")["message"]


def test_two_pools_from_a_config_file(tiny_model, tiny_adapters, tmp_path):
    other = make_tiny_model(tmp_path / "other", seed=5)
    config = tmp_path / "settings.yaml"
    config.write_text(f"pools:\n  one: {{model: {tiny_model}}}\n  two: {{model: {other}}}\n")
    (tmp_path / "a.yaml").write_text(adapter_yaml("a", tiny_adapters["a"], pool="two"))
    with Cluster(tmp_path, "--config", config, "--agents", 1) as cluster:
        for model, agent, reference in [
            (str(tiny_model), "one-0", Reference(tiny_model)),
            ("base:two", "two-0", Reference(other)),
            ("a", "two-0", Reference(other, tiny_adapters["a"])),
        ]:
            reply = cluster.complete(model, PROMPT)
            assert (reply.agent, reply.text) == (agent, reference.text(PROMPT, 8))


@pytest.mark.parametrize("flag", ["--port", "--admin-port"])
def test_a_busy_port(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = failure("up", *FREE_PORTS, flag, port)
    assert line == f"lorakeet: port {port} is already in use: choose another with {flag}"


@pytest.fixture
def empty_hub(tmp_path):
    class NotFound(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), NotFound) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        server.shutdown()


def test_an_unknown_model(empty_hub, tmp_path):
    def cause(model, **env):
        return failure("up", *FREE_PORTS, "--model", model, env=empty_hub | env)

    assert "'nobody/nothing': there is no such folder, and the" in cause("nobody/nothing")
    assert "hub cannot be reached" in cause("nobody/nothing", HF_HUB_OFFLINE="1")
    assert "no such folder" in cause("/no/such/folder")
    assert "config.json cannot be read" in cause(tmp_path)


def test_other_mistakes_are_one_line_too(tiny_model, tmp_path):
    up = ["up", *FREE_PORTS, "--model", tiny_model, "--agents", 1]
    assert "no file or folder" in failure(*up, tmp_path / "missing")
    assert "did you mean 'slots'" in failure(*up, "--set", "slotz=3")
    assert "cannot be read" in failure(*up, "--config", tmp_path / "missing.yaml")
    assert "kv.device.size" in failure(*up, "--set", "kv.device.size=1")
    damaged = shutil.copytree(tiny_model, tmp_path / "damaged")
    os.truncate(damaged / "model.safetensors", 9000)
    assert "model.safetensors cannot be read" in failure(*up, "--model", damaged)


def test_status_with_nothing_running():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        line = failure("status", "--admin-port", unused.getsockname()[1])
    assert "is `lorakeet up` running?" in line


async def test_an_agent_that_stops_answering_is_replaced(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(supervisor, "HUNG_SECONDS", 0.1)
    launch = Launch("one", {"model": "tiny"}, str(tiny_model), str(tmp_path), "token", 1, 0)
    changes = asyncio.Queue()
    launches = {AgentAddress("one", "default"): launch}
    running = asyncio.create_task(Supervisor(launches, changes.put_nowait, lambda _: False).run())
    try:
        assert [bool((await changes.get())[0].url) for _ in range(3)] == [True, False, True]
    finally:
        running.cancel()
        await asyncio.wait([running])
    output = capsys.readouterr().out
    assert "one has stopped answering; restarting it" in output
    assert not any(psutil.pid_exists(int(pid)) for pid in re.findall(r"pid (\d+)", output))


def test_cores_are_shared_out():
    assert [share_cores(*case) for case in ((2, 1), (7, 2), (2, 3))] == [[2], [4, 3], [1, 1, 1]]
