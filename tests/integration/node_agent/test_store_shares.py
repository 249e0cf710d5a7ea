"""Tenants share an agent's store and its readers."""

import asyncio
import shutil
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.desired_state import KnownRevision, ResolveRequest
from lorakeet_core.protocol.digests import revision_digest
from lorakeet_node_agent.adapters.store import Need, RevisionStore, SpaceClaim, make_room
from support.agents import PROMPT
from support.waiting import until

MIB = 1024**2


@pytest.fixture
def revision(tiny_adapters, tmp_path):
    """Adapter `a`, padded to a size. Each call gives other files."""
    folders = []

    def revision(name, size, holders=("one",)):
        folders.append(shutil.copytree(tiny_adapters["a"], tmp_path / str(len(folders))))
        config = folders[-1] / "adapter_config.json"
        padding = size - len(folders) - (folders[-1] / "adapter_model.safetensors").stat().st_size
        config.write_text(config.read_text().ljust(padding))
        digest = revision_digest(folders[-1])
        return KnownRevision(RevisionId(name, digest), folders[-1].as_uri(), holders=holders)

    return revision


async def release(agent, known, *others, recall=False):
    """Have the agent resolve a revision, as the operator does, and return any refusal."""
    digest = known.id.digest if recall else None
    request = ResolveRequest(known.uri, known.uri, name=known.id.name, digest=digest, recall=recall)
    await agent.desire(*others, resolve=(request,))
    await until(lambda: request.id in agent.state.resolutions)
    return agent.state.resolutions[request.id].failure


