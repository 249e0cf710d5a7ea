"""Memory and disks for the KV tiers that hold no data. Every block that is asked for is intact."""

from collections.abc import Callable, Mapping, Sequence

from lorakeet_node_agent.kv.files import Contents, FoundFile, Header
from lorakeet_node_agent.kv.host_pool import HostBlock
from lorakeet_node_agent.kv.options import DiskOptions

_NO_DATA = memoryview(b"")


class PaperSlab:
    def view(self, index: int) -> memoryview:
        return _NO_DATA

    def close(self) -> None:
        """It has nothing to give back."""


class PaperDisk:
    def __init__(self, on_move: Callable[[int], None]) -> None:
        self._on_move = on_move

    def open(self) -> Contents:
        return Contents()

    def write(self, header: Header, blocks: Sequence[memoryview], ledger: bytes | None) -> Header:
        self._on_move(len(blocks))
        return header

    def read(self, header: Header, first: int, blocks: Sequence[memoryview]) -> int:
        self._on_move(len(blocks))
        return len(blocks)

    def delete(self, file: FoundFile | Header) -> None:
        """It has no files, and nor have the next two."""

    def tidy(self, last_used: Mapping[str, float], ledger: bytes) -> None: ...

    def set_ttl(self, ttl: float) -> None: ...


class PaperHardware:
    """All of a `Machine` but its clock and its workers."""

    model_identity = "model"

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes, self.free = block_bytes, 2**62

    def note_move(self, tier: str, blocks: int) -> None:
        """Blocks have gone to or from a tier."""

    def free_memory(self) -> int:
        return self.free

    def disk(self, options: DiskOptions) -> PaperDisk:
        return PaperDisk(lambda blocks: self.note_move(options.name, blocks))

    def new_slab(self, blocks: int) -> PaperSlab:
        return PaperSlab()

    def buffer(self, blocks: int) -> Sequence[HostBlock]:
        slab = self.new_slab(blocks)
        return [HostBlock(slab, index) for index in range(blocks)]

    def copy_out(self, blocks: Sequence[int], hosts: Sequence[HostBlock]) -> None:
        self.note_move("ram", len(blocks))

    def copy_in(self, hosts: Sequence[HostBlock], blocks: Sequence[int]) -> None:
        self.note_move("ram", len(blocks))

    def copy_within(self, sources: Sequence[HostBlock], targets: Sequence[HostBlock]) -> None:
        self.note_move("ram", len(sources))
