"""The interface to clocks, threads, disks and memory, which tests and the simulator replace."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from lorakeet_core.protocol.purges import Purges
from lorakeet_node_agent.kv.file_format import Contents, FoundFile, Header
from lorakeet_node_agent.kv.host_pool import HostBlock, Slab
from lorakeet_node_agent.kv.options import DiskOptions
from lorakeet_node_agent.kv.tasks import Executor


class FolderTaken(OSError):
    """Another agent holds the lock of the KV folder."""


class Disk(Protocol):
    """One agent's folder on one disk. Every call may block, or raise OSError."""

    def open(self) -> Contents: ...

    def write(
        self, header: Header, blocks: Sequence[memoryview], budget_state: bytes | None
    ) -> Header:
        """Write one file, and return its header with the checksums filled in."""

    def read(self, header: Header, first: int, blocks: Sequence[memoryview]) -> int:
        """Fill the blocks, and return how many leading ones are intact."""

    def delete(self, file: FoundFile | Header) -> None:
        """Delete a file. A failed deletion is retried, and no write succeeds until it has."""

    def finish_deleting(self) -> None:
        """Try the failed deletions again."""

    def purge_unlisted(self, purges: Purges, *, is_listed: bool) -> None:
        """Delete the covered files of departed agents, and unless they are listed, our own."""

    def save_metadata(self, last_used: Mapping[str, float], budget_state: bytes) -> None: ...

    def set_ttl(self, ttl: float) -> None: ...


class BlockCopier(Protocol):
    """Allocates host memory and copies blocks. A device block is named by its number."""

    block_bytes: int
    block_tokens: int

    def new_slab(self, blocks: int) -> Slab: ...

    def copy_out(self, blocks: Sequence[int], hosts: Sequence[HostBlock]) -> None: ...

    def copy_in(self, hosts: Sequence[HostBlock], blocks: Sequence[int]) -> None: ...

    def copy_within(self, sources: Sequence[HostBlock], targets: Sequence[HostBlock]) -> None: ...


class TierIO(Executor, BlockCopier, Protocol):
    model_identity: str

    def free_memory(self) -> int: ...

    def disk(self, options: DiskOptions) -> Disk: ...

    def buffer(self, blocks: int) -> Sequence[HostBlock]:
        """Return the calling thread's own buffer for disk reads."""
