"""What became of one request."""

import time
from dataclasses import dataclass, field

from lorakeet_router.tenants.callers import Caller
from lorakeet_router.tenants.directory import Target


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


@dataclass(slots=True)
class RequestRecord:
    id: str
    caller: Caller | None = None
    target: Target | None = None
    outcome: str = "aborted"
    usage: Usage = field(default_factory=Usage)
    started: float = field(default_factory=time.monotonic)
    first_token_seconds: float | None = None

    def note_first_token(self, cached_tokens: int) -> None:
        self.first_token_seconds = time.monotonic() - self.started
        self.usage.cached_tokens = cached_tokens
