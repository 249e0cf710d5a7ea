"""Sampling fields, several choices and log-probabilities, against transformers + PEFT."""

import os
import signal
import uuid
from collections import Counter

import openai
import pytest
import torch
from transformers import AutoTokenizer, MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

from lorakeet_core.text.vocabulary import make_token_to_bytes
from support.cluster import eventually
from support.models import random_prompt

CHAT = [{"role": "user", "content": "Tell me about the quick brown fox and the lazy dog."}]
END = 1


@pytest.fixture
def ids_of(cluster, references):
    tokenizer = references["a"].tokenizer
    spell = make_token_to_bytes({"type": "ByteLevel"})
    by_bytes = {spell(piece): token for piece, token in tokenizer.get_vocab().items()}
    return lambda scored: [by_bytes[bytes(each.bytes)] for each in scored]


def chat(client, count=24, extra=None, **options):
    options = {"temperature": 0, "logprobs": True, "messages": CHAT} | options
    extra_body = {"ignore_eos": True} | (extra or {})
    return client.chat.completions.create(
        model="a", max_completion_tokens=count, extra_body=extra_body, **options
    )


def test_log_probabilities_are_those_of_the_reference(client, references, ids_of):
    options = {"top_logprobs": 5, "temperature": 0.8, "seed": 3, "presence_penalty": 1}
    scored = chat(client, **options).choices[0].logprobs.content
    reply = ids_of(scored)
    reference = references["a"]
    expected = reference.logits(reference.chat_prompt(CHAT), reply).log_softmax(-1)
    assert len(reply) == 24 and reply != expected.argmax(-1).tolist()
    for each, token, row in zip(scored, reply, expected, strict=True):
        assert each.logprob == pytest.approx(row[token].item(), abs=1e-3)
        for best in (row.topk(5).values, row[ids_of(each.top_logprobs)]):
            assert [top.logprob for top in each.top_logprobs] == pytest.approx(best, abs=1e-3)
    chunks = chat(client, stream=True, **options)
    streamed = [each for chunk in chunks for each in chunk.choices[0].logprobs.content]
    assert ids_of(streamed) == reply


def test_a_completion_has_them_in_its_own_shape(client, references):
    prompt = random_prompt(30, 1)
    reference = references["a"]
    ask = {"model": "a", "prompt": prompt, "max_tokens": 9, "temperature": 0}
    scores = client.completions.create(**ask, logprobs=0).choices[0].logprobs
    expected = reference.logits(prompt, reference.greedy(prompt, 9)).log_softmax(-1).max(-1).values
    assert scores.token_logprobs == pytest.approx(expected, abs=1e-3)
    assert [list(top) for top in scores.top_logprobs] == [[token] for token in scores.tokens]
    assert scores.text_offset == sorted(scores.text_offset) and scores.text_offset[0] == 0


@pytest.mark.parametrize(
    ("presence", "frequency", "repetition", "biases"),
    [
        (2, 0, 1, {}),
        (0, -1, 1, {}),
        (0, 0, 3, {}),
        (0, 0, 0.6, {}),
        (0, 0, 1, {7: 4}),
        (-1, 0.5, 1.3, {9: 9, 7: -9}),
    ],
)
def test_penalties_and_biases(client, references, ids_of, presence, frequency, repetition, biases):
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": biases}
    reply = chat(client, 60, {"repetition_penalty": repetition}, **options)
    reply = ids_of(reply.choices[0].logprobs.content)
    reference = references["a"]
    prompt = reference.chat_prompt(CHAT)
    logits = reference.logits(prompt, reply).clone()
    assert reply != logits.argmax(-1).tolist()
    for position, row in enumerate(logits):
        for token, bias in biases.items():
            row[token] += bias
        seen = torch.tensor([prompt + reply[:position]])
        row = RepetitionPenaltyLogitsProcessor(float(repetition))(seen, row[None])[0]
        for token, times in Counter(reply[:position]).items():
            row[token] -= presence + frequency * times
        assert row.max() - row[reply[position]] < 2e-3


def test_min_p_keeps_only_the_tokens_that_transformers_keeps(client, references, ids_of):
    def kept(min_p):
        reply = chat(client, 60, {"min_p": min_p}, temperature=1.5, seed=1)
        reply = ids_of(reply.choices[0].logprobs.content)
        reference = references["a"]
        logits = reference.logits(reference.chat_prompt(CHAT), reply) / 1.5
        assert reply != logits.argmax(-1).tolist()
        return MinPLogitsWarper(0.3)(None, logits)[range(60), reply].isfinite().all()

    assert kept(0.3) and not kept(0)


@pytest.mark.parametrize("least", [0, 7])
def test_min_tokens_puts_off_the_end(client, least):
    reply = chat(client, extra={"ignore_eos": False, "min_tokens": least}, logit_bias={END: 100})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (least + 1, "stop")


