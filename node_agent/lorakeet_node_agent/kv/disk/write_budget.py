"""A disk's daily write budget: spent on what is likely to be read, and paced to last the day."""

import json
import math
from collections import Counter
from contextlib import suppress

DAY = 86_400.0
PERIODS = 96
STATE_VERSION = 1
# No disk writes this much in a day, and far more would overflow a float.
MAX_SPENT = 2**64
# Every hour to come keeps this share of an even pace, whatever is spent now.
RESERVED_PACE = 0.8
# One conversation may borrow from those hours, up to this share of the budget.
LARGEST_SHARE = 0.5
# Past offers predict the ones to come, and fade over this share of a day.
OFFER_MEMORY = 1 / 48
BINS_PER_DOUBLING = 4


class WriteBudget:
    """No 24 hours hold more than the budget, and most of it is reserved for the hours to come.

    An offer is taken only if what is free would also cover all the better ones that came lately.
    So the bar rises as the budget runs low, and settles where spending keeps the pace.
    """

    def __init__(self, daily: int | None, now: float) -> None:
        self.daily = daily
        """The budget in bytes. With None, writes are still counted, since one may be set later."""
        self._at = now
        self._spent: Counter[int] = Counter()
        self._offered: dict[int, float] = {}

    def allowance(self, promise: float, size: int, now: float) -> int:
        """Return the most bytes that an offer may write. Infinite `promise` outranks all others."""
        self._pass_time(now)
        if self.daily is None:
            return size
        better = 0.0
        if math.isfinite(promise):
            own = math.floor(math.log2(promise) * BINS_PER_DOUBLING)
            better = sum(size for other, size in self._offered.items() if other > own)
            self._offered[own] = self._offered.get(own, 0.0) + size
        most = min(self.daily - self._spent.total(), int(self.daily * LARGEST_SHARE))
        return most if better < self._free(self.daily, now) else 0

    def left(self, now: float) -> int | None:
        """Return what the last 24 hours have not spent, or 0 while the pace allows no write."""
        if self.daily is None:
            return None
        self._pass_time(now)
        return max(self.daily - self._spent.total(), 0) if self._free(self.daily, now) > 0 else 0

    def charge(self, size: int, at: float) -> None:
        """Count a write. A negative size is a refund of what was charged at that time."""
        if size > 0 or _period(at) in self._spent:
            self._spent[_period(at)] += size

    def state(self) -> bytes:
        fields = {"version": STATE_VERSION, "spent": [*self._spent.items()]}
        return json.dumps(fields, separators=(",", ":")).encode()

    def resume(self, budget_state: bytes, now: float) -> bool:
        """Load a saved state. Return False if it is damaged, or from a later release."""
        with suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
            if (fields := json.loads(budget_state))["version"] != STATE_VERSION:
                return False
            spent: Counter[int] = Counter()
            for period, size in fields["spent"]:
                spent[min(int(period), _period(now))] += max(int(size), 0)
            if spent.total() > MAX_SPENT:
                return False
            self._spent = spent
            return True
        return False

    def _free(self, daily: int, now: float) -> float:
        """Return the least that any 24 hours around now have left, beyond what they reserve."""
        free = daily * (1 - RESERVED_PACE)
        spent = 0
        for period in sorted(self._spent, reverse=True):
            spent += self._spent[period]
            to_come = min(max(1 - now / DAY + period / PERIODS, 0), 1)
            free = min(free, daily * (1 - RESERVED_PACE * to_come) - spent)
        return free

    def _pass_time(self, now: float) -> None:
        fade = math.exp((self._at - now) / DAY / OFFER_MEMORY)
        self._at = now
        self._offered = {promise: size * fade for promise, size in self._offered.items()}
        for period in [period for period in self._spent if period < _period(now) - PERIODS]:
            del self._spent[period]


def _period(at: float) -> int:
    return int(at * PERIODS // DAY)
