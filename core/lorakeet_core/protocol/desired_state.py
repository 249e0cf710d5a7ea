"""The desired state that the operator sends each agent, and routers' requests for overrides."""

from dataclasses import dataclass, field

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.common import FatalFiles, Overrides, SettingValue, Stamp
from lorakeet_core.protocol.purges import Purges

DEFAULT_MAX_SOURCE_BYTES = 10 * 1024**3


@dataclass(frozen=True)
class ResolveRequest:
    """Asks an agent to read a source, check it, and report its digest or a refusal."""

    id: str
    uri: str
    prefixes: tuple[str, ...] | None = None
    """Where the source, its links and its redirects may lead. None allows any place."""
    name: str = ""
    """The adapter's `namespace/name`."""
    secret: str | None = None
    """The key of the source's Secret in `Credentials.secrets`."""
    digest: str | None = None
    """The digest that the files must have."""
    recall: bool = False
    """Whether the digest is one that the adapter has had before, so that any copy will do."""
    once: bool = False
    """Whether only the first files found will do, so that a later upload takes no traffic."""
    # These two pass on what an earlier agent found. A change in them must not start a new read.
    first_digest: str | None = field(default=None, compare=False)
    """The digest of the files that were first found for this uri and version."""
    is_awaited: bool = field(default=False, compare=False)
    """Whether the files were missing or changing, so that they may still be incomplete."""
    may_be_archived: bool = False
    """Whether to look in the archive, since the Adapter may have been restored with no status."""


@dataclass(frozen=True)
class KnownRevision:
    """A revision that any agent of the pool may load on demand."""

    id: RevisionId
    uri: str
    priority: int = 0
    holders: tuple[str, ...] = ()
    """The agents that keep its files."""
    prefixes: tuple[str, ...] | None = None
    """This and `secret` are as in `ResolveRequest`, for when the source must be read again."""
    secret: str | None = None
    history: tuple[str, ...] = ()
    """The digests of former revisions, newest first. The holders keep them while there is room."""
    in_demand: bool = False
    """Whether the adapter is in such demand that every agent with free room keeps a copy."""


@dataclass(frozen=True)
class SourcePolicy:
    max_size: int = DEFAULT_MAX_SOURCE_BYTES
    s3_endpoints: tuple[str, ...] | None = None
    """The S3 servers that a tenant's Secret may name. None allows any."""
    archive_uri: str | None = None
    archive_secret: str | None = None
    installation: str = ""
    """The id by which the archive knows its owner."""
    adopts_archive_of: str | None = None


@dataclass(frozen=True, repr=False)
class Credentials:
    """The credentials that an agent needs just now. It keeps them only in memory."""

    secrets: dict[str, dict[str, str]] = field(default_factory=dict)
    """The entries of each Secret, by its `namespace/name`."""
    uris: dict[str, str] = field(default_factory=dict)
    """The whole form of each uri that has a hidden part, by "<adapter name> <public uri>"."""


@dataclass(frozen=True)
class DesiredState:
    """All that one agent should store, load, pin and resolve."""

    stamp: Stamp = field(default_factory=Stamp)
    revisions: tuple[KnownRevision, ...] = ()
    pin: tuple[RevisionId, ...] = ()
    warm: tuple[RevisionId, ...] = ()
    """The revisions to load once, unpinned, before they take traffic."""
    resolve: tuple[ResolveRequest, ...] = ()
    peers: dict[str, str] = field(default_factory=dict)
    """The URL of each other agent, those of its own pool first."""
    keep_retired: bool = False
    """Whether a router has an old catalog, and may ask for revisions that are no longer listed."""
    released: bool = False
    """Tells a leaving agent that it may stop, since others now have its pins and files."""
    sources: SourcePolicy = SourcePolicy()
    credentials: Credentials = field(default_factory=Credentials)
    overrides: Overrides = field(default_factory=dict)
    overrides_unknown: bool = False
    """Whether the operator has yet to read the overrides. If so, the agent keeps those it has."""
    lingering: tuple[RevisionId, ...] = ()
    """Retired revisions that replies still run on. Any agent may have to finish such a reply."""
    shelved: tuple[str, ...] = ()
    """The digests of deleted Adapters that may come back. Their files stay while there is room."""
    fatal_files: FatalFiles = ()
    """The files that any agent of the pool has reported as fatal."""
    trials: tuple[RevisionId, ...] = ()
    """Those in `warm` that will take over no pin. Each gives its slot back once it has loaded."""
    unrecorded: tuple[str, ...] = ()
    """The ids of answered requests that no status records yet. A next leader needs the answers."""
    purges: Purges | None = None
    """With None, the operator cannot read them, and the agent keeps those that it has."""


@dataclass(frozen=True)
class DesiredChange:
    """Updates an agent that already has the desired state stamped `base`."""

    base: Stamp
    state: DesiredState
    """The new state, whose `revisions` has only those that are new or changed."""
    dropped: tuple[RevisionId, ...] = ()


@dataclass(frozen=True)
class OverrideRequest:
    """Asks the operator to make all of these changes to a pool's live settings, or none."""

    pool: str
    changes: dict[str, SettingValue | None]
    """The new value of each setting, or None to reset it."""


@dataclass(frozen=True)
class OverrideResponse:
    stamp: Stamp = field(default_factory=Stamp)
    """The stamp of a catalog that shows the changes."""
    refusals: dict[str, str] = field(default_factory=dict)
    failure: Failure | None = None
