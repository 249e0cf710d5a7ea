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
        if len(data) <= _INLINE_VALUES or (
            len(data) <= _INLINE_BYTES and _has_at_most(_INLINE_VALUES, b",[{", data)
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


def _has_at_most(most: int, marks: bytes, data: bytes) -> bool:
    # `replace` finds a byte several times faster than `count` does, and can stop early.
    rests = (data.replace(bytes([mark]), b"", most + 1) for mark in marks)
    return sum(len(data) - len(rest) for rest in rests) <= most


class _ParserWorker:
    """Runs in the worker process, where it counts a body's values before it parses them."""

    def parse(self, kind: type[B], data: bytes) -> B:
        # Taking the strings out is slow, and is needed only if their text might tip a count.
        if _excess(data) and (excess := _excess(_STRING.sub(b"", data))):
            raise BadRequest(f"the body has over {excess}")
        return parse_body(kind, data)


def _excess(data: bytes) -> str | None:
    if not _has_at_most(MAX_CONTAINERS, b"[{", data):
        return f"{MAX_CONTAINERS} lists and objects"
    return None if _has_at_most(MAX_VALUES, b",", data) else f"{MAX_VALUES} values"