async def test_a_tenant_cannot_fill_the_store_at_the_cost_of_anothers_history(start, revision):
    old, served, update = (revision("modest/a", MIB // 8) for _ in range(3))
    first, second = (revision(f"greedy/{name}", MIB - MIB // 12) for name in "ab")
    served = replace(served, history=(old.id.digest,))
    async with start(adapters={"diskSize": 2 * MIB}) as one:
        store = one.agent.store
        await one.desire(old, served)
        await until(lambda: len(store.digests()) == 2)
        assert await release(one, first, served) is None
        refusal = await release(one, second, served, first)
        assert refusal.code == "StoreFull" and "more than its share" in refusal.message
        assert old.id.digest in store
        assert await release(one, update, served, first) is None
        shutil.rmtree(old.uri.removeprefix("file://"))
        assert await release(one, old, served, first, recall=True) is None


async def test_a_tenant_that_filled_the_stores_gives_way_and_keeps_a_copy_of_each(
    start, revision, references, tmp_path
):
    both = ("one", "two")
    greedy = [revision(f"greedy/{name}", MIB, both) for name in "ab"]
    modest = revision("modest/a", MIB // 8, both)
    room = {"diskSize": 2 * MIB}
    async with start(adapters=room) as one, start("two", adapters=room) as two:
        for agent in (one, two):
            await agent.desire(*greedy)
            await until(lambda agent=agent: all(agent.agent.pool.is_stored(g.id) for g in greedy))
            await agent.desire(*greedy, modest)
            assert (await agent.generate(modest))[0] == references["a"].greedy(PROMPT, 8)
            assert agent.agent.store.bytes <= 2 * MIB
        kept = {*one.agent.store.digests(), *two.agent.store.digests()}
        assert kept == {known.id.digest for known in (*greedy, modest)}
        (gone,) = (known for known in greedy if known.id.digest not in one.agent.store)
        await until(lambda: one.state.holding(gone.id).failure)
        assert one.state.holding(gone.id).failure.code == "StoreFull"
        assert modest.id.digest in one.agent.store


@pytest.mark.parametrize("is_archived", [False, True])
async def test_the_last_copy_of_what_serves_gives_way_only_if_archived(
    start, revision, is_archived
):
    greedy = [revision(f"greedy/{name}", MIB) for name in "ab"]
    async with start(adapters={"diskSize": 2 * MIB}) as one:
        await one.desire(*greedy)
        await until(lambda: all(one.agent.pool.is_stored(each.id) for each in greedy))
        if is_archived:
            one.agent.reconciler.prefetcher.archived = lambda: {each.id for each in greedy}
        refusal = await release(one, revision("modest/a", MIB // 8), *greedy)
        kept = sum(each.id.digest in one.agent.store for each in greedy)
        assert (refusal and refusal.code, kept) == ((None, 1) if is_archived else ("StoreFull", 2))


@pytest.mark.parametrize("count", [1, 2, 3])
async def test_two_holders_never_both_give_up_a_revision(start, revision, count):
    greedy = [revision(f"greedy/{number}", MIB // 8, ("one", "two")) for number in range(count)]
    kept = []
    for name in ("one", "two"):
        async with start(name) as agent:
            await agent.desire(*greedy)
            kept += agent.agent.store.needs().last_copies
    assert sorted(kept) == sorted(known.id.digest for known in greedy)


async def test_the_files_of_an_adapter_that_left_go_before_spare_copies(start, revision):
    spare, left, new = (revision(f"t/{name}", MIB) for name in "abc")
    async with start(adapters={"diskSize": 2 * MIB}) as one:
        store = one.agent.store
        await one.desire(spare, left)
        await until(lambda: all(one.agent.pool.is_stored(each.id) for each in (spare, left)))
        store.touch(left.id.digest)
        await one.desire(replace(spare, holders=()), shelved=(left.id.digest,))
        one.agent.pool.known.pop(left.id)  # As after its grace.
        await one.desire(replace(spare, holders=()), new, shelved=(left.id.digest,))
        await until(lambda: new.id.digest in store)
        assert spare.id.digest in store


async def test_a_download_that_hangs_gives_up_its_room(tmp_path):
    store = RevisionStore(tmp_path, 100)

    async def hang():
        with store.draft(Need.SERVED, "greedy") as draft:
            draft.reserve(100)
            (draft.folder / "part").touch()
            await asyncio.Event().wait()

    hanging = asyncio.create_task(hang())
    await until(lambda: list(tmp_path.glob("incoming/*/part")))
    with store.draft(Need.SERVED, "modest") as draft:
        draft.reserve(50)
        assert not list(tmp_path.glob("incoming/*/part"))
    with pytest.raises(AdapterRefused, match="another tenant needed the room"):
        await hanging


claims = st.builds(SpaceClaim, st.integers(1, 40), st.sampled_from(Need), st.sampled_from("abc"))


@given(st.lists(claims, max_size=10), claims, st.integers(0, 20))
def test_whoever_stays_within_an_equal_share_gets_room_and_loses_none(held, wanted, free):
    limit = sum(claim.size for claim in held) + free
    needed = Counter()
    for claim in (*held, wanted):
        needed[claim.tenants] += claim.size * (claim.need > Need.SPARE)
    modest = {tenant for tenant, size in needed.items() if size * len(needed) <= limit}
    victims = make_room(held, wanted, limit)
    if victims is None:
        assert wanted.need < Need.SERVED or wanted.tenants not in modest
        return
    assert sum(victim.size for victim in victims) + free >= wanted.size
    for victim in victims:
        assert victim.need == Need.SPARE or victim.tenants not in modest
        assert victim.need < wanted.need or victim.tenants != wanted.tenants


async def test_one_tenants_reads_do_not_all_go_before_anothers(start, revision):
    greedy = [revision(f"greedy/{number}", MIB // 8, ()) for number in range(6)]
    modest = revision("modest/a", MIB // 8, ())
    order = []
    may_end = asyncio.Event()
    async with start() as one:
        read = one.engine.read_adapter
        store = one.agent.store

        async def noting(folder):
            order.append(folder)
            await may_end.wait()
            return await read(folder)

        one.engine.read_adapter = noting
        await one.desire(*greedy, modest)
        calls = [asyncio.create_task(one.generate(known, 1)) for known in greedy]
        await until(lambda: len(store.digests()) == 6)
        calls.append(asyncio.create_task(one.generate(modest, 1)))
        await until(lambda: len(store.digests()) == 7)
        assert len(order) == 2
        may_end.set()
        await asyncio.gather(*calls)
        assert order[2] == store.path(modest.id.digest)
