"""Third-party tools against the API: GuideLLM, Schemathesis and a JSON Schema validator."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from lorakeet_router.api.routes import ROUTES

BIN = Path(sys.executable).parent
PARTS = ["status_code", "content_type", "response_headers", "response_schema"]
# Without these, Schemathesis would guess no model's name, and get no further than a 404.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(body := case.body, dict) and isinstance(body.get("model"), str):
        body["model"] = ["a", "tiny", "hermes", "llama"][len(body["model"]) % 4]
        if body.get("prompt") == "":
            body["prompt"] = "x"
        if "completions" in case.path and body.get("max_tokens") is None:
            body["max_tokens"] = 4
        if "responses" in case.path and body.get("max_output_tokens") is None:
            body["max_output_tokens"] = 4

@schemathesis.hook
def after_call(context, case, response):
    if response.status_code == 200:
        with open("served", "a") as file:
            print(case.path, file=file)
"""


def run(program, *arguments, cwd):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(cwd), "NO_PROXY": "*"}
    done = subprocess.run(
        [BIN / program, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_guidellm_measures_every_request(cluster, tiny_model, tmp_path):
    options = {
        "backend": f"openai_http,target={cluster.url},model=a",
        "profile": "concurrent,streams=3",
        "constraint": "max_requests,count=12",
        "tokenizer": f"hf_auto,model={tiny_model}",
        "data": "synthetic_text,prompt_tokens=40,output_tokens=10",
        "output": "json,path=found.json",
    }
    flags = [part for name, value in options.items() for part in (f"--{name}", f"kind={value}")]
    run("guidellm", "run", *flags, "--disable-progress", cwd=tmp_path)
    (found,) = json.loads((tmp_path / "found.json").read_text())["benchmarks"]
    metrics = found["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["total"]) == (12, 12)
    assert metrics["output_token_count"]["successful"]["mean"] == 10


def test_schemathesis_finds_no_500_and_no_reply_that_the_document_lacks(cluster, tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    (tmp_path / "schemathesis.toml").write_text('hooks = "hooks"\n')
    checks = [f"{part}_conformance" for part in PARTS]
    run(
        *("schemathesis", "run", f"{cluster.url}/openapi.json", "--seed", 1, "--max-examples", 40),
        *("--checks", ",".join(["not_a_server_error", *checks]), "--generation-database", "none"),
        *("--phases", "coverage,fuzzing", "--suppress-health-check", "all"),
        cwd=tmp_path,
    )
    served = (tmp_path / "served").read_text().split()
    assert min(map(served.count, ROUTES)) > 10


CHAT = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 2}
TOOL = {"function": {"name": "weather"}}
CHOICES = {"max_tokens": 99, "n": 2, "stream_options": {"include_usage": True}}
SCORED = CHOICES | {"echo": True, "prompt_logprobs": 1, "return_token_ids": True, "stop": "e"}
INPUT = {"input": "Hi", "max_output_tokens": 99, "top_logprobs": 1}
MESSAGE = {"messages": CHAT["messages"], "max_tokens": 99}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT | SCORED),
        ("/v1/chat/completions", CHAT | CHOICES | {"tools": [TOOL]}),
        ("/v1/completions", {"prompt": ["a", [5]], "logprobs": 2} | SCORED),
        ("/v1/responses", INPUT),
        ("/v1/responses", INPUT | {"tools": [TOOL["function"]]}),
        ("/v1/messages", MESSAGE),
        ("/v1/messages", MESSAGE | {"tools": [TOOL["function"] | {"input_schema": {}}]}),
    ],
)
def test_the_document_has_every_key_of_a_reply(cluster, path, body, stream):
    def closed(schema):
        is_ours = "properties" in schema and "title" in schema
        return {"additionalProperties": False} | schema if is_ours else schema

    document = json.loads(cluster.http.get(f"{cluster.url}/openapi.json").text, object_hook=closed)
    body = body | {"model": "parrot", "seed": 0, "stream": stream}
    response = cluster.http.post(cluster.url + path, json=body)
    operation = document["paths"][path]["post"]
    replies = [response.text]
    described = operation["responses"]["200"]["content"]
    schema = described[response.headers["content-type"].partition(";")[0]]["schema"]
    if stream:
        schema = schema["properties"]["data"]["anyOf"][1]["contentSchema"]
        replies = re.findall(r"(?m)^data: (\{.*)", response.text)
    assert replies and ("tools" in body) == (
        "weather" in re.findall(r'"name":"(\w+)', response.text)
    )
    sent = operation["requestBody"]["content"]["application/json"]["schema"]
    for value, own in [(body, sent), *((json.loads(reply), schema) for reply in replies)]:
        jsonschema.Draft202012Validator(document | own).validate(value)
