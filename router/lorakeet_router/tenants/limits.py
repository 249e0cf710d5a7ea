"""Limits each tenant's rates and its requests at once. It does no I/O, and is told the time.

A rate is kept as a debt, in seconds: using a minute's worth adds 60, and time pays it off. Its
account's name has the rate, so that a new limit starts afresh.
"""

from collections import Counter
from collections.abc import Mapping

from lorakeet_core.errors import RateLimited
from lorakeet_router.tenants.auth import Caller

WINDOW_SECONDS = 60.0
_ROUNDING = 1e-6


class Limiter:
    def __init__(self) -> None:
        self.running: Counter[str] = Counter()
        self.running_elsewhere: Mapping[str, int] = {}
        self._paid_at: dict[str, float] = {}
        self._unshared: dict[str, float] = {}

    def enter(self, caller: Caller, now: float) -> None:
        """Count a request until `leave`, or else raise RateLimited and count nothing."""
        tenant = caller.tenant
        most = caller.limits.max_requests
        if most and self.running[tenant] + self.running_elsewhere.get(tenant, 0) >= most:
            raise RateLimited(f"{tenant} is at its limit of requests at once: {most}")
        self.require_tokens(caller, now)
        if rate := caller.limits.requests_per_minute:
            account = f"{tenant} requests {rate}"
            price = WINDOW_SECONDS / rate
            if (excess := self._debt(account, now) + price - WINDOW_SECONDS) > _ROUNDING:
                message = f"{tenant} is at its limit of {rate} requests a minute"
                raise RateLimited(message, retry_after=excess)
            self._borrow(account, price, now)
        self.running[tenant] += 1

    def leave(self, caller: Caller) -> None:
        self.running[caller.tenant] -= 1

    def require_tokens(self, caller: Caller, now: float) -> None:
        """Raise RateLimited only if no token is left, so that a prompt over the limit is served."""
        if rate := caller.limits.tokens_per_minute:
            excess = self._debt(f"{caller.tenant} tokens {rate}", now) - WINDOW_SECONDS
            if excess >= 0:
                message = f"{caller.tenant} is at its limit of {rate} tokens a minute"
                raise RateLimited(message, retry_after=excess)

    def spend_tokens(self, caller: Caller, tokens: int, now: float) -> None:
        """Charge a tenant for tokens. A negative number is a refund."""
        if rate := caller.limits.tokens_per_minute:
            self._borrow(f"{caller.tenant} tokens {rate}", tokens * WINDOW_SECONDS / rate, now)

    def take_unshared(self) -> dict[str, float]:
        """Return what was added to each debt since the last call."""
        unshared = self._unshared
        self._unshared = {}
        return unshared

    def set_shared(self, debts: Mapping[str, float], now: float) -> None:
        """Adopt the debts of all routers together, as of the last `take_unshared`."""
        self._paid_at = {
            account: now + debts.get(account, 0) + self._unshared.get(account, 0)
            for account in debts.keys() | self._unshared.keys()
        }

    def _debt(self, account: str, now: float) -> float:
        return max(self._paid_at.get(account, now) - now, 0)

    def _borrow(self, account: str, seconds: float, now: float) -> None:
        self._paid_at[account] = now + self._debt(account, now) + seconds
        self._unshared[account] = self._unshared.get(account, 0) + seconds
