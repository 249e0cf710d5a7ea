"""All that the tiers do to the world. A test or a simulation may stand in for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from lorakeet_node_agent.kv.files import Contents, FoundFile, Header
from lorakeet_node_agent.kv.options import DiskOptions

if TYPE_CHECKING:
    from lorakeet_node_agent.kv.host_pool import HostBlock
    from lorakeet_node_agent.kv.tasks import Task


class Slab(Protocol):
    """Host memory for some blocks, each aligned for O_DIRECT."""

    def view(self, index: int) -> memoryview: ...

    def close(self) -> None: ...


class FolderTaken(OSError):
    """Another agent is using it."""


class Disk(Protocol):
    """One agent's folder on one disk. Every call may block, or raise OSError."""

    def open(self) -> Contents: ...

    def write(self, header: Header, blocks: Sequence[memoryview], ledger: bytes | None) -> Header:
        """Returns the header with its checksums."""

    def read(self, header: Header, first: int, blocks: Sequence[memoryview]) -> int:
        """How many of the blocks, from the first on, are intact."""

    def delete(self, file: FoundFile | Header) -> None:
        """If this fails, it is tried again, and no write succeeds until it has."""

    def tidy(self, last_used: Mapping[str, float], ledger: bytes) -> None: ...

    def set_ttl(self, ttl: float) -> None: ...


class Machine(Protocol):
    model_identity: str
    block_bytes: int

    def now(self) -> float:
        """Seconds since the epoch. It never goes back."""

    def free_memory(self) -> int: ...

    def workers(self, name: str, count: int) -> Callable[["Task"], None]:
        """A way to have tasks run, in order. Each is later settled on the deciding thread."""

    def disk(self, options: DiskOptions) -> Disk: ...

    def new_slab(self, blocks: int) -> Slab: ...

    def buffer(self, blocks: int) -> Sequence["HostBlock"]:
        """The calling thread's own."""

    def copy_out(self, blocks: Sequence[int], hosts: Sequence["HostBlock"]) -> None: ...

    def copy_in(self, hosts: Sequence["HostBlock"], blocks: Sequence[int]) -> None: ...

    def copy_within(
        self, sources: Sequence["HostBlock"], targets: Sequence["HostBlock"]
    ) -> None: ...
