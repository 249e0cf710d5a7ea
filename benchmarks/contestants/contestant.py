"""What the measures need of an engine."""

from contextlib import AbstractContextManager
from typing import Protocol

from workload import Reply, Request


class Contestant(Protocol):
    name: str
    has_cache: bool

    def turn(self, race: str) -> AbstractContextManager[None]:
        """Outside its turn, it takes no CPU."""

    def generate(self, requests: list[Request]) -> list[Reply]:
        """All at once."""