def test_choices_differ_and_share_their_prompts_kv(client, cluster):
    def hits():
        eventually(cluster.is_idle)
        return sorted(
            a["tiers"]["device"]["hitTokens"] - before[n] for n, a in cluster.agents().items()
        )

    eventually(cluster.is_idle)
    before = {name: a["tiers"]["device"]["hitTokens"] for name, a in cluster.agents().items()}
    options = {"temperature": 1, "seed": 5, "extra": {"cache_salt": uuid.uuid4().hex}}
    whole = chat(client, 10, n=4, **options)
    texts = [c.message.content for c in whole.choices]
    prompt = whole.usage.prompt_tokens
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3] and len(set(texts)) == 4
    assert whole.usage.completion_tokens == 40 and prompt > 16
    eventually(lambda: hits() == [0, 3 * ((prompt - 1) // 16 * 16)])
    assert chat(client, 10, **options).choices[0].message.content == texts[0]

    ask = {"model": "a", "messages": CHAT, "max_tokens": 10, "n": 4, "seed": 5}
    ask |= {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    with client.chat.completions.stream(**ask) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert [choice.message.content for choice in streamed.choices] == texts
    assert streamed.usage.total_tokens == whole.usage.total_tokens


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_batch_of_prompts(client, references, as_ids):
    reference = references["a"]
    texts = ["The fox", "A user asks", "日本語"]
    prompts = [reference.tokenizer.encode(text) for text in texts]
    expected = [reference.text(prompt, 8) for prompt in prompts for _ in range(2)]
    ask = {"model": "a", "prompt": prompts if as_ids else texts, "n": 2, "temperature": 0}
    ask |= {"max_tokens": 8, "extra_body": {"ignore_eos": True}}
    whole = client.completions.create(**ask)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert whole.usage.prompt_tokens == sum(map(len, prompts))
    streamed = [""] * 6
    # The client's own type has no room for a chunk with no finish reason, which OpenAI sends too.
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    for chunk in lenient.completions.create(**ask, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_the_developer_role_and_parts_and_fields_with_no_effect(client):
    def answer(role, content, **options):
        reply = chat(client, messages=[{"role": role, "content": content}, *CHAT], **options)
        return reply.usage.prompt_tokens, reply.choices[0].message.content

    parts = [{"type": "text", "text": text} for text in ("Be", "brief")]
    idle = {"user": "me", "metadata": {"a": "b"}, "store": True}
    assert answer("developer", parts, **idle) == answer("system", "Be\nbrief")


def test_one_model_can_be_looked_up(client):
    for listed in client.models.list():
        assert client.models.retrieve(listed.id) == listed
    assert client.models.retrieve("a").owned_by == "default"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("default/nobody")


@pytest.mark.parametrize("model", ["a", "hermes", "foreign"])
def test_tokenize_uses_the_models_own_tokenizer(cluster, adapters, tiny_model, model):
    def tokenize(**body):
        reply = cluster.http.post(f"{cluster.url}/tokenize", json={"model": model} | body).json()
        assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 4096)
        return reply["token_strs"] or reply["tokens"]

    theirs = AutoTokenizer.from_pretrained(tiny_model if model == "a" else adapters / model)
    text = "the <tool_call> 🦜" * 400
    variables = {"enable_thinking": False}
    assert tokenize(prompt=text) == theirs.encode(text)
    bare = tokenize(prompt=text, add_special_tokens=False, return_token_strs=True)
    assert bare == theirs.tokenize(text)
    for prompted in (True, False):
        options = {"add_generation_prompt": prompted}
        expected = theirs.apply_chat_template(CHAT, return_dict=False, **options, **variables)
        assert tokenize(messages=CHAT, chat_template_kwargs=variables, **options) == expected


def test_a_reply_with_a_schema_and_penalties_outlives_its_agent(cluster, brake):
    schema = {"type": "array", "items": {"type": "integer", "maximum": 99, "minimum": 0}}
    form = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": schema | {"minItems": 400}},
    }
    options = {"response_format": form, "frequency_penalty": 0.3, "temperature": 1, "seed": 1}
    expected = chat(cluster.client, 600, **options).choices[0].message.content
    failovers = cluster.metric("failovers_total")
    agents = cluster.agents()
    with brake.applied():
        chunks = chat(cluster.client, 600, stream=True, **options)
        pid = agents[chunks.response.headers["x-lorakeet-agent"]]["pid"]
        os.kill(pid, signal.SIGKILL)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert cluster.metric("failovers_total") > failovers
    eventually(lambda: all(a["ready"] and a["pid"] != pid for a in cluster.agents().values()))
