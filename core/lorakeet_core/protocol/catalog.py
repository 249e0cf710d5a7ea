"""The catalog, in which the operator tells routers of the adapters, agents and API keys."""

from dataclasses import dataclass, field
from typing import Literal

from lorakeet_core.protocol.adapter import AdapterStatus, PastRevision
from lorakeet_core.protocol.common import Overrides, Stamp
from lorakeet_core.protocol.generate import DEFAULT_MAX_WAIT_SECONDS
from lorakeet_core.protocol.purges import Purges

Policy = Literal["lorakeet", "round-robin", "least-loaded", "consistent-hash", "longest-prefix"]


@dataclass(frozen=True)
class AgentAddress:
    name: str
    pool: str
    url: str = ""
    """The agent's URL, which is empty while it is starting."""


@dataclass(frozen=True)
class CanaryEntry:
    pool: str
    revision: str
    percent: int
    tokenizer: Literal["adapter", "base"]


@dataclass(frozen=True)
class CatalogEntry:
    """What routers know of one adapter. The revision to serve is in its `status`."""

    pool: str
    priority: int
    created: float
    status: AdapterStatus
    tokenizer: Literal["adapter", "base"] = "base"
    """Whose tokenizer the served revision uses."""
    canary: CanaryEntry | None = None
    history: tuple[PastRevision, ...] = ()
    """Sent only when there is no Adapter status to read it from, since it outweighs the rest."""
    aliases: tuple[str, ...] = ()
    """The spec's aliases, except those that an older adapter has taken."""
    shared_with: tuple[str, ...] = ()


@dataclass(frozen=True)
class ApiKey:
    tenant: str
    id: str
    """The key's place, as `secret/entry`."""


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
    """The API keys, by their hash."""
    limits: dict[str, TenantLimits] = field(default_factory=dict)
    """Each namespace's limits. Those of `*` apply to the namespaces that are not listed."""


@dataclass(frozen=True)
class Routing:
    policy: Policy = "lorakeet"
    added_work_weight: float = 1.0
    load_factor: float = 1.25
    max_imbalance: float = 2.0


@dataclass(frozen=True)
class Problem:
    """A fault in the operator's input that belongs to no single adapter."""

    where: str
    message: str


@dataclass(frozen=True)
class PoolTiers:
    configured: Overrides
    """The value of each live KV setting in the pool's settings."""
    overrides: Overrides
    """The live KV settings that have been changed from their configured value."""
    ignored: Overrides = field(default_factory=dict)
    """The saved overrides that the pool cannot take as it is configured now."""
    ignored_because: dict[str, str] = field(default_factory=dict)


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
    """The KV tier settings of each pool."""
    operator: str = ""
    """The URL of the leading operator, which made this catalog."""
    routers: dict[str, str] = field(default_factory=dict)
    """The URL of each router's admin port, by the router's name."""
    purges: Purges | None = None
    """With None, the operator cannot read them, and a router keeps those that it has."""
