"""An agent in a cluster: changes to its desired state, readiness, draining and confined sources."""

import asyncio
import os
import shutil
from dataclasses import replace
from unittest import mock

import pytest

from lorakeet_core.errors import Unavailable, UnknownRevision
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.desired_state import DesiredState, ResolveRequest
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_core.protocol.load import RequestProgress
from lorakeet_node_agent import main
from lorakeet_node_agent.adapters import throttle
from lorakeet_node_agent.adapters.pool import RETIRED_GRACE_SECONDS
from lorakeet_node_agent.admission.ticket import Ticket
from lorakeet_node_agent.reconcile import reconciler
from lorakeet_node_agent.sources.local import FolderSource
from lorakeet_operator.agent_sync import AgentSync
from support.waiting import until


async def test_the_operator_sends_changes_and_falls_back_on_the_whole_state(start, known):
    async with start() as one:
        agent_sync = AgentSync(one.client)
        process = AgentAddress("one", "default", one.url), "epoch"
        spies = {
            call: mock.patch.object(one.client, call, wraps=getattr(one.client, call))
            for call in ("put_desired", "change_desired")
        }

        async def send(sequence, *revisions, **more):
            agent_sync.send(
                {process: DesiredState(revisions=revisions, **more)}, Stamp(1, sequence)
            )
            await until(lambda: agent_sync.delivered == Stamp(1, sequence))
            received = one.agent.reconciler.received
            assert (set(received.revisions), received.pin) == (set(revisions), more.get("pin", ()))
            return whole.call_count, changes.call_count

        a, b, c = (known[name] for name in "abc")
        with spies["put_desired"] as whole, spies["change_desired"] as changes:
            assert await send(1, a, b) == (1, 0)
            assert await send(2, a, b) == (1, 0)
            assert await send(3, a, c, replace(b, priority=5)) == (1, 1)
            assert a not in changes.call_args.args[1].state.revisions
            assert await send(4, a, c) == (1, 2)
            assert await send(5, a, c, pin=(a.id,)) == (1, 3)
            await one.agent.reconciler.apply(DesiredState(Stamp(1, 6)))
            assert await send(7, a, b) == (2, 4)
        agent_sync.send({}, Stamp())


async def test_news_of_demand_waits_for_other_news_or_for_its_time(start, known, monkeypatch):
    monkeypatch.setattr("lorakeet_operator.agent_sync.DEMAND_SECONDS_EACH", 3600)
    a, b = (replace(known[name], in_demand=True) for name in "ab")
    async with start() as one:
        agent_sync = AgentSync(one.client)
        process = AgentAddress("one", "default", one.url), "epoch"

        async def send(sequence, *revisions, **more):
            state = DesiredState(revisions=revisions, **more)
            agent_sync.send({process: state}, Stamp(1, sequence))
            await until(lambda: agent_sync.delivered == Stamp(1, sequence))
            return in_demand()

        def in_demand():
            return {each for each in one.agent.reconciler.received.revisions if each.in_demand}

        await send(1, known["a"], known["b"])
        assert not await send(2, a, known["b"])
        assert await send(3, a, known["b"], pin=(a.id,)) == {a}
        monkeypatch.setattr("lorakeet_operator.agent_sync.DEMAND_SECONDS_EACH", 0.2)
        await send(4, a, b, pin=(a.id,))
        await until(lambda: in_demand() == {a, b})
        agent_sync.send({}, Stamp())


async def test_an_answer_and_its_files_are_kept_until_a_status_records_it(start, known):
    digest = known["a"].id.digest
    async with start() as one:
        await one.desire(resolve=(ResolveRequest("first", known["a"].uri),))
        await until(lambda: "first" in one.state.resolutions)
        await one.desire(unrecorded=("first",))
        await one.sweep()
        assert one.agent.reconciler.resolver.resolutions["first"].digest == digest
        assert digest in one.agent.store
        await one.desire()
        await until(lambda: not one.state.resolutions)


