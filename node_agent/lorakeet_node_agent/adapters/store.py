"""The agent's own copies of adapter files: `v1/<digest>/`, published whole and never changed."""

import asyncio
import errno
import mmap
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from xxhash import xxh3_128

from lorakeet_core.errors import AdapterRefused
from lorakeet_core.protocol.digests import (
    digest_from_hex,
    hex_of,
    is_digest,
    revision_digest,
    revision_files,
)
from lorakeet_core.quantities import format_size

LAYOUT = "v1"
_READ_BYTES = 4 * 1024**2


class Need(IntEnum):
    """Why files are wanted. Spare copies are fetched only into free room."""

    SPARE = 0
    HISTORY = 1
    SERVED = 2


@dataclass(frozen=True, eq=False)
class SpaceClaim:
    """The room that one revision or download has, or asks for."""

    size: int
    need: Need
    tenants: Collection[str]
    """Tenants that have the same files split their cost."""
    is_fixed: bool = False


@dataclass(frozen=True)
class Needs:
    """What the agent wants of its files, by digest. Any other copy is a spare one."""

    served: Sequence[str] = ()
    history: Sequence[str] = ()
    """Both `served` and `history` are in their order of eviction."""
    deleted: Set[str] = frozenset()
    """The files of deleted Adapters are evicted even before spare copies."""
    being_read: Set[str] = frozenset()
    last_copies: Set[str] = frozenset()
    """These are never evicted, since their source may have been overwritten."""
    tenants: Mapping[str, Collection[str]] = field(default_factory=dict)


@dataclass(eq=False)
class Draft:
    """A folder for files on their way in."""

    folder: Path
    need: Need
    tenant: str
    take_room: Callable[["Draft", int], None]
    reserved: int = 0
    is_revoked: bool = False
    task: asyncio.Task[object] | None = field(default_factory=asyncio.current_task)

    def reserve(self, size: int) -> None:
        """Take room for `size` bytes in all, or raise AdapterRefused."""
        if size > self.reserved:
            self.take_room(self, size)
            self.reserved = size

    def revoke(self) -> None:
        """Cancel the copying, since its room has gone to another tenant."""
        self.is_revoked = True
        self.reserved = 0
        shutil.rmtree(self.folder, ignore_errors=True)
        if self.task:
            self.task.cancel()


@dataclass(eq=False)
class RevisionStore:
    root: Path
    limit: int
    needs: Callable[[], Needs] = Needs
    on_change: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self._evicted: set[str] = set()
        self._drafts: list[Draft] = []
        # The tenant that fetched a revision pays for it until the desired state names its owner.
        self._fetched_by: dict[str, str] = {}
        self._checksums: dict[str, list[tuple[str, bytes]]] = {}
        self._revisions = self.root / LAYOUT
        self._incoming = self.root / "incoming"
        shutil.rmtree(self._incoming, ignore_errors=True)
        for folder in (self._revisions, self._incoming):
            folder.mkdir(parents=True, exist_ok=True)
        # The least recently used revision is first.
        self._sizes = {
            digest: folder_size(folder)
            for folder in self._revisions.iterdir()
            if is_digest(digest := digest_from_hex(folder.name))
        }
        self.bytes = sum(self._sizes.values())

    def __contains__(self, digest: str) -> bool:
        return digest in self._sizes

    def digests(self) -> list[str]:
        return list(self._sizes)

    def path(self, digest: str) -> Path:
        if not is_digest(digest):
            raise AdapterRefused("InvalidDigest", "a revision's digest is malformed")
        return self._revisions / hex_of(digest)

    def touch(self, digest: str) -> None:
        if digest in self._sizes:
            self._sizes[digest] = self._sizes.pop(digest)

    async def verify(self, digest: str) -> bool:
        """Say whether a sound copy is here, and remove a damaged one."""
        if digest not in self:
            return False
        folder = self.path(digest)
        with suppress(OSError):
            # Only a disk's faults can change a copy, and a checksum finds those at far less cost.
            checksum = await asyncio.to_thread(_checksum, folder)
            if checksum == self._checksums.get(digest):
                return True
            if await asyncio.to_thread(revision_digest, folder) == digest:
                if digest in self:
                    self._checksums[digest] = checksum
                return True
        self.remove(digest)
        return False

    @contextmanager
    def draft(self, need: Need, tenant: str = "") -> Iterator[Draft]:
        """Yield an empty folder, which is erased afterwards unless it has been published."""
        with _full_disk_refused():
            folder = Path(tempfile.mkdtemp(dir=self._incoming))
            draft = Draft(folder, need, tenant, self._make_room)
            self._drafts.append(draft)
            try:
                yield draft
            except asyncio.CancelledError:
                if draft.is_revoked and draft.task and not draft.task.uncancel():
                    raise self._full("another tenant needed the room of its files") from None
                raise
            finally:
                self._drafts.remove(draft)
                shutil.rmtree(folder, ignore_errors=True)

    def publish(self, draft: Draft, digest: str) -> None:
        if digest not in self:
            draft.folder.rename(self.path(digest))
            self._fetched_by[digest] = draft.tenant
            self._sizes[digest] = folder_size(self.path(digest))
            self.bytes += self._sizes[digest]
            self.on_change()

    def remove(self, digest: str) -> None:
        shutil.rmtree(self.path(digest), ignore_errors=True)
        if digest in self:
            self.bytes -= self._sizes.pop(digest)
            self._fetched_by.pop(digest, None)
            self._checksums.pop(digest, None)
            self.on_change()

    def take_evicted(self) -> set[str]:
        """Return the digests that have been evicted since the last call."""
        evicted = self._evicted
        self._evicted = set()
        return evicted

    def _make_room(self, draft: Draft, size: int) -> None:
        others = [other for other in self._drafts if other is not draft and other.reserved]
        if self.bytes + sum(other.reserved for other in others) + size <= self.limit:
            return
        # A download goes before a copy that is needed as much, since nothing is lost with it.
        drafts = {SpaceClaim(other.reserved, other.need, [other.tenant]): other for other in others}
        stored = self._claims()
        wanted = SpaceClaim(size, draft.need, [draft.tenant])
        if (victims := make_room([*drafts, *stored], wanted, self.limit)) is None:
            raise self._full(f"its {format_size(size)} do not fit")
        for victim in victims:
            if victim in drafts:
                drafts[victim].revoke()
            else:
                self._evicted.add(stored[victim])
                self.remove(stored[victim])

    def _claims(self) -> dict[SpaceClaim, str]:
        needs = self.needs()
        wanted = dict.fromkeys(needs.history, Need.HISTORY)
        for digest in needs.served:
            wanted.pop(digest, None)
            wanted[digest] = Need.SERVED
        spare = sorted(self._sizes, key=lambda digest: digest not in needs.deleted)
        in_order = {digest: Need.SPARE for digest in spare if digest not in wanted} | wanted
        claims = {}
        for digest, need in in_order.items():
            if digest in self:
                tenants = needs.tenants.get(digest) or [self._fetched_by.get(digest, "")]
                is_fixed = digest in needs.being_read or digest in needs.last_copies
                claims[SpaceClaim(self._sizes[digest], need, tenants, is_fixed)] = digest
        return claims

    def _full(self, cause: str) -> AdapterRefused:
        return AdapterRefused(
            "StoreFull",
            f"{cause} in the agent's store (adapters.diskSize is {format_size(self.limit)}), "
            "where its namespace would have more than its share or displace a revision's last copy",
        )


