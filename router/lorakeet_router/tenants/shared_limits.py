"""Adds up all routers' counts in Redis, in the background. No request waits for it."""

import asyncio
import json
import logging
import time
from collections import Counter
from collections.abc import Callable

from lorakeet_core.catalog.redis import RedisAccess, connect, redis_call
from lorakeet_core.errors import Unreachable
from lorakeet_core.telemetry.logs import OutageLog
from lorakeet_router.tenants.limits import Limiter

DEBTS_KEY = "lorakeet:v1:debts"
RUNNING_KEY = "lorakeet:v1:running"
PERIOD_SECONDS = 0.1
# A router's running requests count for this long after its last exchange.
STALE_SECONDS = 3.0

# Only Redis's clock is used, so the routers' need not agree.
_EXCHANGE = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
for account, added in pairs(cjson.decode(ARGV[2])) do
  local paid = tonumber(redis.call('ZSCORE', KEYS[1], account) or 0)
  redis.call('ZADD', KEYS[1], string.format('%.6f', math.max(paid, now) + added), account)
end
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', string.format('%.6f', now))
redis.call('HSET', KEYS[2], ARGV[1], string.format('%.3f ', now) .. ARGV[3])
local others, said = {}, redis.call('HGETALL', KEYS[2])
for i = 1, #said, 2 do
  local at, running = string.match(said[i + 1], '^(%S+) (.*)')
  if now - at > tonumber(ARGV[4]) then redis.call('HDEL', KEYS[2], said[i])
  elseif said[i] ~= ARGV[1] then table.insert(others, running) end
end
return {string.format('%.6f', now), redis.call('ZRANGE', KEYS[1], 0, -1, 'WITHSCORES'), others}
"""

log = logging.getLogger(__name__)


class SharedLimits:
    def __init__(self, access: RedisAccess, router: str, limiter: Limiter) -> None:
        self._redis = connect(access)
        self._router = router
        self._limiter = limiter

    async def run(self, is_needed: Callable[[], bool]) -> None:
        outage = OutageLog(log, "sharing the tenants' counts")
        try:
            while True:
                await asyncio.sleep(PERIOD_SECONDS)
                if is_needed():
                    try:
                        await self.exchange()
                        outage.ends()
                    except Unreachable as error:
                        self._limiter.running_elsewhere = {}
                        outage.begins(error)
        finally:
            await self._redis.aclose()

    async def exchange(self) -> None:
        """Send our counts and read the totals. A failed call may have counted, so is not redone."""
        limiter = self._limiter
        counts = json.dumps(limiter.take_unshared()), json.dumps(+limiter.running)
        asked = time.monotonic()
        async with redis_call(self._redis):
            now, debts, others = await self._redis.eval(
                _EXCHANGE, 2, DEBTS_KEY, RUNNING_KEY, self._router, *counts, STALE_SECONDS
            )
        pairs = zip(debts[::2], debts[1::2], strict=True)
        totals = {account.decode(): float(at) - float(now) for account, at in pairs}
        limiter.set_shared(totals, asked)
        limiter.running_elsewhere = sum((Counter(json.loads(each)) for each in others), Counter())
