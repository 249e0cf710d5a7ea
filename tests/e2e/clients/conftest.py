"""The one cluster that the tests of OpenAI's and vLLM's clients share."""

import asyncio
import inspect
import shutil

import openai
import pytest
from transformers import AutoTokenizer

from support import thinkers, tool_templates
from support.cluster import Cluster, adapter_yaml
from support.models import VOCABULARY, make_adapter
from support.parrot import make_parrot, make_scripted


@pytest.fixture(scope="package")
def adapters(tiny_model, tiny_adapters, sentencepiece, tmp_path_factory):
    """A folder of Adapters. `hermes` and `llama` add tokens, and `foreign` has its own."""
    folder = tmp_path_factory.mktemp("compatible")
    shutil.copytree(tiny_adapters["a"], folder / "a")
    shutil.copytree(tiny_adapters["b"], folder / "foreign")
    AutoTokenizer.from_pretrained(sentencepiece).save_pretrained(folder / "foreign")
    options = {"vocab_size": VOCABULARY + 3, "modules_to_save": ["embed_tokens", "lm_head"]}
    for seed, name in enumerate(("hermes", "llama")):
        make_adapter(tiny_model, folder / name, seed, **options)
        template = getattr(tool_templates, name.upper())
        tokenizer = AutoTokenizer.from_pretrained(tiny_model, chat_template=template)
        tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<|python_tag|>"], special_tokens=True)
        tokenizer.save_pretrained(folder / name)
    make_parrot(tiny_model, folder / "parrot")
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    thinkers.add_tokens(tokenizer)
    thinker = tmp_path_factory.mktemp("thinker")
    make_scripted(tiny_model, thinker, tokenizer, thinkers.LINES)
    thinkers.copy_with_templates(thinker, tokenizer, folder)
    names = [path.name for path in folder.iterdir()]
    (folder / "all.yaml").write_text("---\n".join(adapter_yaml(name, name) for name in names))
    return folder


@pytest.fixture(scope="package")
def cluster(tiny_model, adapters, brake):
    settings = ["--set", "servedNames=[tiny]", "--set", "maxModelLen=4096"]
    with Cluster(adapters, "--model", tiny_model, *settings, env=brake.env) as cluster:
        yield cluster


class Awaited:
    """Lets one test drive the async client as it does the sync one."""

    def __init__(self, target, run):
        self._target = target
        self._run = run

    def _wrapped(self, value):
        value = self._run(_awaiting(value)) if inspect.isawaitable(value) else value
        is_async = type(value).__name__.startswith("Async") or inspect.ismethod(value)
        return Awaited(value, self._run) if is_async else value

    def __getattr__(self, name):
        return self._wrapped(getattr(self._target, name))

    def __call__(self, *arguments, **options):
        return self._wrapped(self._target(*arguments, **options))

    def __iter__(self):
        items = aiter(self._target)
        while (item := self._wrapped(anext(items, None))) is not None:
            yield item

    def __enter__(self):
        return self.__getattr__("__aenter__")()

    def __exit__(self, *failure):
        return self.__getattr__("__aexit__")(*failure)


async def _awaiting(awaitable):
    return await awaitable


@pytest.fixture(params=["sync", "async"])
def client(cluster, request):
    """The sync or the async `openai` client, which checks each reply against its own types."""
    options = {"api_key": "any", "max_retries": 0, "_strict_response_validation": True}
    if request.param == "sync":
        with openai.OpenAI(base_url=f"{cluster.url}/v1", **options) as client:
            yield client
    else:
        client = openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", **options)
        with asyncio.Runner() as runner, Awaited(client, runner.run) as awaited:
            yield awaited
