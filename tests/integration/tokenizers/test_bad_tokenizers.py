"""A tenant's template or tokenizer is refused by name, or fails only its own request."""

import asyncio
import json
import os
import signal

import psutil
import pytest
from transformers import AutoTokenizer

from lorakeet_core.errors import BadRequest, ContextTooLong
from lorakeet_core.runtime.worker import Worker
from lorakeet_core.text import template_sandbox
from lorakeet_router.text import vocabulary
from support.text import encode_chat, encode_text
from support.waiting import until

LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = (
    "{% set n = namespace(s='x') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}"
)
TEMPLATES = {
    LOOP: "loops or grows: on a short chat, it is still running",
    "{{ 9 ** (9 ** 9) }}": "still running",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "loops or grows without end",
    "{{ range(10 ** 9) | list }}": "loops or grows without end",
    DOUBLING: "loops or grows",
    "{{ messages[0].content * 10 ** 8 }}": "grows past 512 MiB",
    "{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}": "grows by over 100000 characters",
    "{{ messages[0].content + eos_tokn }}": "fails on every plain chat (\"'eos_tokn' is undefined",
    "chatml": "is 'chatml', not a Jinja template's text",
    "{% if false %}{{ messages.__class__ }}{% endif %}": "Python objects ('__class__', on line 1)",
    "{{ messages | attr('__class__') }}": "reaches for Python objects",
    "{{ lipsum['__glo' ~ 'bals__'] }}": "reaches for Python objects",
    "\n{{ messages | no_such_filter }}": "not valid Jinja (line 2",
    "{{ " + "(" * 5000 + ")" * 5000 + " }}": "nested too deeply",
}


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(template_sandbox, "CPU_SECONDS", 0.7)
    monkeypatch.setattr(vocabulary, "_CPU_SECONDS", 0.2)


def chat(content):
    return [{"role": "user", "content": content}]


async def test_templates_that_are_refused(pipeline, tmp_path, subtests):
    for template, cause in TEMPLATES.items():
        (tmp_path / "chat_template.jinja").write_text(template)
        with subtests.test(template[:40]):
            refusal = await pipeline.refusal(tmp_path)
            assert refusal.startswith("InvalidTemplate: its chat template") and cause in refusal
            assert "`tokenizer: base`" in refusal


async def test_a_template_that_insists_on_a_system_message_is_served(pipeline, tmp_path):
    (tmp_path / "chat_template.jinja").write_text(
        "{{ messages[0].role == 'system' or raise_exception('say who I am') }}"
    )
    with pytest.raises(BadRequest, match="say who I am"):
        await encode_chat((await pipeline.tokenizer(tmp_path)), chat("hi"), 100)


async def test_a_template_that_loops_on_some_messages_holds_up_no_other(
    pipeline, tmp_path, monkeypatch
):
    async def load(mark):
        source = "{% set m = messages[-1].content %}{% if m == 'loop' %}" + LOOP + "{% endif %}"
        (tmp_path / "chat_template.jinja").write_text(source + "{{ m * (m | int(1)) }}" + mark)
        return await pipeline.tokenizer(tmp_path)

    def ask(tokenizer, content, owner):
        return asyncio.create_task(encode_chat(tokenizer, chat(content), 100, owner))

    first, second, *others = [await load("{# #}" * n) for n in range(template_sandbox.WORKERS)]
    expected = await encode_text(pipeline.base, "hi", 100)
    looping = [ask(first, "loop", "a") for _ in range(template_sandbox.WORKERS)]
    assert await ask(second, "hi", "a") == expected and not looping[1].done()
    looping += [ask(other, "loop", "a") for other in (second, *others)]
    assert await ask(first, "hi", "b") == expected and not looping[-1].done()
    monkeypatch.setattr(template_sandbox, "CPU_SECONDS", 0.05)
    for task in looping:
        with pytest.raises(BadRequest, match="chat template is still running"):
            await task
    monkeypatch.undo()
    with pytest.raises(ContextTooLong):
        await ask(first, "1000000", "a")
    assert await ask(first, "hi", "a") == expected


def split_on(pattern):
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    return {"pre_tokenizer": split}


def doubling(text, times):
    step = {"type": "Replace", "pattern": {"String": text}, "content": text * 2}
    return {"normalizer": {"type": "Sequence", "normalizers": [step] * times}}


