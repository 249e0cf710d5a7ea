"""What adapters' vocabularies leave behind in the workers that follow schemas."""

from types import SimpleNamespace

import psutil
import pytest
from llguidance import LLMatcher

from lorakeet_core.errors import BadSchema, Unavailable
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.generate import GenerateRequest, Grammar, LogitsParams, SamplingParams
from lorakeet_core.protocol.tokenizer import AddedTokenSpec
from lorakeet_core.runtime.worker import OutOfMemory, Worker
from lorakeet_node_agent.requests import grammar, grammar_worker
from lorakeet_node_agent.tokenizer import worker_memory
from lorakeet_node_agent.tokenizer.files import read_base_tokenizer
from lorakeet_router.replies.grammars import grammar_for
from lorakeet_router.replies.options import Constraint
from support.waiting import until

GRAMMAR = Grammar('%llguidance {"no_forcing": true}\nstart: "a"', (1,), own_tokenizer=True)


def test_one_tenants_vocabularies_do_not_evict_anothers(tiny_model, monkeypatch):
    monkeypatch.setattr(grammar_worker, "limit_cpu", lambda seconds: None)
    worker = grammar_worker.Matchers(read_base_tokenizer(tiny_model).bundle.tokenizer_json)
    read = worker._read_tokens
    reads = []
    worker._read_tokens = lambda vocabulary, ends: (
        reads.append(vocabulary) or read(vocabulary, ends)
    )

    def begin(tenant, number):
        vocabulary = grammar_worker.GrammarVocabulary(
            (AddedTokenSpec(f"<{tenant}{number}>"),), owner=tenant
        )
        worker.begin(0, grammar_worker.GrammarRules(tenant, vocabulary, GRAMMAR), [])

    begin("modest", 0)
    for number in range(12):
        begin("greedy", number)
    reads.clear()
    begin("modest", 0)
    begin("greedy", 0)
    assert [vocabulary.owner for vocabulary in reads] == ["greedy"]


async def test_an_idle_worker_gives_back_the_vocabularies_that_it_read(
    pipeline, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(grammar, "IDLE_SECONDS", 0.2)
    (tmp_path / "added_tokens.json").write_text('{"<new>": 384}')
    digest = (await pipeline.checker.read(tmp_path)).digest

    async def find(revision):
        return digest

    tokenizers = SimpleNamespace(checker=pipeline.checker, find=find)
    office = grammar.GrammarManager(read_base_tokenizer(tiny_model).bundle, tokenizers)
    sampling = SamplingParams(1, logits_params=LogitsParams(grammar=GRAMMAR))
    request = GenerateRequest("id", "r", "m", RevisionId("t/a", digest), "t", None, [2], sampling)
    before = set(psutil.Process().children())
    guide = office.new(request, lambda: None, lambda error: None)
    await guide.begin()
    (worker,) = set(psutil.Process().children()) - before
    guide.close()
    await until(lambda: not worker.is_running())


@pytest.mark.parametrize(("free_gib", "error"), [(1, Unavailable), (4, BadSchema)])
async def test_a_schema_is_not_blamed_when_the_agent_is_short_of_memory(
    monkeypatch, free_gib, error
):
    limits = {}

    async def call(worker, method, *arguments, cpu_seconds):
        limits[method] = worker.memory
        raise OutOfMemory("grows")

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(worker_memory, "free_memory", lambda: free_gib * 1024**3)
    office = grammar.GrammarManager(
        SimpleNamespace(tokenizer_json=""), SimpleNamespace(checker=None)
    )
    sampling = SamplingParams(1, logits_params=LogitsParams(grammar=GRAMMAR))
    request = GenerateRequest("id", "r", "m", None, "t", None, [2], sampling)
    # Even a reply that ends before it has begun starts a worker.
    office.new(request, lambda: None, lambda error: None).close()
    await until(lambda: limits)
    with pytest.raises(error):
        await office.new(request, lambda: None, lambda error: None).begin()
    assert limits == dict.fromkeys(("advance", "begin"), free_gib * 768 * 1024**2)


async def test_a_clients_grammar_is_converted_for_an_engine_that_follows_it_itself(tiny_model):
    tokenizers = SimpleNamespace(checker=None)
    manager = grammar.GrammarManager(read_base_tokenizer(tiny_model).bundle, tokenizers)

    async def checked(written):
        lark = grammar_for(Constraint("grammar", written, "structured_outputs"), None)
        sampling = SamplingParams(1, logits_params=LogitsParams(grammar=Grammar(lark, (1,))))
        request = GenerateRequest("id", "r", "m", None, "t", None, [2], sampling)
        session = manager.new(request, lambda: None, lambda error: None)
        return (await session.check_only(sampling)).logits_params.grammar.lark

    lark = await checked('root ::= "a" | "b"')
    assert "::=" not in lark and not LLMatcher.validate_grammar(lark)
    with pytest.raises(BadSchema, match="the grammar is invalid"):
        await checked("start: missing")
