"""The requests that have yet to reach the engine, as running totals.

A flood keeps a thousand of them waiting, and every update to a router would add them up again.
"""

import operator
from collections import Counter
from dataclasses import astuple

from lorakeet_core.protocol.generate import GenerateRequest
from lorakeet_core.protocol.load import RequestProgress, total_load
from lorakeet_core.protocol.state_stream import Load


class PendingLoad:
    def __init__(self) -> None:
        self.by_router: dict[str, Load] = {}
        self.by_tenant: Counter[str] = Counter()
        self._priorities: dict[str, Counter[int]] = {}

    def add(self, request: GenerateRequest, progress: RequestProgress) -> None:
        before = self.by_router.get(request.router, Load())
        self.by_router[request.router] = total_load([progress], [before])
        self.by_tenant[request.tenant] += 1
        self._priorities.setdefault(request.tenant, Counter())[request.priority] += 1

    def has_less_urgent(self, request: GenerateRequest) -> bool:
        return any(each > request.priority for each in self._priorities.get(request.tenant, ()))

    def remove(self, request: GenerateRequest, progress: RequestProgress) -> None:
        """Subtract a request, whose progress must not have changed since it was added."""
        before = astuple(self.by_router[request.router])
        own = astuple(total_load([progress]))
        self.by_router[request.router] = Load(*map(operator.sub, before, own))
        if not self.by_router[request.router].requests:
            del self.by_router[request.router]
        self.by_tenant -= Counter([request.tenant])
        priorities = self._priorities[request.tenant]
        priorities[request.priority] -= 1
        if not priorities[request.priority]:
            del priorities[request.priority]
        if not priorities:
            del self._priorities[request.tenant]
