"""What a router drops when a catalog brings a purge."""

import asyncio
from types import SimpleNamespace

import pytest

from lorakeet_core.protocol.catalog import Catalog
from lorakeet_core.protocol.purges import Purges
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
from lorakeet_router.inference.purging import apply_purges
from lorakeet_router.templates.learnt import Learnt
from lorakeet_router.text.prompt_cache import PromptCache
from lorakeet_router.text.tokenizer import PromptScope, Tokenizer
from lorakeet_router.text.tokenizer_cache import TokenizerCache

TEXT = "some words that are private " * 20


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer.of_base(read_base_tokenizer(smollm, None).bundle)


def holders(cache):
    """Return the tenants that have pieces, and those that have words."""
    return set(cache._store._shelves), {tenant for tenant, _ in cache._words._known}


def publish(cache, purges):
    apply_purges(cache, TokenizerCache(None, lambda: 0, set), Catalog(purges=purges))


async def test_only_the_tenants_prompts_words_and_trials_go_and_only_once(tokenizer):
    cache = PromptCache()
    learnt = Learnt()
    for tenant in "ab":
        scope = PromptScope(cache, tenant.encode(), tenant, 4096)
        await tokenizer.encode_text(TEXT, scope)
        caller = SimpleNamespace(tokenizer=tokenizer, scope=scope, owner="")
        await learnt.get(caller, lambda: asyncio.sleep(0, "found"), tenant)
    size = cache.size
    assert holders(cache) == ({"a", "b"},) * 2
    publish(cache, Purges({"a": "1"}))
    assert holders(cache) == ({"b"},) * 2 and cache.size == size / 2
    assert [learnt.peek(tokenizer, tenant) for tenant in "ab"] == [None, "found"]

    await tokenizer.encode_text(TEXT, PromptScope(cache, b"a", "a", 4096))
    assert holders(cache) == ({"b"},) * 2, "that request came before the purge"
    await tokenizer.encode_text(TEXT, PromptScope(cache, b"a1", "a", 4096, purge="1"))
    for purges in (None, Purges({"a": "1", "c": "2"})):
        publish(cache, purges)
        assert holders(cache) == ({"a", "b"},) * 2
