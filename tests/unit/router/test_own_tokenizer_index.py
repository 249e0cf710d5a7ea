from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.state_stream import AgentInfo, Gauges, RevisionState, StateUpdate
from lorakeet_core.protocol.tokenizer import BASE_TOKENIZER
from lorakeet_router.inference.own_tokenizers import OwnTokenizerIndex

ONE = AgentAddress("one", "default", "http://one")
TWO = AgentAddress("two", "default", "http://two")
A = RevisionId("t/a", "1")
B = RevisionId("t/b", "1")


def reporting(tokenizers, **fields):
    holdings = tuple(RevisionState(r, "slot", tokenizer=t) for r, t in tokenizers.items())
    return StateUpdate("epoch", 1, Gauges(), holdings=holdings, **fields)


def test_it_has_exactly_the_holdings_that_report_an_own_tokenizer_now():
    index = OwnTokenizerIndex()
    index.apply(ONE, reporting({A: None, B: BASE_TOKENIZER}))
    assert index.by_digest == {}
    index.apply(ONE, reporting({A: "x"}))
    index.apply(TWO, reporting({A: "x", B: "y"}))
    assert index.by_digest == {"x": {(ONE, A), (TWO, A)}, "y": {(TWO, B)}}
    index.apply(TWO, reporting({B: None}, dropped_holdings=(A,)))
    assert index.by_digest == {"x": {(ONE, A)}}
    index.apply(ONE, reporting({B: "y"}, info=AgentInfo(1, "model", "base", 384, 100, 4, 2, 1)))
    assert index.by_digest == {"y": {(ONE, B)}}
    index.apply(ONE, None)
    assert index.by_digest == {}
