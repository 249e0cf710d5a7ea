"""Bounds the requests that wait for a pool's first agent, in number and in memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from lorakeet_core.errors import Overloaded

ROOM_BYTES = 64 * 1024**2
# A request counts as at least this large, so 1,024 fill the room, as they fill an agent's queue.
LEAST_BYTES = 64 * 1024
RETRY_SECONDS = 10


class WaitingRoom:
    def __init__(self) -> None:
        self._held: dict[str, Counter[str]] = defaultdict(Counter)
        """The bytes that each tenant holds in each pool's room."""

    @contextmanager
    def seat(self, pool: str, tenant: str, body_bytes: int) -> Iterator[None]:
        """Hold a request's place until the block ends, or raise Overloaded.

        A full room still takes tenants within an equal share, until it is at twice its size.
        """
        held = self._held[pool]
        size = max(body_bytes, LEAST_BYTES)
        held[tenant] += size
        try:
            total = held.total()
            is_over_share = held[tenant] * len(held) > ROOM_BYTES
            if total > (ROOM_BYTES if is_over_share else 2 * ROOM_BYTES):
                message = f"too many requests are already waiting for an agent of pool {pool}"
                raise Overloaded(message, retry_after=RETRY_SECONDS)
            yield
        finally:
            held[tenant] -= size
            if not held[tenant]:
                del held[tenant]
