"""The catalog's way through a real Redis."""

import asyncio
import contextlib
import subprocess

import pytest
import redis

from lorakeet_core.catalog import Catalog
from lorakeet_core.errors import SetupError
from lorakeet_core.redis_catalog import RedisAccess, RedisCatalog
from lorakeet_core.wire import Stamp
from lorakeet_operator.kube import announcer as announcing
from support.cluster import eventually
from support.ports import free_port
from support.waiting import until


@pytest.fixture
def raw(programs, tmp_path):
    port = free_port()
    command = [programs["redis-server"], "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with (
        subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server,
        redis.Redis("127.0.0.1", port) as client,
    ):

        def is_up():
            with contextlib.suppress(redis.ConnectionError):
                return client.ping()

        try:
            eventually(is_up)
            client.url = f"redis://127.0.0.1:{port}"
            yield client
        finally:
            server.kill()


@pytest.fixture
async def store(raw):
    async with contextlib.aclosing(RedisCatalog(RedisAccess(raw.url))) as store:
        yield store


async def test_neither_redis_nor_a_router_goes_back_to_a_former_leaders_catalog(raw, store):
    former, present, later = (Catalog(Stamp(*pair)) for pair in [(9, 99), (10, 1), (10, 2)])
    assert await store.publish(present) and not await store.publish(former)
    async with contextlib.aclosing(store.follow("router")) as catalogs:
        assert await anext(catalogs) == present
        following = asyncio.ensure_future(anext(catalogs))
        for spoil in (lambda: None, lambda: raw.hset("lorakeet:catalog", "stamp", "9" * 40)):
            raw.flushall()
            assert await store.publish(former)
            spoil()
            await until(lambda: raw.exists("lorakeet:router:router"))
            assert await store.receipts(["router", "other"]) == [present.stamp, Stamp()]
        raw.flushall()
        await store.publish(later)
        assert await following == later


async def test_a_change_is_confirmed_when_all_have_heard_or_at_the_deadline(store, monkeypatch):
    announcer, behind, delivered = announcing.Announcer(store), [], Stamp()
    task = asyncio.create_task(announcer.run(lambda: delivered, behind.append))

    async def read(router):
        async for _ in store.follow(router):
            pass

    async def rounds(count=2):
        wanted = len(behind) + count
        await until(lambda: len(behind) >= wanted)

    reader = asyncio.create_task(read("one"))
    await announcer.publish(Catalog(Stamp(1, 1)))
    await rounds(1)
    assert (announcer.confirmed, announcer.holdup) == (Stamp(), "no router is ready")
    announcer.set_routers(["one"])
    await rounds(10)
    assert announcer.confirmed == Stamp(), "an agent lacks its orders"
    delivered = Stamp(2, 0)
    await until(lambda: announcer.confirmed == Stamp(1, 1))
    announcer.set_routers(["one", "stuck"])
    await announcer.publish(Catalog(Stamp(1, 2)))
    await rounds(10)
    assert (announcer.confirmed, behind[-1]) == (Stamp(1, 1), False)
    monkeypatch.setattr(announcing, "DEADLINE_SECONDS", 0)
    await until(lambda: announcer.confirmed == Stamp(1, 2) and behind[-1])
    mended = asyncio.create_task(read("stuck"))
    await until(lambda: not behind[-1])
    for running in (task, reader, mended):
        running.cancel()
    await asyncio.wait([task, reader, mended])


async def test_a_call_is_cancelled_at_whatever_point_it_has_reached(store):
    """Or a leader that steps down would go on publishing."""
    await store.stamp()
    for steps in range(1, 30):
        call = asyncio.create_task(store.stamp())
        for _ in range(steps):
            await asyncio.sleep(0)
        was_running = call.cancel()
        await asyncio.wait([call])
        assert call.cancelled() == was_running
        await store.stamp()


@pytest.mark.parametrize("url", ["host:6379", "redis://:secret@host:secret", "http://:secret@host"])
def test_a_bad_url_is_refused_and_not_shown(url):
    with pytest.raises(SetupError, match="Redis URL") as refusal:
        RedisCatalog(RedisAccess(url))
    assert "secret" not in str(refusal.value)
