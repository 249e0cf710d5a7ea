"""Purges: what the operator orders, how KV says that it is older, and who has confirmed.

A purge has a random id. Each request carries the id of its tenant's last purge, which enters its
block keys and labels its KV. So no later request can hit earlier KV, even on an agent that has not
heard of the purge, and an agent can tell the two apart at any time without a clock.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

NOT_HEARD = "it has not heard of it yet"


class Tenancy(NamedTuple):
    """A tenant from one purge to the next. Before its first, `purge` is empty."""

    tenant: str
    purge: str = ""


@dataclass(frozen=True)
class Purges:
    ids: dict[str, str] = field(default_factory=dict)
    """The id of each purged namespace's last purge."""
    covers_unlabelled: bool = False
    """Whether the KV files that name no tenant must go. Any of them may be a purged tenant's."""

    def current(self, tenant: str) -> Tenancy:
        return Tenancy(tenant, self.ids.get(tenant, ""))

    def covers(self, tenancy: Tenancy | None) -> bool:
        """Return whether what has this label is to be erased."""
        if tenancy is None:
            return self.covers_unlabelled
        return self.ids.get(tenancy.tenant, tenancy.purge) != tenancy.purge

    def missing_from(self, done: "Purges") -> set[str]:
        """Return the namespaces whose last purge is not among those done."""
        return {namespace for namespace, _ in self.ids.items() - done.ids.items()}


@dataclass(frozen=True)
class PurgeStatus:
    """How far an agent has got with the purges."""

    done: Purges = field(default_factory=Purges)
    waits_for: str = ""
    """What keeps it from confirming the others."""
    caveat: str = ""
    """What this agent is unable to erase, and confirms without."""


@dataclass(frozen=True)
class PurgeRequest:
    """Asks the operator for the report of a namespace's last purge."""

    namespace: str
    begins: bool = False
    """Whether to begin a new purge first."""


@dataclass(frozen=True)
class Confirmation:
    kind: Literal["agent", "pool", "router", "operator"]
    name: str
    is_confirmed: bool
    message: str = ""


@dataclass(frozen=True)
class PurgeReport:
    namespace: str
    id: str
    time: float
    is_known: bool
    """Whether the operator knew of the namespace."""
    is_automatic: bool
    kept_adapters: int
    """How many of its Adapters keep their files, since they had not been deleted."""
    parties: tuple[Confirmation, ...]
    requires_keys: bool
    """If this is False, every request's KV is the default namespace's, whatever it calls."""
