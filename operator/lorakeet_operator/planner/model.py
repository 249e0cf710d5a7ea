"""The planner's input and records. The fields in a `Record` are the format of operator.json."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from lorakeet_core.config.secrets import Secrets
from lorakeet_core.config.settings import Settings
from lorakeet_core.errors import Failure
from lorakeet_core.names import DEFAULT_NAMESPACE
from lorakeet_core.protocol.adapter import AdapterSpec, PastRevision, Source
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.common import Overrides
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.source_uris import public_uri


@dataclass(frozen=True)
class DesiredAdapter:
    """An Adapter as its owner last wrote it."""

    spec: AdapterSpec | None
    """The spec, or None if it cannot be read. The last readable spec then stays in force."""
    problem: str = ""
    file: str = ""
    """The file that it is written in, if any. The fields below come only from Kubernetes."""
    uid: str = ""
    generation: int | None = None
    created: float | None = None


@dataclass(frozen=True)
class Origin:
    """The part of a spec whose change starts a rollout."""

    pool: str
    uri: str
    """The uri in its public form, which holds no credential."""
    version: str
    digest: str | None = None

    @classmethod
    def of(cls, pool: str, source: Source) -> "Origin":
        return cls(pool, public_uri(source.uri), source.version, source.digest)

    def has_source_of(self, other: "Origin") -> bool:
        return replace(self, pool=other.pool) == other

    def has_version_of(self, other: "Origin | PastRevision") -> bool:
        return (self.uri, self.version) == (other.uri, other.version)


def secret_name(source: Source) -> str | None:
    return source.secret_ref.name if source.secret_ref else None


@dataclass(frozen=True)
class Revision:
    """One set of an adapter's files, which an agent has checked."""

    digest: str
    origin: Origin
    """Its pool, and where its files were read."""
    own_tokenizer: str | None = None
    tokenizer_failure: Failure | None = None
    base_model: str | None = None
    tokenizer: Literal["adapter", "base"] = "base"
    """Whose tokenizer it uses. This follows the spec while that names it and can be met."""
    named_by: Origin | None = None
    """The spec's source, if that has a digest."""
    secret: str | None = None
    footprint: Footprint | None = None
    """What it takes of a device, by the agents' last reports, or None before the first."""
    sized_by: str | None = None
    """If agents have disagreed on that, the epoch of the one whose larger figure counts."""
    is_activated: bool = False
    has_no_effect: bool = False

    @property
    def requested(self) -> Origin:
        """What the spec asked for, which differs from `origin` after a rollback."""
        return self.named_by or self.origin

    def id(self, adapter: str) -> RevisionId:
        return RevisionId(adapter, self.digest)

    def matches(self, pool: str, digest: str | None) -> bool:
        return (self.origin.pool, self.digest) == (pool, digest)

    def as_past(self, time: float = 0.0) -> PastRevision:
        return PastRevision(self.digest, self.origin.uri, self.origin.version, self.secret, time)

    def tokenizer_refusal(self, spec: AdapterSpec) -> Failure | None:
        return self.tokenizer_failure if spec.tokenizer == "adapter" else None


@dataclass(frozen=True)
class Rollout:
    """The way from a changed source to a revision that takes traffic."""

    origin: Origin
    order: str
    """The id of the `ResolveRequest` that the agent named by `resolver` is sent."""
    resolver: str | None = None
    revision: Revision | None = None
    refusal: Failure | None = None
    recall: PastRevision | None = None
    """Files that the adapter has had, and is to have again with no reading of the source."""
    secret: str | None = None
    first_digest: str | None = None
    """The digest of the files that its uri and version stand for. No others may take traffic."""
    is_final: bool = False
    """Whether those files are refused. If they have no digest, the source is not read again."""

    @property
    def wanted_digest(self) -> str | None:
        known = self.revision or self.recall
        return known.digest if known else None

    @property
    def fallback_order(self) -> str:
        return f"{self.order}@uri"

    def fallback(self, source: Source) -> "Rollout | None":
        """Return a second rollout that tries the spec's uri, while a digest's files are lost."""
        is_lost = self.refusal and self.refusal.code == "RevisionLost"
        if is_lost and self.origin.digest and self.recall and self.recall.uri != self.origin.uri:
            return replace(self, order=self.fallback_order, recall=None, secret=secret_name(source))
        return None


