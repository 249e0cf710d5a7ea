"""The operator without Kubernetes: Adapters from YAML files, and its memory in a state folder."""

# MERGED Overrides in the state folder of `lorakeet up`.
# MERGED The operator's memory in the state folder of `lorakeet up`.

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lorakeet_core.catalog.store import LocalCatalogStore
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.config.settings import Settings
from lorakeet_core.errors import SetupError, Unreachable
from lorakeet_core.protocol.catalog import Problem
from lorakeet_core.storage.state_files import load_state, write_state
from lorakeet_operator.local.manifests import public_spec
from lorakeet_operator.local.watched_files import FolderInput
from lorakeet_operator.overrides import SavedOverrides
from lorakeet_operator.planner.model import DesiredAdapter, Record
from lorakeet_operator.reconciler import Memory, Reconciler


class OverrideFile:
    def __init__(self, path: Path) -> None:
        """Raises SetupError if the file is damaged. Only this process writes it."""
        self._path = path
        self._saved = load_state(path, SavedOverrides) or SavedOverrides()

    async def read(self) -> SavedOverrides:
        return self._saved

    async def write(self, saved: SavedOverrides) -> None:
        try:
            await asyncio.to_thread(write_state, self._path, saved)
        except OSError as error:
            raise Unreachable(f"{self._path}: {error.strerror}") from None
        self._saved = saved


@dataclass(frozen=True)
class OperatorState(Memory):
    term: int = 0
    installation: str = ""


class StateFile:
    def __init__(self, folder: Path, new_installation: str) -> None:
        """Raises SetupError. A folder that has no installation id yet is given the new one."""
        self._path = folder / "operator.json"
        saved = load_state(self._path, OperatorState)
        if saved is None and any(folder.glob("agents/*/store/v1/*")):
            raise SetupError(
                f"{self._path} is missing, so nothing says which revisions were served. Restore "
                f"it, or delete {folder / 'agents'} to read every source again"
            )
        saved = saved or OperatorState()
        self.memory = Memory(saved.records, saved.shelf, saved.requires_keys)
        """As the last run left it."""
        # The clock keeps terms rising even if the state file is lost while the agents' is not.
        self.term = max(saved.term + 1, time.time_ns() // 1_000_000)
        self.installation = saved.installation or new_installation
        if not saved.installation:
            try:
                self._write(self.memory)
            except Unreachable as error:
                raise SetupError(f"cannot use the state folder: {error}") from None

    async def save(self, memory: Memory) -> None:
        """Raises Unreachable."""
        await asyncio.to_thread(self._write, memory)

    def _write(self, memory: Memory) -> None:
        state = OperatorState(
            {name: _public(record) for name, record in memory.records.items()},
            {name: replace(s, record=_public(s.record)) for name, s in memory.shelf.items()},
            memory.requires_keys,
            self.term,
            self.installation,
        )
        try:
            write_state(self._path, state)
        except OSError as error:
            raise Unreachable(f"{self._path}: {error.strerror}") from None


def _public(record: Record) -> Record:
    spec = record.spec and public_spec(record.spec)
    return record if spec is record.spec else replace(record, spec=spec)


class LocalOperator:
    def __init__(
        self,
        settings: Settings,
        paths: Sequence[Path],
        state_dir: Path,
        new_installation: str,
        client: AgentClient,
        catalogs: LocalCatalogStore,
    ) -> None:
        state = StateFile(state_dir, new_installation)
        memory = state.memory
        shelved = {name: each.record for name, each in memory.shelf.items()}
        self.input = FolderInput(paths, memory.records, shelved)
        overrides = OverrideFile(state_dir / "overrides.json")
        self.reconciler = Reconciler(
            settings, client, state.term, catalogs.publish, overrides, state.save
        )
        self.reconciler.installation = state.installation
        self.reconciler.restore(memory)

    async def run(self) -> None:
        await self.reconciler.overrides.refresh()
        await asyncio.gather(self.reconciler.run(), self._follow_files())

    def take_input(self, wishes: dict[str, DesiredAdapter], problems: list[Problem]) -> None:
        self.reconciler.set_secrets(self.input.secrets)
        self.reconciler.set_keys(self.input.keys, may_be_more=self.input.may_hide_keys)
        self.reconciler.set_wishes(wishes, problems)

    async def _follow_files(self) -> None:
        # Otherwise every pin would go to whichever agent starts first.
        await self.reconciler.wait_for_agents()
        async for wishes, problems in self.input.changes():
            self.take_input(wishes, problems)
