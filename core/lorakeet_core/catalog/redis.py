"""Connects to Redis, and keeps there the catalog and how far each router has read it."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from redis.asyncio import Redis, SSLConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from lorakeet_core.catalog.store import BODY, CatalogUnpacker, pack
from lorakeet_core.errors import HandshakeFailed, ProtocolError, SetupError, Unreachable
from lorakeet_core.protocol.catalog import Catalog
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_core.transport.tls import Tls

CALL_SECONDS = 5.0

CATALOG_KEY = "lorakeet:catalog"
CHANNEL = "lorakeet:catalog"
ROUTER_KEY = "lorakeet:router:{}"
# A router also polls this often, since a lost notification is never sent again.
POLL_SECONDS = 1.0
RECEIPT_SECONDS = 60

_PUBLISH_IF_NEWER = """
local held = redis.call('HGET', KEYS[1], 'stamp')
if held and held >= ARGV[1] then return 0 end
local unwanted = {}
for _, name in ipairs(redis.call('HKEYS', KEYS[1])) do unwanted[name] = true end
redis.call('HSET', KEYS[1], 'stamp', ARGV[1], unpack(ARGV, 3))
unwanted['stamp'] = nil
for i = 3, #ARGV, 2 do unwanted[ARGV[i]] = nil end
for name in pairs(unwanted) do redis.call('HDEL', KEYS[1], name) end
redis.call('PUBLISH', ARGV[2], ARGV[1])
return 1
"""
# One script reads all the fields, so that they are of one catalog.
_READ_ALL_BUT = """
local known, found = {}, {}
for _, name in ipairs(ARGV) do known[name] = true end
for _, name in ipairs(redis.call('HKEYS', KEYS[1])) do
  if not known[name] then table.insert(found, {name, redis.call('HGET', KEYS[1], name)}) end
end
return found
"""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RedisAccess:
    url: str = field(repr=False)
    password: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    tls: Tls | None = None
    """This is set if Redis serves the certificate of the installation's pods."""


def connect(access: RedisAccess) -> Any:
    options: dict[str, Any] = {"password": access.password or None}
    if (access.ca_file or access.tls) and not access.url.startswith("rediss://"):
        raise SetupError("a CA for Redis needs a rediss:// URL")
    if access.ca_file:
        options["ssl_ca_certs"] = access.ca_file
    try:
        redis = Redis.from_url(
            access.url,
            # This timeout can swallow a cancellation on Python 3.11, so `redis_call` sets its own.
            socket_timeout=None,
            socket_connect_timeout=CALL_SECONDS,
            retry=Retry(NoBackoff(), 0),
            **options,
        )
    except ValueError:
        # Neither the URL nor the parser's quote of it is shown: it may hold a password.
        raise SetupError("the Redis URL should be redis://HOST:PORT or rediss://…") from None
    if access.tls:
        redis.connection_pool.connection_class = _connection_with(access.tls)
    return redis


def _connection_with(tls: Tls) -> type[SSLConnection]:
    """redis-py has no option for a server's name, nor for CAs that change."""

    class Connection(SSLConnection):
        def _connection_arguments(self) -> Mapping[str, Any]:
            address = {"host": self.host, "port": self.port}
            return address | {"ssl": tls.client, "server_hostname": tls.name}

        def _error_message(self, error: BaseException) -> str:
            if isinstance(error, ssl.SSLError):
                return tls.refusal(error)
            return super()._error_message(error)

    return Connection


@asynccontextmanager
async def redis_call(redis: Any) -> AsyncIterator[None]:
    """Limit the time of the Redis calls inside, and turn their errors into Unreachable."""
    try:
        async with asyncio.timeout(CALL_SECONDS):
            yield
    except (RedisError, OSError) as error:
        if isinstance(error, ResponseError):
            # After a failover, an open connection still leads to the old primary, now a replica.
            with suppress(RedisError, OSError):
                await redis.connection_pool.disconnect(inuse_connections=False)
        kind = HandshakeFailed if isinstance(error.__context__, ssl.SSLError) else Unreachable
        raise kind(f"Redis: {str(error) or 'no answer'}") from None


class RedisCatalog:
    """The operator publishes here, and each router watches. All of it can be rebuilt."""

    def __init__(self, access: RedisAccess, router: str = "") -> None:
        self._router = router
        self._unpacker = CatalogUnpacker()
        self._redis = connect(access)

    async def aclose(self) -> None:
        await self._redis.aclose()

    async def publish(self, catalog: Catalog) -> bool:
        """Store the catalog, or return False if Redis already holds one that is as new."""
        fields = chain.from_iterable(pack(catalog).items())
        arguments = (CATALOG_KEY, _to_text(catalog.stamp), CHANNEL, *fields)
        async with redis_call(self._redis):
            return bool(await self._redis.eval(_PUBLISH_IF_NEWER, 1, *arguments))

    async def stamp(self) -> Stamp:
        async with redis_call(self._redis):
            return _from_text(await self._redis.hget(CATALOG_KEY, "stamp"))

    async def newest(self) -> Catalog | None:
        """Return the stored catalog, if there is one. Raises Unreachable and ProtocolError."""
        return await self._newer_than(Stamp())

    async def receipts(self, routers: Sequence[str]) -> list[Stamp]:
        """Return the stamp of the newest catalog that each router has acknowledged."""
        async with redis_call(self._redis):
            texts = await self._redis.mget(map(ROUTER_KEY.format, routers)) if routers else []
        return list(map(_from_text, texts))

    async def watch(self) -> AsyncIterator[Catalog]:
        """Yield and acknowledge each newer catalog. An empty or silent Redis yields nothing."""
        outage = OutageLog(log, "reading the catalog")
        known = Stamp()
        key = ROUTER_KEY.format(self._router)
        while True:
            try:
                async with self._redis.pubsub(ignore_subscribe_messages=True) as subscription:
                    async with redis_call(self._redis):
                        await subscription.subscribe(CHANNEL)
                    while True:
                        if catalog := await self._newer_than(known):
                            known = catalog.stamp
                            yield catalog
                        async with redis_call(self._redis):
                            await self._redis.set(key, _to_text(known), ex=RECEIPT_SECONDS)
                            outage.ends()
                            await subscription.get_message(timeout=POLL_SECONDS)
            except (Unreachable, ProtocolError) as error:
                outage.begins(error)
                await asyncio.sleep(POLL_SECONDS)

    async def _newer_than(self, known: Stamp) -> Catalog | None:
        if await self.stamp() <= known:
            return None
        arguments = (CATALOG_KEY, *self._unpacker.known_fields)
        async with redis_call(self._redis):
            fields = dict(await self._redis.eval(_READ_ALL_BUT, 1, *arguments))
        catalog = await self._unpacker.unpack(fields) if BODY in fields else None
        return catalog if catalog and catalog.stamp > known else None


def _to_text(stamp: Stamp) -> str:
    """Write a stamp with a fixed width, so that the text compares as the numbers do."""
    return f"{stamp.term:020d}{stamp.sequence:020d}"


def _from_text(text: bytes | None) -> Stamp:
    return Stamp(*divmod(int(text), 10**20)) if text and text.isdigit() else Stamp()
