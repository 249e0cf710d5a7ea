"""What `lorakeet import` makes of a pasted vLLM command line."""

import json

import pytest

from lorakeet_cli.importing.command_line import parse_command_line
from lorakeet_cli.importing.pool_settings import plan_settings
from lorakeet_cli.importing.vllm_flags import translate
from lorakeet_core.errors import SetupError

FLAGS = "--enable-lora --max-loras 4 --lora-modules a=/x/a"


def translated(text):
    return translate(parse_command_line(text))


@pytest.mark.parametrize(
    "text",
    [
        f"vllm serve org/m {FLAGS}",
        f"$ CUDA_VISIBLE_DEVICES=0,1 nohup /opt/bin/vllm serve 'org/m' {FLAGS} > log 2>&1 &",
        f"python3 -m vllm.entrypoints.openai.api_server --model=org/m {FLAGS} 2>&1 | tee log",
        f"python -m vllm.entrypoints.cli.main serve org/m {FLAGS}",
        f"docker run --gpus all -v /a:/b -e A=1 vllm/vllm-openai:v0.9 --model org/m {FLAGS}",
        f"docker run --entrypoint vllm vllm/vllm-openai:latest serve org/m {FLAGS}",
        f"#!/bin/sh\n# It's vllm serve old\nexport A=1\nexec vllm serve org/m {FLAGS}\necho done\n",
        "\ufeffvllm serve org/m \\ \r\n\t--max_loras=4 \\\n --lora-mod a=/x/a \\",
        "vllm serve org/m\n  --max-loras 4  # Four's enough.\n\n  # More.\n  --lora-modules a=/x/a",
        """vllm serve org/m --max-loras 4 --lora-modules '{"name": "a", "path": "/x/a"}'""",
        json.dumps(["--model", "org/m", "--max-loras", 4, "--lora-modules", "a=/x/a"]),
        f"org/m {FLAGS}",
    ],
)
def test_each_way_to_paste_it_means_the_same(text):
    found = translated(text)
    assert found.pool == {"engine": "vllm", "model": "org/m", "slots": 4}
    assert found.modules == {"a": "/x/a"}


def test_flags_become_settings_or_are_passed_on_or_are_named(tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages }}")
    command = (
        "HF_TOKEN=hush vllm serve m --served-model-name one 2.0 --dtype half -tp 2 --port 80 "
        f"--max-model-len 32K --max-num-seqs 64 --kv-cache-memory-bytes 1.5g -q fp8 -O3 --seed -1 "
        f"--chat-template {template} --enforce-eager --hf-overrides.a_b='x; #y' --hf-token hush "
        "--api-key=hush --no-enable-prefix-caching --max-loras $N --max-lora-rank 9999 "
        "--disable-log-requests --ssl-ciphers a -dpl 2 --tool-call-parser hermes"
    )
    plan = plan_settings(command, None, ["slots=5"], None, "default")
    extra = ["-q=fp8", "--optimization-level=3", "--seed=-1", "--enforce-eager"]
    assert plan.settings.pool("default").model_dump(by_alias=True, exclude_unset=True) == {
        "model": "m",
        "servedNames": ["one", "2.0"],
        "engine": "vllm",
        "dtype": "float16",
        "slots": 5,
        "maxModelLen": 32768,
        "maxSeqs": 64,
        "chatTemplate": "{{ messages }}",
        "kv": {"device": {"size": 1_500_000_000}},
        "vllm": {"tensorParallelSize": 2, "extraArgs": [*extra, "--hf-overrides.a_b=x; #y"]},
    }
    assert list(translated(command).left_behind) == [
        *("HF_TOKEN", "--port", "--hf-token", "--api-key", "--no-enable-prefix-caching"),
        *("--max-loras", "--max-lora-rank", "--disable-log-requests", "--ssl-ciphers", "-dpl"),
        "--tool-call-parser",
    ]
    assert "hush" not in f"{plan.notes} {plan.as_yaml()}"


def test_vllms_config_file_gives_way_to_its_command_line(tmp_path):
    file = tmp_path / "vllm.yaml"
    assert "cannot be read" in translated(f"vllm serve --config {file}").left_behind["--config"]
    file.write_text("model: m\nmax_loras: 2\nseed: 1\nlora-modules: [{name: a, path: /a}]\n")
    found = translated(f"vllm serve --max-loras 3 --config {file} --max-model-len auto")
    assert found.modules == {"a": "/a"}
    assert found.pool == {
        "engine": "vllm",
        "model": "m",
        "slots": 3,
        "vllm": {"extraArgs": ["--seed=1"]},
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "takes a command line"),
        ("ls -l", "takes a command line"),
        ("vllm serve 'm", "' that is never closed"),
        ("vllm serve $MODEL", r"write the value of \$MODEL"),
        ("vllm serve --port 80 m", "right after `vllm serve`"),
        ("vllm serve m --lora-modules /a", "not NAME=PATH"),
        ('vllm serve m --lora-modules {"name": "a"}', "JSON in quotes"),
    ],
)
def test_a_line_that_cannot_be_read(text, cause):
    with pytest.raises(SetupError, match=cause):
        plan_settings(text, None, [], None, "default")


def test_names_that_helm_would_read_as_other_types_are_quoted():
    plan = plan_settings("vllm serve m --served-model-name 1e5 y", None, [], None, "default")
    assert '- "1e5"' in plan.as_yaml() and '- "y"' in plan.as_yaml()
