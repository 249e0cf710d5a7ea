"""vLLM's fields for scoring, training and steering, against transformers with PEFT."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from support.models import random_prompt

TEXT = "The quick brown fox asks about Köln."
CHAT = [{"role": "user", "content": TEXT}]
CLOSE = {"abs": 1e-3}


@pytest.fixture
def post(cluster):
    def post(path="/v1/completions", status=200, **body):
        reply = cluster.http.post(cluster.url + path, json={"model": "a"} | body)
        assert reply.status_code == status, reply.text
        if body.get("stream"):
            return [json.loads(data) for data in re.findall(r"(?m)^data: (\{.*)", reply.text)]
        return reply.json()

    return post


def scores_of(reference, tokens):
    """Return the log-probabilities at each place but the first, and those of the tokens there."""
    rows = torch.log_softmax(reference.logits(tokens[:1], tokens[1:]), -1)
    return rows, rows[range(len(rows)), tokens[1:]].tolist()


def test_an_echoed_prompt_is_scored_the_same_when_it_is_cached(post, references):
    prompts = [random_prompt(70, seed=41), random_prompt(1, seed=42)]
    post(prompt=prompts, max_tokens=1)
    reply = post(prompt=prompts, max_tokens=0, echo=True, logprobs=2, n=2)
    assert reply["usage"]["completion_tokens"] == 0
    long, again, short, _ = reply["choices"]
    rows, expected = scores_of(references["a"], prompts[0])
    scores = long["logprobs"]
    assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
    assert scores["token_logprobs"][1:] == pytest.approx(expected, **CLOSE)
    best = [max(top.values()) for top in scores["top_logprobs"][1:]]
    assert best == pytest.approx(rows.max(-1).values.tolist(), **CLOSE)
    assert long["text"] == references["a"].tokenizer.decode(prompts[0])
    assert (again["logprobs"], long["finish_reason"]) == (scores, "length")
    assert short["logprobs"]["token_logprobs"] == [None]


def test_a_streamed_echo_adds_up_to_the_whole_and_offsets_point_into_its_text(post):
    asked = {"prompt": "The quick brown fox", "echo": True, "logprobs": 0, "temperature": 0}
    asked |= {"max_tokens": 4, "allowed_token_ids": list(range(66, 90))}
    (whole,) = post(**asked)["choices"]
    pieces = [chunk["choices"][0] for chunk in post(**asked, stream=True)]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    scores = whole["logprobs"]
    for key in ("tokens", "text_offset"):
        assert [each for piece in pieces for each in piece["logprobs"][key]] == scores[key]
    assert "".join(scores["tokens"]) == whole["text"]
    places = zip(scores["tokens"], scores["text_offset"], strict=True)
    assert all(whole["text"].startswith(token, offset) for token, offset in places)


def test_a_chats_prompt_is_scored_and_ranked(post, references):
    reply = post(
        "/v1/chat/completions",
        messages=CHAT,
        max_tokens=0,
        prompt_logprobs=1,
        return_token_ids=True,
    )
    tokens = references["a"].chat_prompt(CHAT)
    rows, expected = scores_of(references["a"], tokens)
    first, *places = reply["prompt_logprobs"]
    own = [place[str(token)] for place, token in zip(places, tokens[1:], strict=True)]
    assert (first, reply["prompt_token_ids"]) == (None, tokens)
    assert [each["logprob"] for each in own] == pytest.approx(expected, **CLOSE)
    ranks = (rows >= torch.tensor(expected)[:, None]).sum(-1).tolist()
    assert [each["rank"] for each in own] == pytest.approx(ranks, abs=1)
    assert all(any(each["rank"] == 1 for each in place.values()) for place in places)


@pytest.mark.parametrize("ending", [{"echo": True}, {"return_token_ids": True}])
def test_the_token_that_ends_a_reply_is_scored_for_those_who_count_tokens(post, ending):
    asked = {"prompt": [5, 6], "logprobs": 0, "logit_bias": {"1": 100}} | ending
    (choice,) = post(**asked, return_tokens_as_token_ids=True)["choices"]
    assert (choice["logprobs"]["tokens"][-1], choice["finish_reason"]) == ("token_id:1", "stop")


def test_a_reply_names_its_tokens_and_they_can_be_decoded(post, references):
    asked = {"prompt": TEXT, "temperature": 0, "max_tokens": 8, "ignore_eos": True}
    (choice,) = post(**asked, return_token_ids=True)["choices"]
    references["a"].assert_greedy(choice["prompt_token_ids"], choice["token_ids"])
    chunks = post(**asked, return_token_ids=True, stream=True)
    assert [t for chunk in chunks for t in chunk["choices"][0]["token_ids"]] == choice["token_ids"]
    tokens = [0, *choice["prompt_token_ids"]]
    assert post("/detokenize", tokens=tokens) == {"prompt": "<|start|>" + TEXT}
    assert "from 0 to 383" in post("/detokenize", 400, tokens=[384])["error"]["message"]


def test_a_prompt_is_truncated_at_either_end(post):
    def kept(prompt, **fields):
        reply = post(prompt=prompt, max_tokens=1, return_token_ids=True, **fields)
        return reply["choices"][0]["prompt_token_ids"]

    long = random_prompt(5000)
    assert kept(long, truncate_prompt_tokens=9) == long[-9:]
    assert kept(long, truncate_prompt_tokens=9, truncation_side="right") == long[:9]
    assert kept(long, truncate_prompt_tokens=-1) == long[-4095:]
    whole = kept(TEXT, model="foreign")
    assert kept(TEXT, model="foreign", truncate_prompt_tokens=4) == [whole[0], *whole[-3:]]
    assert (
        post("/v1/responses", input="x " * 5000, truncation="auto")["usage"]["input_tokens"] < 4096
    )


def test_tokens_are_allowed_or_banned(post, references):
    def reply(**fields):
        asked = {"prompt": TEXT, "temperature": 0, "max_tokens": 6, "return_token_ids": True}
        return post(**asked | fields)["choices"][0]

    letters = references["a"].tokenizer.convert_tokens_to_ids(["q", "z"])
    assert set(reply(allowed_token_ids=letters)["token_ids"]) <= set(letters)
    eager = {"logit_bias": {str(letters[0]): 100, str(letters[1]): 50}}
    assert reply(**eager)["text"] == "qqqqqq"
    assert reply(**eager, bad_words=["qqq"])["text"] == "qqzqqz"


def test_special_tokens_and_stop_strings_are_kept_on_request(post, references):
    def reply(token, **fields):
        return post(prompt=TEXT, max_tokens=3, logit_bias={str(token): 100}, **fields)["choices"][0]

    assert (reply(0)["text"], reply(0, skip_special_tokens=False)["text"]) == ("", "<|start|>" * 3)
    letter = references["a"].tokenizer.convert_tokens_to_ids("q")
    kept = reply(letter, stop="qq", include_stop_str_in_output=True)
    assert (kept["text"], kept["stop_reason"], reply(letter, stop="qq")["text"]) == ("qq", "qq", "")


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choice": ["yes", 'n"o']}, 'yes|n"o'),
        ({"regex": r"[0-9]{3}-[ab]"}, r"[0-9]{3}-[ab]"),
        ({"grammar": 'root ::= "SELECT " ("a" | "b")'}, "SELECT [ab]"),
        ({"grammar": 'start: "SELECT " ("a" | "b")'}, "SELECT [ab]"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_structured_outputs_bind_a_reply(post, constraint, pattern):
    reply = post("/v1/chat/completions", messages=CHAT, structured_outputs=constraint, seed=0)
    assert re.fullmatch(pattern, reply["choices"][0]["message"]["content"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "structured_outputs"),
        ({"allowed_token_ids": [384]}, "allowed_token_ids"),
        ({"bad_words": [" "]}, "bad_words"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"prompt": [5] * 4000, "prompt_logprobs": 20, "n": 8}, "prompt_logprobs"),
        ({"prompt": [[5] * 4000] * 8, "echo": True, "n": 128}, "n"),
    ],
)
def test_a_bad_value_is_refused_by_its_field(post, fields, param):
    assert post(status=400, **{"prompt": TEXT} | fields)["error"]["param"] == param


TASK = """
task: ours
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}]
"""
HARNESS = """
import json, sys
import lm_eval, lm_eval.tasks