def make_room(
    held: Sequence[SpaceClaim], wanted: SpaceClaim, limit: int
) -> list[SpaceClaim] | None:
    """Return the claims to evict, or None if `wanted` cannot fit. Of equals, the earlier goes."""
    lacking = sum(claim.size for claim in held) + wanted.size - limit
    movable = [] if wanted.need == Need.SPARE else [c for c in held if not c.is_fixed]
    movable.sort(key=lambda claim: claim.need)
    demands: dict[str, float] = defaultdict(float)
    for claim in (*held, wanted):
        _charge(demands, claim, 1)
    victims = []
    while lacking > 0:
        if (victim := _next_victim(movable, wanted, demands, limit)) is None:
            return None
        movable.remove(victim)
        victims.append(victim)
        _charge(demands, victim, -1)
        lacking -= victim.size
    return victims


def _next_victim(
    movable: Sequence[SpaceClaim], wanted: SpaceClaim, demands: dict[str, float], limit: int
) -> SpaceClaim | None:
    if not movable:
        return None
    if movable[0].need == Need.SPARE:
        return movable[0]
    share = _fair_share(demands.values(), limit)

    def is_over(claim: SpaceClaim) -> bool:
        return all(demands[tenant] > share for tenant in claim.tenants)

    # Files displace their equals only on behalf of a tenant that stays within its share.
    highest = wanted.need - 1 if is_over(wanted) else wanted.need
    return next((claim for claim in movable if claim.need <= highest and is_over(claim)), None)


def _charge(demands: dict[str, float], claim: SpaceClaim, sign: int) -> None:
    """Add a claim to its tenants' demands. Spare copies are free, as they are the first to go."""
    if claim.need > Need.SPARE:
        for tenant in claim.tenants:
            demands[tenant] += sign * claim.size / len(claim.tenants)


def _fair_share(demands: Iterable[float], limit: float) -> float:
    """Return an equal part of what is left by the tenants that need less than that."""
    larger = sorted(demands, reverse=True)
    while len(larger) > 1 and larger[-1] * len(larger) <= limit:
        limit -= larger.pop()
    return limit / len(larger)


@contextmanager
def _full_disk_refused() -> Iterator[None]:
    """Report a full disk as StoreFull, since the copying code blames its source or peer."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause:
            if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
                message = f"the disk of the agent's store is full ({cause.strerror})"
                raise AdapterRefused("StoreFull", message) from None
            cause = cause.__context__
        raise


def _checksum(folder: Path) -> list[tuple[str, bytes]]:
    # Unlike a bytearray, a mapping takes only the pages that are used, and no thread keeps them.
    buffer = memoryview(mmap.mmap(-1, _READ_BYTES, mmap.MAP_PRIVATE))
    checksums = []
    for name, path in revision_files(folder).items():
        checksum = xxh3_128()
        with path.open("rb", buffering=0) as file:
            while size := file.readinto(buffer):
                checksum.update(buffer[:size])
        checksums.append((name, checksum.digest()))
    return checksums


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in revision_files(folder).values())
