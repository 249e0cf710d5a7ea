"""The connection to Redis."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from lorakeet_core.errors import SetupError, Unreachable

CALL_SECONDS = 5.0


@dataclass(frozen=True)
class RedisAccess:
    url: str = field(repr=False)
    password: str | None = field(default=None, repr=False)
    ca_file: str | None = None


def connect(access: RedisAccess) -> Any:
    options: dict[str, Any] = {"password": access.password or None}
    if access.ca_file:
        if not access.url.startswith("rediss://"):
            raise SetupError("a CA for Redis needs a rediss:// URL")
        options["ssl_ca_certs"] = access.ca_file
    try:
        return Redis.from_url(
            access.url,
            # This limit can swallow a cancellation on Python 3.11, so `reaching` sets one.
            socket_timeout=None,
            socket_connect_timeout=CALL_SECONDS,
            retry=Retry(NoBackoff(), 0),
            **options,
        )
    except ValueError:
        # Neither the URL nor the parser's quote of it is shown: it may hold a password.
        raise SetupError("the Redis URL should be redis://HOST:PORT or rediss://…") from None


@asynccontextmanager
async def reaching(redis: Any) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(CALL_SECONDS):
            yield
    except (RedisError, OSError) as error:
        if isinstance(error, ResponseError):
            # After a failover, an open connection still leads to the old primary, now a replica.
            with suppress(RedisError, OSError):
                await redis.connection_pool.disconnect(inuse_connections=False)
        raise Unreachable(f"Redis: {str(error) or 'no answer'}") from None
