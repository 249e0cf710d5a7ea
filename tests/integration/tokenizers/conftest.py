import pytest

from lorakeet_core.errors import NotFound
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
from lorakeet_node_agent.tokenizer.registry import TokenizerChecker
from lorakeet_router.text.tokenizer import Tokenizer
from lorakeet_router.text.tokenizer_cache import TokenizerCache


class Pipeline:
    """An agent's checker and a router's cache, with no HTTP between them."""

    def __init__(self, model, folder, chat_template=None):
        base = read_base_tokenizer(model, chat_template)
        self.base = Tokenizer.of_base(base.bundle)
        self.checker = TokenizerChecker(base, folder)
        self.capacity = 100
        self.resident = set()
        self.cache = TokenizerCache(self, lambda: self.capacity, lambda: self.resident)

    async def tokenizer_part(self, url, digest):
        if not (path := self.checker.file(digest)):
            raise NotFound("no such tokenizer")
        return path.read_bytes()

    async def load(self, digest, adapter="default/a"):
        if not digest:
            return self.base
        return await self.cache.of_adapter(digest, self.base, adapter, ["url"])

    async def tokenizer(self, folder):
        findings = await self.checker.read(folder)
        assert findings.fault is None
        return await self.load(findings.digest)

    async def refusal(self, folder, vocab_size=384):
        refusal = (await self.checker.read(folder)).refusal(vocab_size)
        return refusal and f"{refusal.code}: {refusal.message}"


@pytest.fixture
def pipeline_for(tmp_path_factory):
    return lambda model, **options: Pipeline(model, tmp_path_factory.mktemp("text"), **options)


@pytest.fixture
def pipeline(pipeline_for, tiny_model):
    return pipeline_for(tiny_model)
