"""What the planner makes of a revision's tokenizer, and of the base model that it names."""

from dataclasses import replace

import pytest

from lorakeet_core.config.base_models import check_base_model
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.errors import Failure
from support.planning import NAME, World


def served_with(world):
    serving = world.records[NAME].serving
    return serving.digest, serving.tokenizer


def test_the_spec_chooses_the_tokenizer_with_no_new_revision():
    world = World()
    for choice in ("adapter", "base", "adapter"):
        world.write("own", tokenizer=choice)
        assert world.settle().ready.holds and served_with(world) == ("own", choice)


def test_tokenizer_base_cures_a_refused_tokenizer_and_stays_if_it_is_taken_back():
    world = World()
    world.write("loops")
    assert world.settle().revision is None
    world.write("loops", tokenizer="base")
    assert world.settle().ready.holds
    world.write("loops")
    status = world.settle()
    assert status.ready.reason == "InvalidTemplate" and status.serving.holds
    assert served_with(world) == ("loops", "base")


def test_the_last_good_revision_keeps_its_tokenizer():
    world = World()
    world.write("own", tokenizer="base")
    world.settle()
    world.write("bad")
    world.settle()
    assert served_with(world) == ("own", "base")
    world.write("v2")
    while world.plan().revision != "v2":
        world.sync_agents()
    assert served_with(world) == ("v2", "adapter")


def test_another_base_is_a_warning_until_the_pool_lists_those_it_accepts():
    world = World()
    world.write("for two", pinned=True)
    ready = world.settle().ready
    assert ready.holds and ready.reason == "OtherBaseModel" and "'two'" in ready.message
    world.configure(pools={"default": {"model": "one", "acceptedBaseModels": []}})
    status = world.settle()
    assert (status.ready.reason, status.revision) == ("WrongBaseModel", None)
    assert not world.all_desired("pin")
    world.configure(pools={"default": {"model": "one", "acceptedBaseModels": ["t*"]}})
    assert world.settle().ready.reason == "Ready"
    world.write("for four")
    status = world.settle()
    assert (status.ready.reason, status.revision) == ("WrongBaseModel", "for two")


@pytest.mark.parametrize(
    ("named", "is_ours"),
    [
        (None, True),
        ("ORG/base/", True),
        ("alias", True),
        ("/cache/hub/models--org--Base/snapshots/12fd", True),
        ("unsloth/Base-bnb-4bit", False),
        ("/models/Base", False),
        ("org/Base-Instruct", False),
    ],
)
def test_names_of_the_same_base(named, is_ours):
    pool = PoolSettings.model_validate({"model": "org/Base", "servedNames": ["alias"]})
    assert (check_base_model(named, pool).warning is None) == is_ours


def test_a_tokenizer_that_agents_refuse_later_shows_in_the_status():
    world = World()
    world.write("own")
    world.settle()
    for state in world.agents.values():
        failure = Failure("NoEmbeddingRow", "the base has changed")
        state.holdings = {
            r: replace(h, tokenizer_failure=failure) for r, h in state.holdings.items()
        }
    assert world.plan().ready.reason == "NoEmbeddingRow"
    world.write("own", tokenizer="base")
    assert world.plan().ready.holds
