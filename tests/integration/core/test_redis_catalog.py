"""The catalog and the tenants' counts, carried through a real Redis."""

import asyncio
import contextlib
import subprocess
import time

import pytest
import redis

from lorakeet_core.catalog import redis as redis_catalog
from lorakeet_core.catalog.redis import RedisAccess, RedisCatalog
from lorakeet_core.catalog.store import SHARDS, CatalogUnpacker, pack
from lorakeet_core.errors import RateLimited, SetupError
from lorakeet_core.protocol.adapter import AdapterStatus, Condition
from lorakeet_core.protocol.catalog import Access, ApiKey, Catalog, CatalogEntry, TenantLimits
from lorakeet_core.protocol.common import Stamp
from lorakeet_operator.kube import catalog_publisher
from lorakeet_router.tenants import shared_limits
from lorakeet_router.tenants.auth import Caller
from lorakeet_router.tenants.limits import Limiter
from support.cluster import eventually
from support.ports import free_port
from support.waiting import until


@contextlib.contextmanager
def redis_server(programs, tmp_path):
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
            client.port = port
            client.url = f"redis://127.0.0.1:{port}"
            yield client
        finally:
            server.kill()


@pytest.fixture
def raw(programs, tmp_path):
    with redis_server(programs, tmp_path) as client:
        yield client


async def watch(url, router):
    async with (
        contextlib.aclosing(RedisCatalog(RedisAccess(url), router)) as store,
        contextlib.aclosing(store.watch()) as catalogs,
    ):
        async for catalog in catalogs:
            yield catalog


@pytest.fixture
async def store(raw):
    async with contextlib.aclosing(RedisCatalog(RedisAccess(raw.url))) as store:
        yield store


async def test_neither_redis_nor_a_router_goes_back_to_a_former_leaders_catalog(raw, store):
    former, present, later = (Catalog(Stamp(*pair)) for pair in [(9, 99), (10, 1), (10, 2)])
    assert await store.publish(present) and not await store.publish(former)
    async with contextlib.aclosing(watch(raw.url, "router")) as catalogs:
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


async def test_redis_keeps_only_the_newest_parts_and_a_router_reads_only_new_ones(
    raw, store, monkeypatch
):
    def catalog(sequence, priorities):
        status = AdapterStatus(*[Condition(True, "Yes")] * 3)
        entries = (CatalogEntry("default", priority, 1.0, status) for priority in priorities)
        return Catalog(Stamp(1, sequence), adapters={f"a/{n}": e for n, e in enumerate(entries)})

    async def unpack(unpacker, fields):
        read.append(len(fields))
        return await real(unpacker, fields)

    read = []
    real = CatalogUnpacker.unpack
    monkeypatch.setattr(CatalogUnpacker, "unpack", unpack)
    for each in (catalog(1, [0] * 2000), catalog(2, [1] + [0] * 1999), catalog(3, [])):
        await store.publish(each)
        assert set(raw.hkeys("lorakeet:catalog")) == {b"stamp", *pack(each)}
        assert await store.newest() == each
    assert read == [SHARDS + 3, 3, 2]


async def test_a_change_is_confirmed_when_all_have_heard_or_at_the_deadline(
    raw, store, monkeypatch
):
    monkeypatch.setattr(catalog_publisher, "DEADLINE_SECONDS", 600)
    publisher = catalog_publisher.CatalogPublisher(store)
    behind = []
    delivered = Stamp()
    task = asyncio.create_task(publisher.run(lambda: delivered, behind.append))

    async def read(router):
        async for _ in watch(raw.url, router):
            pass

    async def rounds(count=2):
        wanted = len(behind) + count
        await until(lambda: len(behind) >= wanted)

    reader = asyncio.create_task(read("one"))
    await publisher.publish(Catalog(Stamp(1, 1)))
    await rounds(1)
    assert (publisher.confirmed, publisher.wait_reason) == (Stamp(), "no router is ready")
    publisher.set_routers(["one"])
    await rounds(10)
    assert publisher.confirmed == Stamp(), "an agent lacks its desired state"
    delivered = Stamp(2, 0)
    await until(lambda: publisher.confirmed == Stamp(1, 1))
    publisher.set_routers(["one", "stuck"])
    await publisher.publish(Catalog(Stamp(1, 2)))
    await rounds(10)
    assert (publisher.confirmed, behind[-1]) == (Stamp(1, 1), False)
    monkeypatch.setattr(catalog_publisher, "DEADLINE_SECONDS", 0)
    await until(lambda: publisher.confirmed == Stamp(1, 2) and behind[-1])
    mended = asyncio.create_task(read("stuck"))
    await until(lambda: not behind[-1])
    for running in (task, reader, mended):
        running.cancel()
    await asyncio.wait([task, reader, mended])