async def test_retired_revisions_stay_while_a_router_is_behind(start, known, clock):
    async with start() as one:
        await one.desire(known["a"])
        await one.desire(keep_retired=True)
        clock.ahead += 3 * RETIRED_GRACE_SECONDS
        await one.sweep()
        assert await one.generate(known["a"])
        await one.desire()
        clock.ahead += RETIRED_GRACE_SECONDS
        await until(lambda: not one.agent.pool.known)


async def test_an_agent_is_ready_once_it_has_its_desired_state_its_pins_and_a_router(start, known):
    async with start() as one:
        agent = one.agent
        loaded = asyncio.Event()
        load = one.engine.load_adapter

        async def slow_load(*arguments):
            await loaded.wait()
            await load(*arguments)

        one.engine.load_adapter = slow_load
        one.watch.follow(())
        assert agent.not_ready_because() == "the operator has not reached it"
        await one.desire(known["a"], pin=(known["a"].id,))
        await until(lambda: known["a"].id.digest in agent.store)
        assert agent.not_ready_because() == "it is loading its adapters"
        loaded.set()
        await until(lambda: agent.not_ready_because() == "no router has reached it")
        one.watch.follow([AgentAddress("one", "default", one.url)])
        await until(lambda: agent.not_ready_because() is None)


async def test_an_agent_is_not_taken_for_the_one_that_had_its_address(start):
    async with start() as one:
        others, own = (AgentAddress(name, "default", one.url) for name in ("former", "one"))
        with mock.patch.object(one.client, "state", wraps=one.client.state) as calls:
            one.watch.follow([others, own])
            await until(lambda: calls.call_count >= 2)
        assert list(one.watch.live) == [own]


@pytest.mark.parametrize("is_released", [True, False])
async def test_a_stopping_agent_closes_when_released_or_at_half_time(
    start, known, clock, monkeypatch, is_released
):
    monkeypatch.setattr(main, "LINGER_SECONDS", 0)
    async with start() as one:
        await one.desire(known["a"])
        stopping = asyncio.create_task(main.drain(one.agent, 600))
        await until(lambda: one.state.gauges.leaving)
        assert await one.generate(known["a"])
        assert not one.state.gauges.closed
        if is_released:
            await one.desire(known["a"], released=True)
        else:
            clock.ahead += 300
        await until(lambda: one.state.gauges.closed)
        await stopping


@pytest.mark.parametrize(("name", "count"), [("own/x", 6), ("other/x", 50)])
async def test_sources_that_hang_do_not_hold_up_a_good_one(start, known, monkeypatch, name, count):
    monkeypatch.setattr(throttle, "SLOW_AFTER_SECONDS", 0.01)
    async with start() as one:
        list_files = FolderSource.list_files

        async def look_or_hang(source):
            if "hangs" in str(source._folder):
                await asyncio.Event().wait()
            return await list_files(source)

        monkeypatch.setattr(FolderSource, "list_files", look_or_hang)
        hanging = tuple(ResolveRequest(str(n), "file:///hangs", name=name) for n in range(count))
        await one.desire(resolve=hanging)
        await one.desire(
            resolve=(*hanging, ResolveRequest("good", known["a"].uri, name="own/good"))
        )
        await until(lambda: "good" in one.state.resolutions)
        assert one.state.resolutions["good"].digest == known["a"].id.digest


@pytest.mark.parametrize("linked", ["", "adapter_model.safetensors", "adapter_config.json"])
async def test_links_may_lead_only_where_the_namespace_may_read(start, known, tmp_path, linked):
    own = tmp_path / "team-a"
    theirs = tmp_path / "sources"
    shutil.copytree(theirs / "a", own / "sql") if linked else own.mkdir()
    (own / "sql" / linked).unlink(missing_ok=True)
    (own / "sql" / linked).symlink_to(theirs / "a" / linked)
    uri = (own / "sql").as_uri()
    prefixes = (own.as_uri(), theirs.as_uri())
    async with start() as one:
        requests = ResolveRequest("out", uri, prefixes[:1]), ResolveRequest("within", uri, prefixes)
        await one.desire(resolve=requests)
        await until(lambda: len(one.state.resolutions) == 2)
        assert one.state.resolutions["out"].failure.code == "SourceNotAllowed"
        assert one.state.resolutions["within"].digest == known["a"].id.digest