@dataclass(frozen=True)
class Track:
    """The stable or the canary side of an adapter: what serves, and what is to replace it."""

    serving: Revision | None = None
    rollout: Rollout | None = None

    @property
    def candidate(self) -> Revision | None:
        """The revision that is being placed, to take over from the serving one."""
        return self.rollout.revision if self.rollout and not self.rollout.refusal else None

    @property
    def revisions(self) -> list[Revision]:
        return [revision for revision in (self.serving, self.candidate) if revision]

    @property
    def requested(self) -> Origin | None:
        """What the spec last asked of this track."""
        if self.rollout:
            return self.rollout.origin
        return self.serving.requested if self.serving else None


NO_TRACK = Track()


@dataclass(frozen=True)
class Placement:
    """Where an adapter is in one pool."""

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
    """Its placement in each pool. There are two only while it moves between pools."""
    file: str = ""
    uid: str = ""
    canary: Track = NO_TRACK
    canary_percent: int = 0
    history: tuple[PastRevision, ...] = ()
    is_suspended: bool = False
    """What the last readable spec said, which a new leader may know only from the status."""

    @property
    def wants_pins(self) -> bool:
        return self.spec is not None and self.spec.pinned and not self.is_suspended

    @property
    def stable(self) -> Track:
        return Track(self.serving, self.rollout)

    def with_stable(self, track: Track) -> "Record":
        if track.serving is self.serving and track.rollout is self.rollout:
            return self
        return replace(self, serving=track.serving, rollout=track.rollout)

    def placement(self, revision: Revision) -> Placement:
        return self.placements.get(revision.origin.pool, NOWHERE)

    @property
    def candidate(self) -> Revision | None:
        return self.stable.candidate if self.rollout else None

    @property
    def kept_digests(self) -> list[str]:
        """The digests whose files agents keep: any that a rollout recalls, then the history's."""
        digests = [past.digest for past in self.history]
        if not self.has_rollout:
            return digests
        recalled = [rollout.recall.digest for rollout in self.rollouts if rollout.recall]
        return list(dict.fromkeys(recalled + digests))

    @property
    def rollouts(self) -> list[Rollout]:
        return [rollout for rollout in (self.rollout, self.canary.rollout) if rollout]

    @property
    def has_rollout(self) -> bool:
        return bool(self.rollout or self.canary.rollout)

    @property
    def has_canary(self) -> bool:
        return bool(self.canary.serving or self.canary.rollout)

    @property
    def revisions(self) -> list[Revision]:
        """The serving and candidate revisions, with those of the stable track first."""
        own = [revision for revision in (self.serving, self.candidate) if revision]
        return own + self.canary.revisions if self.has_canary else own


@dataclass(frozen=True)
class Tombstone:
    """An adapter that has left the YAML files, and may return."""

    record: Record
    since: float


@dataclass(frozen=True)
class Site:
    """Where an agent runs."""

    node: str
    zone: str = ""


Agents = Mapping[str, AgentState]
"""A pool's live agents, by name."""


@dataclass(frozen=True)
class Snapshot:
    """Everything that one pass of the planner reads."""

    adapters: Mapping[str, DesiredAdapter]
    records: Mapping[str, Record]
    settings: Settings
    agents: Mapping[AgentAddress, AgentState]
    """The agents that are up."""
    sites: Mapping[str, Site] = field(default_factory=dict)
    saved_candidates: Mapping[str, tuple[str, ...]] | None = None
    """The digests of the candidates in each Adapter's stored status, or None if all are saved."""
    secrets: Secrets = field(default_factory=dict, repr=False)
    namespace: str = DEFAULT_NAMESPACE
    """The operator's own namespace."""
    demand: Mapping[str, float] = field(default_factory=dict)
    """When each adapter was last seen in a slot."""
    tombstones: Mapping[str, Tombstone] | None = None
    """Kubernetes has None here, since an Adapter leaves it only when somebody deletes it."""
    save_failure: Failure | None = None
    """Why the records cannot be saved just now. No revision takes traffic until they can."""
    installation: str = ""
    """The id by which the archive knows its owner."""
    overrides: Mapping[str, Overrides] | None = None
    """Each pool's live settings, or None until they have been read."""
    routers_behind: bool = False
    """Whether some router may have an old catalog, and so may ask for a retired revision."""
    start_failures: Mapping[str, str] = field(default_factory=dict)
    """For each pool that has an agent which cannot start, that agent's name and its cause."""
    quiet: Container[AgentAddress] = ()
    """Agents that have said nothing of adapters since the last pass, which saves comparing."""
    is_unedited: bool = False
    """Whether `adapters` and `saved_candidates` are sure to be as they were in the last pass."""