async def test_a_call_is_cancelled_at_whatever_point_it_has_reached(store):
    """Otherwise a leader that steps down would go on publishing."""
    await store.stamp()
    for steps in range(1, 30):
        call = asyncio.create_task(store.stamp())
        for _ in range(steps):
            await asyncio.sleep(0)
        was_running = call.cancel()
        await asyncio.wait([call])
        assert call.cancelled() == was_running
        await store.stamp()


async def test_routers_share_rates_and_requests_at_once(raw, monkeypatch):
    monkeypatch.setattr(shared_limits, "STALE_SECONDS", 600)
    paced = Caller("paced", "key", TenantLimits(requests_per_minute=4))
    narrow = Caller("narrow", "key", TenantLimits(max_requests=2))
    one, two, late = limiters = Limiter(), Limiter(), Limiter()
    links = [shared_limits.SharedLimits(RedisAccess(raw.url), str(id(x)), x) for x in limiters]

    async def exchange(links):
        for link in links * 2:
            await link.exchange()

    def admits(limiter, caller):
        with contextlib.suppress(RateLimited):
            limiter.enter(caller, time.monotonic())
            return True
        return False

    assert admits(one, paced) and admits(one, paced) and admits(two, paced)
    assert admits(one, narrow) and admits(two, narrow)
    await exchange(links)
    assert [admits(late, paced), admits(late, paced), admits(late, narrow)] == [True, False, False]
    await exchange(links)
    assert not any(admits(limiter, caller) for limiter in limiters for caller in (paced, narrow))
    counted = Caller("counted", "key", TenantLimits(tokens_per_minute=10))
    for tokens in (1000, -1000):
        one.spend_tokens(counted, tokens, time.monotonic())
        await exchange(links)
        assert admits(two, counted) == (tokens < 0)
    raw.flushall()
    await exchange(links)
    assert not admits(late, narrow)
    monkeypatch.setattr(shared_limits, "STALE_SECONDS", 0.001)
    await asyncio.sleep(0.01)
    await exchange(links[2:])
    assert admits(late, narrow), "the others have died"
    for link in links:
        await link._redis.aclose()


@pytest.mark.parametrize("url", ["host:6379", "redis://:secret@host:secret", "http://:secret@host"])
def test_a_bad_url_is_refused_and_not_shown(url):
    with pytest.raises(SetupError, match="Redis URL") as refusal:
        RedisCatalog(RedisAccess(url))
    assert "secret" not in str(refusal.value)


@contextlib.asynccontextmanager
async def endpoint(primary):
    """Act as a managed Redis's address: new connections go to `primary()`, and open ones stay."""

    async def pipe(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def forward(reader, writer):
        from_redis, to_redis = await asyncio.open_connection("127.0.0.1", primary().port)
        await asyncio.gather(pipe(reader, to_redis), pipe(from_redis, writer))

    with contextlib.closing(await asyncio.start_server(forward, "127.0.0.1")) as server:
        yield RedisAccess(f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}")


async def test_a_key_is_revoked_after_a_failover_that_leaves_the_old_primary_as_a_replica(
    raw, programs, tmp_path, monkeypatch
):
    monkeypatch.setattr(catalog_publisher, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(redis_catalog, "POLL_SECONDS", 0.02)
    with_key = Catalog(Stamp(1, 1), access=Access(True, {"hash": ApiKey("a", "s/ci")}))
    revoked = Catalog(Stamp(1, 2), access=Access(True))
    primary = raw
    with redis_server(programs, tmp_path) as successor:
        async with (
            asyncio.timeout(120),
            endpoint(lambda: primary) as access,
            contextlib.aclosing(RedisCatalog(access)) as operators,
            contextlib.aclosing(watch(access.url, "router")) as catalogs,
        ):
            publisher = catalog_publisher.CatalogPublisher(operators)
            running = asyncio.create_task(publisher.run(Stamp, lambda is_behind: None))
            await publisher.publish(with_key)
            assert await anext(catalogs) == with_key
            primary = successor
            raw.replicaof("127.0.0.1", successor.port)
            await publisher.publish(revoked)
            assert await anext(catalogs) == revoked
            running.cancel()
