"""The requests that have yet to reach the engine, as running totals.

A flood keeps a thousand of them waiting, and every update to a router would add them up again.
"""

from collections import Counter
from dataclasses import astuple

from lorakeet_core.protocol.generate import GenerateRequest
from lorakeet_core.protocol.load import Progress, total_load
from lorakeet_core.protocol.state_stream import Load


class PendingLoad:
    def __init__(self) -> None:
        self.by_router: dict[str, Load] = {}
        self.by_tenant: Counter[str] = Counter()

    def add(self, request: GenerateRequest, progress: Progress) -> None:
        before = self.by_router.get(request.router, Load())
        self.by_router[request.router] = total_load([progress], [before])
        self.by_tenant[request.tenant] += 1

    def remove(self, request: GenerateRequest, progress: Progress) -> None:
        """Its progress must be as it was when it was added."""
        pairs = zip(
            astuple(self.by_router[request.router]), astuple(total_load([progress])), strict=True
        )
        left = self.by_router[request.router] = Load(*(total - own for total, own in pairs))
        if not left.requests:
            del self.by_router[request.router]
        self.by_tenant -= Counter([request.tenant])
