"""Memory and disks for the KV tiers that hold no data. The GPU tests use them, without pydantic."""

from collections.abc import Callable, Mapping, Sequence

from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_core.protocol.purges import Purges
from lorakeet_node_agent.kv.file_format import Contents, FoundFile, Header
from lorakeet_node_agent.kv.host_pool import HostBlock
from lorakeet_node_agent.kv.options import DiskOptions

MODEL_IDENTITY = "model"

_NO_DATA = memoryview(b"")


class FakeSlab:
    def view(self, index: int) -> memoryview:
        return _NO_DATA

    def close(self) -> None:
        """Do nothing, since the slab has no memory."""


class FakeDisk:
    def __init__(self, on_move: Callable[[int], None]) -> None:
        self._on_move = on_move

    def open(self) -> Contents:
        return Contents()

    def write(
        self, header: Header, blocks: Sequence[memoryview], budget_state: bytes | None
    ) -> Header:
        self._on_move(len(blocks))
        return header

    def read(self, header: Header, first: int, blocks: Sequence[memoryview]) -> int:
        self._on_move(len(blocks))
        return len(blocks)

    def delete(self, file: FoundFile | Header) -> None:
        """Do nothing, since the disk has no files."""

    def finish_deleting(self) -> None: ...

    def purge_unlisted(self, purges: Purges, *, is_listed: bool) -> None: ...

    def save_metadata(self, last_used: Mapping[str, float], budget_state: bytes) -> None: ...

    def set_ttl(self, ttl: float) -> None: ...


class FakeHardware:
    """All of a `TierIO` but its clock and workers. Every block that is asked for is intact."""

    model_identity = "model"
    block_tokens = BLOCK_TOKENS

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes = block_bytes
        self.free = 2**62

    def note_move(self, tier: str, blocks: int) -> None:
        """Record that blocks have gone to or from a tier."""

    def free_memory(self) -> int:
        return self.free

    def disk(self, options: DiskOptions) -> FakeDisk:
        return FakeDisk(lambda blocks: self.note_move(options.name, blocks))

    def new_slab(self, blocks: int) -> FakeSlab:
        return FakeSlab()

    def buffer(self, blocks: int) -> Sequence[HostBlock]:
        slab = self.new_slab(blocks)
        return [HostBlock(slab, index) for index in range(blocks)]

    def copy_out(self, blocks: Sequence[int], hosts: Sequence[HostBlock]) -> None:
        self.note_move("ram", len(blocks))

    def copy_in(self, hosts: Sequence[HostBlock], blocks: Sequence[int]) -> None:
        self.note_move("ram", len(blocks))

    def copy_within(self, sources: Sequence[HostBlock], targets: Sequence[HostBlock]) -> None:
        self.note_move("ram", len(sources))
