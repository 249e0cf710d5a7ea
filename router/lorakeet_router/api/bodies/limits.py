"""Holds request bodies to a memory budget, and parses large or complex ones in a worker."""

import re
from collections import Counter

from lorakeet_core.errors import BadRequest, OverLimit, Overloaded
from lorakeet_core.quantities import format_size
from lorakeet_core.runtime.tasks import KeyedSerialExecutor
from lorakeet_core.runtime.worker import Worker
from lorakeet_router.api.bodies.fields import B, parse_body

TENANT_BUDGET_BYTES = 256 * 1024**2
MAX_CONTAINERS = 200_000
MAX_VALUES = 2_000_000
# A body within both of these holds the GIL for only a few milliseconds.
_INLINE_BYTES = 2 * 1024**2
_INLINE_VALUES = 20_000
_WORKER_MEMORY_BYTES = 1024**3
_WORKER_CPU_SECONDS = 5.0
# A string that never closes matches to the end, so that no text is searched twice.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)


class BodyParser:
    def __init__(self) -> None:
        self._held: Counter[str] = Counter()
        self._worker = Worker(_ParserWorker, memory=_WORKER_MEMORY_BYTES)
        self._turns = KeyedSerialExecutor()

    def hold(self, tenant: str, size: int) -> None:
        """Count bytes against a tenant's budget. `release` must follow, even if this raises."""
        self._held[tenant] += size
        if self._held[tenant] > TENANT_BUDGET_BYTES:
            budget = format_size(TENANT_BUDGET_BYTES)
            raise Overloaded(f"{tenant} has over {budget} of requests waiting to be read")

    def release(self, tenant: str, size: int) -> None:
        if left := self._held.pop(tenant, 0) - size:
            self._held[tenant] = left

    async def parse(self, kind: type[B], data: bytes, tenant: str) -> B:
        if len(data) <= _INLINE_VALUES or (len(data) <= _INLINE_BYTES and _has_few_values(data)):
            return parse_body(kind, data)
        try:
            body: B = await self._turns.run(
                tenant,
                lambda: self._worker.call("parse", kind, data, cpu_seconds=_WORKER_CPU_SECONDS),
            )
        except (OverLimit, ValueError):  # The parser panics when it runs out of memory.
            raise BadRequest("the body has too many values to be read") from None
        return body


def _has_few_values(data: bytes) -> bool:
    # `replace` finds a byte several times faster than `count` does, and can stop early.
    rests = (data.replace(mark, b"", _INLINE_VALUES + 1) for mark in (b",", b"[", b"{"))
    return sum(len(data) - len(rest) for rest in rests) <= _INLINE_VALUES


class _ParserWorker:
    """Runs in the worker process, where it counts a body's values before it parses them."""

    def parse(self, kind: type[B], data: bytes) -> B:
        structure = _STRING.sub(b"", data)
        if structure.count(b"[") + structure.count(b"{") > MAX_CONTAINERS:
            raise BadRequest(f"the body has over {MAX_CONTAINERS} lists and objects")
        if structure.count(b",") > MAX_VALUES:
            raise BadRequest(f"the body has over {MAX_VALUES} values")
        return parse_body(kind, data)