def write_tokenizer(tiny_model, folder, changes):
    spec = json.loads((tiny_model / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(spec | changes))


async def test_tokenizers_that_are_refused(pipeline, tiny_model, tmp_path, subtests):
    twice = [{"Sequence": {"id": "A", "type_id": 0}}] * 2
    repeating = {"type": "TemplateProcessing", "single": twice, "pair": twice, "special_tokens": {}}
    for changes, cause in [
        (split_on("(a|aa)+$"), "cannot split plain text"),
        (doubling("a", 40), "loops or grows on plain text"),
        (doubling("a", 6), "makes plain text grow"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": None}}, "Precompiled"),
        ({"decoder": {"type": "Strip", "content": " ", "start": 0, "stop": 9}}, "its decoder"),
        ({"post_processor": repeating}, "its post_processor"),
        ({"model": None}, "has no model"),
        ({"added_tokens": [{"id": 384, "content": "x" * 2000}]}, "token of over 1024"),
        ({"added_tokens": [{"content": "x"}]}, "'id'"),
    ]:
        write_tokenizer(tiny_model, tmp_path, changes)
        with subtests.test(cause):
            refusal = await pipeline.refusal(tmp_path)
            assert refusal.startswith("InvalidTokenizer") and cause in refusal


async def test_files_that_are_refused(pipeline, tmp_path, subtests):
    for name, content, cause in [
        ("tokenizer.json", b"{", "tokenizer.json is not valid JSON"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("chat_template.jinja", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("chat_template.jinja", b"caf\xe9", "chat_template.jinja is not UTF-8"),
        ("chat_template.jinja", b"x" * 300_000, "over 262144 characters"),
        ("tokenizer_config.json", b'{"chat_template": 3}', "is not text"),
        ("tokenizer_config.json", b'{"split_special_tokens": true}', "split_special_tokens"),
        ("tokenizer_config.json", b'{"pad_token": "[PAD]"}', "has token 384 ('[PAD]')"),
        ("generation_config.json", b'{"eos_token_id": "end"}', "eos_token_id"),
        ("generation_config.json", b'{"eos_token_id": 999}', "mend eos_token_id"),
        ("vocab.json", b"{}", "merges.txt cannot be read"),
    ]:
        (tmp_path / name).write_bytes(content)
        with subtests.test(cause):
            assert cause in await pipeline.refusal(tmp_path)
        (tmp_path / name).unlink()


async def test_an_added_token_needs_an_embedding_row(pipeline, tiny_model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.add_tokens(["<a>", "<b>"])
    tokenizer.save_pretrained(tmp_path)
    assert "token 385 ('<b>'), and there are only 385" in await pipeline.refusal(tmp_path, 385)
    assert await pipeline.refusal(tmp_path, 386) is None


@pytest.mark.parametrize(
    ("changes", "text"), [(split_on("(z|zz)+$"), "z" * 99 + "!"), (doubling("z", 40), "z")]
)
async def test_a_tokenizer_that_fails_on_some_text(pipeline, tiny_model, tmp_path, changes, text):
    write_tokenizer(tiny_model, tmp_path, changes)
    tokenizer = await pipeline.tokenizer(tmp_path)
    expected = await encode_text(tokenizer, "the", 100)
    with pytest.raises(BadRequest, match="cannot split this text"):
        await encode_text(tokenizer, text, 100)
    assert await encode_text(tokenizer, "the", 100) == expected


async def test_a_worker_has_no_credentials_and_ends_with_its_owner(monkeypatch):
    monkeypatch.setenv("LORAKEET_TOKEN", "secret")
    before = set(psutil.Process().children())
    worker = Worker(dict, {"key": 1}, memory=2**30)
    assert await worker.call("get", "key", cpu_seconds=5) == 1
    (first,) = set(psutil.Process().children()) - before
    assert "secret" not in first.environ().values()
    os.kill(first.pid, signal.SIGKILL)
    assert await worker.call("get", "key", cpu_seconds=5) == 1
    del worker
    await until(lambda: set(psutil.Process().children()) <= before)


async def test_a_caller_that_gives_up_leaves_no_answer_for_the_next():
    worker = Worker(list, memory=2**30)
    started, waiting = (asyncio.create_task(worker.call("append", n, cpu_seconds=5)) for n in "ab")
    await asyncio.sleep(0)
    started.cancel()
    waiting.cancel()
    assert await worker.call("copy", cpu_seconds=5) == ["a"]
