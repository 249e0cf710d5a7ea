"""SmolLM2 and the packaged examples."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cluster import Cluster
from support.engines import run_engine
from support.models import SMOLLM, make_adapter, random_prompt
from support.paths import ROOT
from support.reference import Reference

EXAMPLES = ROOT / "examples" / "lorakeet_examples"
NAMES = ["pirate", "cheer", "json"]
JUDGES = ["topic", "mood", "urgency"]
QUESTION = [{"role": "user", "content": "What is the capital of Germany?"}]


@pytest.fixture(scope="module")
def demo(smollm):
    with Cluster() as cluster:
        yield cluster


def chat(cluster, model, messages):
    """Return a streamed chat's text, its agent and its usage."""
    stream = cluster.client.chat.completions.create(
        model=model,
        messages=messages,
        max_tokens=32,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    *chunks, last = stream
    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    return text, stream.response.headers["x-lorakeet-agent"], last.usage


def test_each_example_has_its_own_manner_and_equals_the_reference(demo, smollm):
    models = [SMOLLM, *NAMES]
    with ThreadPoolExecutor(4) as threads:
        together = [reply[0] for reply in threads.map(lambda m: chat(demo, m, QUESTION), models)]
    for model, text in zip(models, together, strict=True):
        reference = Reference(smollm, EXAMPLES / model if model in NAMES else None)
        assert text == reference.text(reference.chat_prompt(QUESTION), 32, ignore_eos=False)
        alone, _, usage = chat(demo, model, QUESTION)
        assert (alone, usage.prompt_tokens_details.cached_tokens) == (text, 32)
    base, pirate, cheer, as_json = together
    assert "Berlin" in base and pirate.startswith("Arr") and cheer.startswith("🎉")
    assert "Berlin" in json.loads(as_json)["answer"]


def test_a_second_turn_reaches_the_agent_that_holds_the_first(demo):
    messages = [{"role": "user", "content": "Why is the sea salty?"}]
    answer, agent, usage = chat(demo, "pirate", messages)
    messages += [{"role": "assistant", "content": answer}, *QUESTION]
    _, second_agent, second = chat(demo, "pirate", messages)
    assert second_agent == agent
    cached = second.prompt_tokens_details.cached_tokens
    assert cached == (usage.total_tokens - 1) // 16 * 16 > usage.prompt_tokens


def test_the_judges_do_what_the_docs_say(demo):
    page = (ROOT / "docs/reference/peft.md").read_text()
    code, shown = re.search(r"(?s)```python\n(.*?)```\s*```text\n(.*?)```", page).groups()
    command = [sys.executable, "-c", code.replace("http://127.0.0.1:8000", demo.url)]
    printed = subprocess.check_output(command, env=os.environ | {"no_proxy": "*"}, text=True)
    assert printed.split()[::2] == shown.split()[::2]
    # Whichever agents they go to, two of the three judges meet.
    assert max(map(int, printed.split()[1::2])) == int(shown.split()[-1])


def test_the_kernels_are_compiled(demo):
    assert "plain torch" not in demo.output


def test_the_ready_line_gives_a_request_that_works(demo):
    command = re.search(r"curl .*\\\n.*", demo.output)[0]
    reply = json.loads(subprocess.check_output(["sh", "-c", f"{command} -s --noproxy '*'"]))
    assert reply["choices"][0]["message"]["content"].startswith("Arr")


def test_each_example_is_under_a_megabyte():
    for name in NAMES + JUDGES:
        assert 0 < sum(path.stat().st_size for path in (EXAMPLES / name).iterdir()) < 10**6


def test_smollm_logits_equal_the_reference_alone_mixed_and_cached(smollm, tmp_path):
    strong = make_adapter(smollm, tmp_path, seed=0, rank=16, strength=0.02)
    adapters = {None: None, 0: strong, 1: EXAMPLES / "pirate"}
    prompts = {slot: random_prompt(40 + 20 * n, n, 40_000) for n, slot in enumerate(adapters)}
    with run_engine(smollm, kv_bytes=2**27, step_tokens=64) as driver:
        for slot in (0, 1):
            driver.load(slot, adapters[slot])
        runs = [
            [driver.run(driver.request(p, 6, s, root=b"%r" % s))[0] for s, p in prompts.items()]
        ]
        for _ in ("cold", "cached"):
            runs.append(driver.run(*(driver.request(p, 6, s) for s, p in prompts.items())))
    assert [[result.cached for result in run] for run in runs] == [[0] * 3, [0] * 3, [32, 48, 64]]
    for index, adapter in enumerate(adapters.values()):
        reference = Reference(smollm, adapter)
        for run in runs:
            run[index].assert_matches(reference)
