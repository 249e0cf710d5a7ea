"""Adapters with trained embeddings count against the adapters' memory, in a slot or not."""

import asyncio
import weakref

import pytest

from lorakeet_core.errors import Unavailable
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import KnownRevision
from lorakeet_core.protocol.digests import revision_digest
from lorakeet_node_agent.engines.native import memory_plan
from support.agents import PROMPT
from support.models import VOCABULARY, make_adapter
from support.reference import Reference
from support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The embedding and the head in float32, with an id for each row.
EXTRAS_BYTES = 2 * VOCABULARY * (64 * 4 + 8)


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    tables = {"modules_to_save": ["embed_tokens", "lm_head"], "target_modules": ["v_proj"]}
    folders = [make_adapter(tiny_model, folder / str(seed), seed, **tables) for seed in range(8)]
    return {
        KnownRevision(RevisionId(f"t/{each.name}", revision_digest(each)), each.as_uri()): each
        for each in folders
    }


@pytest.fixture(autouse=True)
def no_least_memory(monkeypatch):
    monkeypatch.setattr(memory_plan, "_MIN_EXTRAS_BYTES", 0)


def with_room_for(adapters):
    return {"slots": 8, "adapters": {"ramSize": int(adapters * EXTRAS_BYTES)}}


@pytest.mark.usefixtures("no_grace")
async def test_they_wait_for_room_and_give_it_back_when_deleted(start, trained, tiny_model):
    alive = weakref.WeakSet()
    in_slots = []
    async with start(**with_room_for(2.5)) as one:
        slots = one.engine.runner.slots
        load = slots.load

        def watched_load(slot, weights):
            load(slot, weights)
            alive.update(weights.extras.token_rows.values())
            in_slots.append(sum(extras.nbytes for extras in slots.extras.values()))

        slots.load = watched_load
        await one.desire(*trained)
        # A request whose files came late would overtake the others, and cost one more load.
        for known in trained:
            await one.agent.pool.store(known.id, in_demand=True)
        replies = await asyncio.gather(*(one.generate(known) for known in trained))
        assert max(in_slots) == 2 * EXTRAS_BYTES and len(in_slots) == 8
        assert len(one.agent.pool.loader.ram.digests()) == 2, "RAM has only what the slots hold"
        await until(lambda: len(alive) == 4)
        await one.desire()
        await until(lambda: not alive)
    for folder, (tokens, _) in zip(trained.values(), replies, strict=True):
        Reference(tiny_model, folder).assert_greedy(PROMPT, tokens)


async def test_one_that_could_never_fit_is_refused_with_both_sizes(start, trained):
    known = next(iter(trained))
    async with start(**with_room_for(0.5)) as one:
        await one.desire(known)
        with pytest.raises(Unavailable, match=r"take 198 KiB, .* has 99 KiB .* adapters\.ramSize"):
            await one.generate(known)


async def test_a_pin_beyond_their_half_is_served_unpinned_and_holds_up_no_upgrade(start, trained):
    first, second, *_ = trained
    async with start(**with_room_for(2.5)) as one:
        await one.desire(first, second, pin=(first.id, second.id))
        await until(one.agent.reconciler.has_caught_up)
        holdings = one.agent.pool.holdings()
        assert holdings[first.id].pinned and not holdings[second.id].pinned
        assert len((await one.generate(second))[0]) == 8


async def test_a_waiting_request_is_sent_elsewhere_if_a_pin_takes_its_room(
    start, trained, tiny_model, tmp_path
):
    head = {"modules_to_save": ["lm_head"], "target_modules": ["v_proj"]}
    folder = make_adapter(tiny_model, tmp_path / "head", 0, **head)
    pin = KnownRevision(RevisionId("t/head", revision_digest(folder)), folder.as_uri())
    large = next(iter(trained))
    async with start(maxSeqs=1, **with_room_for(1.2)) as one:
        await one.desire(large, pin)
        ahead = asyncio.create_task(one.generate(None, 16_000))
        await until(lambda: one.agent.requests.running)
        waiting = asyncio.create_task(one.generate(large))
        await until(lambda: one.agent.pool.admission.waiting)
        await one.desire(large, pin, pin=(pin.id,))
        with pytest.raises(Unavailable, match="beside its pinned adapters"):
            await waiting
        ahead.cancel()
