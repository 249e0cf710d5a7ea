"""An adapter is suspended and resumed, and a model stops loading, under `lorakeet up`."""

import os
import re
import shutil
import signal

from support.cluster import Cluster, adapter_yaml, eventually
from support.models import random_prompt

PROMPT = random_prompt(20)


def test_a_suspended_adapter_outlasts_a_restart_and_its_source(
    tiny_model, tiny_adapters, references, brake, tmp_path
):
    source = shutil.copytree(tiny_adapters["a"], tmp_path / "source")
    file = tmp_path / "adapters.yaml"
    arguments = [file, "--model", tiny_model, "--agents", 1, "--state-dir", tmp_path / "state"]

    def write(**spec):
        file.write_text(adapter_yaml("a", source, pinned=True, **spec))

    def ask(cluster):
        body = {"model": "a", "prompt": PROMPT}
        return cluster.http.post(f"{cluster.url}/v1/completions", json=body)

    write(suspend=True)
    with Cluster(*arguments, env=brake.env | {"STAND_IN_ENGINE": "0"}) as cluster:
        revision = eventually(lambda: cluster.adapter("a")["revision"])
    shutil.rmtree(source)
    with Cluster(*arguments, env=brake.env) as cluster:
        assert ask(cluster).status_code == 403
        write()
        assert cluster.wait_ready("a")["revision"] == revision
        assert cluster.complete("a", PROMPT).text == references["a"].text(PROMPT, 8)
        body = {"model": "a", "prompt": PROMPT, "max_tokens": 600, "stream": True}
        options = {"extra_body": {"ignore_eos": True}, "stream_options": {"include_usage": True}}
        with brake.applied():
            running = cluster.client.completions.create(**body, **options)
            write(suspend=True)
            cluster.wait_refused("a", "it is suspended")
            assert ask(cluster).status_code == 403
            eventually(lambda: not cluster.agents()["default-0"]["pinned"])
            assert cluster.agents()["default-0"]["running"] == 1
        assert list(running)[-1].usage.completion_tokens == 600


def test_an_adapter_says_why_its_pools_agent_cannot_start_again(
    tiny_model, tiny_adapters, brake, tmp_path
):
    model = shutil.copytree(tiny_model, tmp_path / tiny_model.name)
    (file := tmp_path / "adapters.yaml").write_text(adapter_yaml("a", tiny_adapters["a"]))
    stand_in = brake.env | {"STAND_IN_ENGINE": "0"}
    with Cluster(file, "--model", model, "--agents", 1, env=stand_in) as cluster:
        (model / "tokenizer.json").write_text("{")
        os.kill(int(re.search(r"\(pid (\d+)", cluster.output)[1]), signal.SIGKILL)
        message = cluster.wait_refused("a", "default-0 cannot start")["message"]
        assert "tokenizer" in message
