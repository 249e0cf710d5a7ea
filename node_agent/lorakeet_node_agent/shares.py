"""How much of the recent work each tenant has had. Work makes it fade, so it needs no clock."""

import math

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

    def charge(self, tenant: str, tokens: int) -> None:
        fade = math.exp(-min(tokens / self._memory, 1))
        kept = {name: left for name, had in self._tokens.items() if (left := had * fade) >= 1}
        kept[tenant] = kept.get(tenant, 0.0) + tokens
        self._tokens, self._heavy_above = kept, _HEAVY_OVER_MEAN * sum(kept.values()) / len(kept)
