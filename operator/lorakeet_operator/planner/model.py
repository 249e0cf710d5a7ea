"""What the planner reads and remembers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from lorakeet_core.adapter import AdapterSpec
from lorakeet_core.agent_state import AgentState
from lorakeet_core.block_keys import RevisionId
from lorakeet_core.catalog import AgentAddress
from lorakeet_core.errors import Failure
from lorakeet_core.settings import Settings


@dataclass(frozen=True)
class Wish:
    """An Adapter as its owner last wrote it."""

    spec: AdapterSpec | None
    """None if what they wrote cannot be read: the last readable spec then stays in force."""
    problem: str = ""
    file: str = ""
    """The file that it is written in, if any. The fields below come only from Kubernetes."""
    uid: str = ""
    generation: int | None = None
    created: float | None = None


@dataclass(frozen=True)
class Origin:
    """The part of a spec whose change makes a new revision."""

    pool: str
    uri: str
    version: str

    @classmethod
    def of(cls, spec: AdapterSpec) -> "Origin":
        return cls(spec.pool, spec.source.uri, spec.source.version)


@dataclass(frozen=True)
class Revision:
    digest: str
    origin: Origin
    own_tokenizer: str | None = None
    tokenizer_failure: Failure | None = None
    base_model: str | None = None
    tokenizer: Literal["adapter", "base"] = "base"
    """The spec's, for as long as that names this revision and can be met."""


@dataclass(frozen=True)
class Rollout:
    """The way from a changed source to a revision that takes traffic."""

    origin: Origin
    order: str
    resolver: str | None = None
    revision: Revision | None = None
    refusal: Failure | None = None


@dataclass(frozen=True)
class Placement:
    holders: tuple[str, ...] = ()
    """The agents that keep the files. Those with a pin are among them."""
    pins: tuple[str, ...] = ()
    shortfall: Failure | None = None
    """Why there are fewer pins than the spec asks for."""
    outranked_by: str | None = None
    leaving: tuple[str, ...] = ()
    """Former holders. They keep the files, and any pin, until the present ones have them."""

    @property
    def agents(self) -> tuple[str, ...]:
        return self.holders + self.leaving


NOWHERE = Placement()


@dataclass(frozen=True)
class Record:
    """What the operator remembers of an adapter."""

    created: float
    spec: AdapterSpec | None = None
    generation: int = 0
    ready_generation: int = 0
    """The last generation that was Ready."""
    serving: Revision | None = None
    rollout: Rollout | None = None
    placements: dict[str, Placement] = field(default_factory=dict)
    """By pool. There are two only while an adapter moves between pools."""
    file: str = ""
    uid: str = ""

    def placement(self, revision: Revision) -> Placement:
        return self.placements.get(revision.origin.pool, NOWHERE)

    @property
    def candidate(self) -> Revision | None:
        """The revision that is being placed, to take over from the serving one."""
        return self.rollout.revision if self.rollout and not self.rollout.refusal else None

    @property
    def revisions(self) -> list[Revision]:
        return [revision for revision in (self.serving, self.candidate) if revision]


@dataclass(frozen=True)
class Site:
    """Where an agent runs."""

    node: str
    zone: str = ""


@dataclass(frozen=True)
class Snapshot:
    wishes: Mapping[str, Wish]
    records: Mapping[str, Record]
    settings: Settings
    agents: Mapping[AgentAddress, AgentState]
    """Those that are up."""
    sites: Mapping[str, Site] = field(default_factory=dict)
    saved_candidates: Mapping[str, str] | None = None
    """The digest of each candidate that a next operator would know of. None if it knows all."""


Agents = Mapping[str, AgentState]
"""A pool's live agents, by name."""


def revision_id(name: str, revision: Revision) -> RevisionId:
    return RevisionId(name, revision.digest)
