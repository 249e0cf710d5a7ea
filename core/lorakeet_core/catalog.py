"""The catalog: what the operator tells routers."""

from dataclasses import dataclass, field
from typing import Literal

from lorakeet_core.adapter import AdapterStatus, PastRevision
from lorakeet_core.wire import Stamp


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
    needs_own_tokenizer: bool


@dataclass(frozen=True)
class CatalogEntry:
    pool: str
    priority: int
    created: float
    status: AdapterStatus
    tokenizer: Literal["adapter", "base"] = "base"
    """Whose the served revision uses. An operator that does not say serves none with its own."""
    needs_own_tokenizer: bool = False
    """It uses its own, which was found to differ from the base's."""
    canary: CanaryEntry | None = None
    history: tuple[PastRevision, ...] = ()
    """Only where there is no Adapter status to read it from: it would outweigh all the rest."""


@dataclass(frozen=True)
class Problem:
    """Input that is wrong and cannot be laid at any one adapter's door."""

    where: str
    message: str


@dataclass(frozen=True)
class Catalog:
    stamp: Stamp = field(default_factory=Stamp)
    base_models: dict[str, str] = field(default_factory=dict)
    """The pool of each served base model name."""
    agents: tuple[AgentAddress, ...] = ()
    adapters: dict[str, CatalogEntry] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()