async def test_a_failure_lapses_once_the_agent_is_no_longer_to_hold_the_revision(
    start, known, monkeypatch
):
    monkeypatch.setattr(reconciler, "FORGET_FAILURES_TICKS", 1)
    lost = replace(known["a"], uri="file:///nowhere")
    async with start() as one:
        with pytest.raises(UnknownRevision):
            await one.generate(lost)
        await one.desire(replace(lost, holders=("one",)))
        await until(lambda: one.state.holding(lost.id).failure)
        await one.desire(lost)
        await until(lambda: not one.state.holdings)


async def test_a_source_is_confined_when_it_is_read_again_too(start, known, tmp_path):
    async with start() as one:
        await one.desire(replace(known["a"], prefixes=((tmp_path / "own").as_uri(),)))
        with pytest.raises(Unavailable, match="may not read"):
            await one.generate(known["a"])


async def test_an_agent_whose_saved_state_is_cut_short_starts_empty_and_keeps_its_files(
    start, known, tmp_path
):
    a = replace(known["a"], holders=("one",))
    async with start() as one:
        await one.desire(a)
        reply = await one.generate(a)
    shutil.rmtree(tmp_path / "sources")
    os.truncate(tmp_path / "one/desired.json", 40)
    async with start() as one:
        assert not one.agent.pool.known
        await one.desire(a)
        assert await one.generate(a) == reply


async def test_a_saved_state_that_is_out_of_date_erases_nothing(start, known, tmp_path):
    a, b = (replace(known[name], holders=("one",)) for name in "ab")
    async with start() as one:
        await one.desire(a)
        (tmp_path / "one/desired.draft").symlink_to("/dev/full")
        await one.desire(a, b)
        await until(lambda: b.id.digest in one.agent.store)
    async with start() as one:
        await until(lambda: one.state.holding(a.id).level == "ram")
        await one.sweep()
        assert b.id.digest in one.agent.store


async def test_a_deleted_adapters_files_stay_but_do_not_answer(start, known, no_grace):
    a = replace(known["a"], holders=("one",))
    async with start() as one:
        pool = one.agent.pool
        await one.desire(a)
        await one.generate(a)
        await one.desire(shelved=(a.id.digest,))
        await until(lambda: not pool.known and a.id.digest not in pool.loader.ram)
        assert a.id.digest in one.agent.store
        await one.desire()
        await until(lambda: a.id.digest not in one.agent.store)


async def test_another_agent_can_finish_a_reply_whose_revision_was_retired_long_ago(
    start, known, tmp_path, no_grace
):
    old = replace(known["a"], holders=("one", "two"))
    async with start() as one, start("two") as two:
        for each in (one, two):
            await each.desire(old)
        expected, _ = await two.generate(old)
        ticket = Ticket(old.id, 0, RequestProgress(0, SamplingParams(1)))
        async with one.agent.pool.lease(ticket, 10):
            shutil.rmtree(tmp_path / "sources")
            await one.desire(known["b"])
            await until(lambda: one.state.gauges.retired_in_use)
            lingering = one.state.gauges.retired_in_use
            await two.desire(known["b"], lingering=lingering)
            await two.sweep()
            assert (await two.generate(old))[0] == expected
        assert not one.agent.gauges().retired_in_use
        async with start("new") as new:
            await new.desire(known["b"], lingering=lingering, peers={"two": two.url})
            assert (await new.generate(old))[0] == expected
        await two.desire(known["b"])
        await until(lambda: old.id.digest not in two.agent.store)
