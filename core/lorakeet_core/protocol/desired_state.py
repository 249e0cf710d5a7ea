"""MERGED: write a docstring."""

from dataclasses import dataclass, field

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.common import FatalFiles, Overrides, SettingValue, Stamp

DEFAULT_MAX_SOURCE_BYTES = 10 * 1024**3


# Operator to agent.


@dataclass(frozen=True)
class ResolveRequest:
    """Read a source, check it, and report its digest or a refusal."""

    id: str
    uri: str
    prefixes: tuple[str, ...] | None = None
    """Where the source, its links and its redirects may lead. None is anywhere."""
    name: str = ""
    """The adapter's."""
    secret: str | None = None
    """A key of `Credentials.secrets`."""
    digest: str | None = None
    """What the files must have."""
    recall: bool = False
    """The digest is one of the adapter's own, so any copy of it will do."""
    once: bool = False
    """Only the first files that it finds will do, or the next upload would take traffic unasked."""
    # These two tell an agent what an earlier one found, so learning them starts no new read.
    first_digest: str | None = field(default=None, compare=False)
    """That of the files which this uri and version stand for."""
    is_awaited: bool = field(default=False, compare=False)
    """The files were missing or changing, so they may yet be incomplete."""
    may_be_archived: bool = False
    """The Adapter may have been restored with no status, so the digest may be in its archive."""


@dataclass(frozen=True)
class KnownRevision:
    """A revision that any agent of the pool may load on demand."""

    id: RevisionId
    uri: str
    priority: int = 0
    holders: tuple[str, ...] = ()
    """The agents that keep its files."""
    prefixes: tuple[str, ...] | None = None
    """As in `ResolveRequest`, like the next field, for when the source must be read again."""
    secret: str | None = None
    history: tuple[str, ...] = ()
    """Former revisions, newest first. The holders keep their files while there is room."""
    in_demand: bool = False
    """Every agent with free room keeps a copy."""


@dataclass(frozen=True)
class SourcePolicy:
    max_size: int = DEFAULT_MAX_SOURCE_BYTES
    s3_endpoints: tuple[str, ...] | None = None
    """Those that a tenant's Secret may name. None is any."""
    archive_uri: str | None = None
    archive_secret: str | None = None
    installation: str = ""
    """The id by which the archive knows its owner."""
    adopts_archive_of: str | None = None


@dataclass(frozen=True, repr=False)
class Credentials:
    """Those that an agent needs just now. It keeps them only in memory."""

    secrets: dict[str, dict[str, str]] = field(default_factory=dict)
    """By `namespace/name`."""
    uris: dict[str, str] = field(default_factory=dict)
    """Those that have a hidden part, by the adapter's name, a space and their public form."""


@dataclass(frozen=True)
class DesiredState:
    stamp: Stamp = field(default_factory=Stamp)
    revisions: tuple[KnownRevision, ...] = ()
    pin: tuple[RevisionId, ...] = ()
    warm: tuple[RevisionId, ...] = ()
    """Load these once, unpinned: each is about to take over a pin."""
    resolve: tuple[ResolveRequest, ...] = ()
    peers: dict[str, str] = field(default_factory=dict)
    """The URL of each other agent, those of its own pool first."""
    keep_retired: bool = False
    """A router has an old catalog, and may ask for revisions that are no longer listed."""
    released: bool = False
    """To a leaving agent: others now have its pins and files."""
    sources: SourcePolicy = SourcePolicy()
    credentials: Credentials = field(default_factory=Credentials)
    overrides: Overrides = field(default_factory=dict)
    overrides_unknown: bool = False
    """The operator has yet to read them, so the agent keeps those that it has."""
    lingering: tuple[RevisionId, ...] = ()
    """Retired revisions that replies still run on. Any agent may have to finish one of those."""
    shelved: tuple[str, ...] = ()
    """The digests of Adapters that have left and may return. Their files stay in free room."""
    fatal_files: FatalFiles = ()
    """Those that the agents of its pool report."""


@dataclass(frozen=True)
class DesiredChange:
    """For an agent that holds the state stamped `base`."""

    base: Stamp
    state: DesiredState
    """Whole, but for the revisions that are as they were."""
    dropped: tuple[RevisionId, ...] = ()


# Router to operator, and back.


@dataclass(frozen=True)
class OverrideRequest:
    """Make all of these changes, or none."""

    pool: str
    changes: dict[str, SettingValue | None]
    """None resets a setting."""


@dataclass(frozen=True)
class OverrideResponse:
    stamp: Stamp = field(default_factory=Stamp)
    """That of a catalog which shows the changes."""
    refusals: dict[str, str] = field(default_factory=dict)
    failure: Failure | None = None
