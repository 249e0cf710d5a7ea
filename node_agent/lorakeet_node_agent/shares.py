"""How much of the recent work each tenant has had. Work makes it fade, so it needs no clock."""

import math
from collections.abc import Mapping

_HEAVY_OVER_MEAN = 1.25


class Shares:
    def __init__(self, memory_tokens: int) -> None:
        """What a tenant had fades to a third while so many tokens are served."""
        self._memory = memory_tokens
        self._tokens: dict[str, float] = {}
        self._heavy_above = math.inf

    def of(self, tenant: str) -> float:
        return self._tokens.get(tenant, 0.0)

    def is_heavy(self, tenant: str) -> bool:
        """Never true of a tenant that has had the agent to itself, or of equals."""
        return self.of(tenant) > self._heavy_above

    def charge(self, tokens: Mapping[str, int]) -> None:
        """By tenant."""
        fade = math.exp(-min(sum(tokens.values()) / self._memory, 1))
        kept = {name: left for name, had in self._tokens.items() if (left := had * fade) >= 1}
        for tenant, count in tokens.items():
            kept[tenant] = kept.get(tenant, 0.0) + count
        self._tokens = kept
        self._heavy_above = _HEAVY_OVER_MEAN * sum(kept.values()) / len(kept)
