"""The catalog: what the operator tells routers."""

from dataclasses import dataclass, field
from typing import Literal

from lorakeet_core.protocol.adapter import AdapterStatus, PastRevision
from lorakeet_core.protocol.common import Overrides, Stamp
from lorakeet_core.protocol.generate import DEFAULT_MAX_WAIT_SECONDS

Policy = Literal["lorakeet", "round-robin", "least-loaded", "consistent-hash", "longest-prefix"]


@dataclass(frozen=True)
class AgentAddress:
    name: str
    pool: str
    url: str = ""
    """Empty while the agent is starting."""


@dataclass(frozen=True)
class CanaryEntry:
    pool: str
    revision: str
    percent: int
    tokenizer: Literal["adapter", "base"]


@dataclass(frozen=True)
class CatalogEntry:
    pool: str
    priority: int
    created: float
    status: AdapterStatus
    tokenizer: Literal["adapter", "base"] = "base"
    """Whose tokenizer the served revision uses."""
    canary: CanaryEntry | None = None
    history: tuple[PastRevision, ...] = ()
    """Only where there is no Adapter status to read it from: it would outweigh all the rest."""
    aliases: tuple[str, ...] = ()
    """Those that it has won."""
    shared_with: tuple[str, ...] = ()


@dataclass(frozen=True)
class ApiKey:
    tenant: str
    id: str
    """Its Secret's name, a slash, and its entry's."""


@dataclass(frozen=True)
class TenantLimits:
    pools: tuple[str, ...] | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_requests: int | None = None
    max_wait: float = DEFAULT_MAX_WAIT_SECONDS


@dataclass(frozen=True)
class Access:
    requires_keys: bool = False
    keys: dict[str, ApiKey] = field(default_factory=dict)
    """By their hash."""
    limits: dict[str, TenantLimits] = field(default_factory=dict)
    """By namespace, and `*` for the rest."""


@dataclass(frozen=True)
class Routing:
    policy: Policy = "lorakeet"
    added_work_weight: float = 1.0
    load_factor: float = 1.25
    max_imbalance: float = 2.0


@dataclass(frozen=True)
class Problem:
    """Input that is wrong and cannot be laid at any one adapter's door."""

    where: str
    message: str


@dataclass(frozen=True)
class PoolTiers:
    configured: Overrides
    """Each live setting, as the pool's settings have it."""
    overrides: Overrides
    """Those that differ from that."""


@dataclass(frozen=True)
class Catalog:
    stamp: Stamp = field(default_factory=Stamp)
    base_models: dict[str, str] = field(default_factory=dict)
    """The pool of each served base model name."""
    agents: tuple[AgentAddress, ...] = ()
    adapters: dict[str, CatalogEntry] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()
    access: Access = field(default_factory=Access)
    routing: Routing = Routing()
    tiers: dict[str, PoolTiers] = field(default_factory=dict)
    """By pool."""
    operator: str = ""
    """The URL of the leader that made it."""
    routers: dict[str, str] = field(default_factory=dict)
    """The URL of each one's admin port, by its name."""
