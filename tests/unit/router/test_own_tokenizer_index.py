from types import SimpleNamespace

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.state_stream import AgentInfo, Gauges, RevisionState, StateUpdate
from lorakeet_core.protocol.tokenizer import BASE_TOKENIZER
from lorakeet_router.inference.own_tokenizers import NEWEST_KEPT, OwnTokenizerIndex

AGENT = AgentAddress("one", "default", "http://one")
REVISIONS = [RevisionId(f"t/{number}", "1") for number in range(30)]


def held(revision, level="slot", tokenizer="own", **fields):
    return RevisionState(revision, level, tokenizer=tokenizer, **fields)


def reporting(*holdings, **fields):
    return StateUpdate("epoch", 1, Gauges(), holdings=holdings, **fields)


def kept(index, auto_slots=False, in_use=()):
    info = SimpleNamespace(auto_slots=auto_slots)
    state = SimpleNamespace(info=info, gauges=Gauges(in_use=in_use))
    return index.to_keep(AGENT, state)


def test_it_follows_the_adapters_in_slots_that_may_have_their_own():
    a, b, c, d, *_ = REVISIONS
    index = OwnTokenizerIndex()
    index.apply(AGENT, reporting(held(a, tokenizer=None), held(b), held(c), held(d, "ram")))
    assert kept(index) == [a, b, c]
    index.apply(AGENT, reporting(held(a, tokenizer=BASE_TOKENIZER), held(b, "disk"), held(d)))
    assert kept(index) == [c, d]
    index.apply(AGENT, reporting(dropped_holdings=(c,)))
    assert kept(index) == [d]
    index.apply(AGENT, reporting(held(b), info=AgentInfo(1, "model", "base", 384, 100, 4, 2, 1)))
    assert kept(index) == [b]
    index.apply(AGENT, None)
    assert kept(index) == []


def test_with_automatic_slots_only_pins_those_in_use_and_the_newest_are_kept():
    pin, busy, *others = REVISIONS
    index = OwnTokenizerIndex()
    index.apply(AGENT, reporting(*map(held, REVISIONS)))
    index.apply(AGENT, reporting(held(pin, pinned=True)))
    newest = others[-NEWEST_KEPT:]
    assert kept(index, auto_slots=True, in_use=(busy.name,)) == [pin, busy, *newest]
    assert kept(index) == REVISIONS
