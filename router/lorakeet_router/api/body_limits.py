"""Takes in request bodies within a budget of memory, and parses intricate ones in a worker."""
# MERGED Parses large bodies, in a worker process.

import re
from collections import Counter

from lorakeet_core.errors import BadRequest, OverLimit, Overloaded
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.tasks import OneEach
from lorakeet_core.runtime.worker import Worker
from lorakeet_router.api.fields import B, parse_body

MAX_CONTAINERS = 200_000
MAX_VALUES = 2_000_000
# One that never closes runs to the end, so that no text is searched twice.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)

BUDGET_BYTES_EACH = 256 * 1024**2
# A few milliseconds of work, during which Python's lock is held.
_INLINE_BYTES = 2 * 1024**2
_INLINE_VALUES = 20_000
_WORKER_MEMORY_BYTES = 1024**3
_WORKER_CPU_SECONDS = 5.0


class BodyParser:
    def parse(self, kind: type[B], data: bytes) -> B:
        structure = _STRING.sub(b"", data)
        if structure.count(b"[") + structure.count(b"{") > MAX_CONTAINERS:
            raise BadRequest(f"the body has over {MAX_CONTAINERS} lists and objects")
        if structure.count(b",") > MAX_VALUES:
            raise BadRequest(f"the body has over {MAX_VALUES} values")
        return parse_body(kind, data)


class Bodies:
    def __init__(self) -> None:
        self._held: Counter[str] = Counter()
        self._worker = Worker(BodyParser, memory=_WORKER_MEMORY_BYTES)
        self._turns = OneEach()

    def hold(self, tenant: str, size: int) -> None:
        """Counted even if it raises: `release` must follow."""
        self._held[tenant] += size
        if self._held[tenant] > BUDGET_BYTES_EACH:
            raise Overloaded(
                f"{tenant} has over {format_size(BUDGET_BYTES_EACH)} of requests waiting to be read"
            )

    def release(self, tenant: str, size: int) -> None:
        if left := self._held.pop(tenant, 0) - size:
            self._held[tenant] = left

    async def parse(self, kind: type[B], data: bytes, tenant: str) -> B:
        if len(data) <= _INLINE_VALUES or (
            len(data) <= _INLINE_BYTES
            and sum(map(data.count, (b",", b"[", b"{"))) <= _INLINE_VALUES
        ):
            return parse_body(kind, data)
        try:
            body: B = await self._turns.run(
                tenant,
                lambda: self._worker.call("parse", kind, data, cpu_seconds=_WORKER_CPU_SECONDS),
            )
        except (OverLimit, ValueError):  # The parser panics when it runs out of memory.
            raise BadRequest("the body has too many values to be read") from None
        return body
