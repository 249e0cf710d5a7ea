"""Chains that fork from the base model's blocks into activated adapters' own."""

import pytest

from lorakeet_core.protocol.block_keys import Activation, RevisionId
from support.paper_tiers import conversation, held, tiers

MOOD = RevisionId("team/mood", "1")
TOPIC = RevisionId("team/topic", "1")
CONTEXT = conversation("context", 8)


def judge(paper, owner, shared=CONTEXT):
    keys = shared + conversation(owner.name, 2)
    return paper.serve(keys, owner=owner, activation=Activation(owner, len(shared) * 16 + 3))


def delete(paper, deleted):
    paper.kv_cache.store.set_policy({}, lambda owner: owner != deleted)
    paper.pass_time(0)


@pytest.mark.parametrize("ranks", [{MOOD: 5}, {TOPIC: -5}], ids=str)
def test_a_lower_ranked_judge_does_not_drag_the_context_below_anothers_blocks(ranks):
    paper = tiers(device=12)
    paper.kv_cache.store.set_policy(ranks, lambda _: True)
    judge(paper, MOOD)
    judge(paper, TOPIC)
    paper.serve(conversation("new", 4))
    assert [held(paper, name) for name in ("context", MOOD.name)] == [{"device": 8}, {}]


@pytest.mark.parametrize("tier", ["ram", "fast"])
def test_deleting_a_judge_erases_only_its_own_blocks(tier):
    paper = tiers(**{tier: {}})
    judge(paper, MOOD)
    judge(paper, TOPIC)
    paper.evict_device()
    delete(paper, TOPIC)
    names = "context", MOOD.name, TOPIC.name
    assert [held(paper, name) for name in names] == [{tier: 8}, {tier: 2}, {}]


def test_a_context_that_a_deleted_judge_computed_is_still_saved():
    paper = tiers({})
    delete(paper, MOOD)
    judge(paper, MOOD)
    paper.evict_device()
    assert [held(paper, name) for name in ("context", MOOD.name)] == [{"ram": 8}, {}]
    assert paper.kv_cache.store.stats()["ram"].drops == {"deleted": 2}


def test_a_judge_of_a_prompt_is_not_taken_for_the_next_turn_that_left_out_the_reply():
    paper = tiers({})
    paper.serve(CONTEXT, prompt_blocks=5)
    judge(paper, MOOD, CONTEXT[:5])
    paper.evict_device()
    assert held(paper, "context") == {"ram": 8}