tasks = lm_eval.tasks.TaskManager(include_path=".", include_defaults=False)
found = {}
for backend, arguments in json.loads(sys.argv[1]).items():
    done = lm_eval.simple_evaluate(backend, arguments, ["ours"], task_manager=tasks, device="cpu")
    answers = [answer for sample in done["samples"]["ours"] for answer in sample["filtered_resps"]]
    found[backend] = done["results"]["ours"]["acc,none"], answers
print(json.dumps(found))
"""


def test_the_evaluation_harness_scores_an_adapter_as_its_own_back_end_does(
    cluster, tiny_model, tiny_adapters, tmp_path
):
    things = ["the fox", "a lazy dog", "rainbows", "Köln", "a bird 🦜"]
    questions = [
        {"question": f"A user asks the assistant about {thing}. " * 3 + "It is", "choices": things}
        | {"answer": number}
        for number, thing in enumerate(things)
    ]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    (tmp_path / "ours.yaml").write_text(TASK)
    url = f"{cluster.url}/v1/completions"
    backends = {
        "hf": f"pretrained={tiny_model},peft={tiny_adapters['a']},dtype=float32",
        "local-completions": f"model=a,base_url={url},tokenizer={tiny_model},batch_size=4",
    }
    offline = dict.fromkeys(
        ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"
    )
    done = subprocess.run(
        [sys.executable, "-c", HARNESS, json.dumps(backends)],
        cwd=tmp_path,
        env=os.environ | offline | {"HF_HOME": str(tmp_path), "NO_PROXY": "*"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (accuracy, theirs), (our_accuracy, ours) = json.loads(done.stdout.splitlines()[-1]).values()
    assert (our_accuracy, len(ours)) == (accuracy, len(things) ** 2)
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], **CLOSE)
    assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]
