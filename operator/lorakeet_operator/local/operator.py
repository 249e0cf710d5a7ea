"""The operator of `lorakeet up`, which follows YAML files and saves its state in a folder."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Generic, TypeVar

from lorakeet_core.catalog.store import LocalCatalogStore
from lorakeet_core.client.agent import AgentClient
from lorakeet_core.config.settings import Settings
from lorakeet_core.errors import SetupError, Unreachable
from lorakeet_core.storage.state_files import load_state, write_state
from lorakeet_operator.local.manifests import public_spec
from lorakeet_operator.local.plain_folders import PlainFolderOptions
from lorakeet_operator.local.watched_files import FolderContents, FolderInput
from lorakeet_operator.overrides import SavedOverrides
from lorakeet_operator.planner.model import Record
from lorakeet_operator.purges import SavedPurges
from lorakeet_operator.reconciler import OperatorState, Reconciler

T = TypeVar("T")


class LocalOperator:
    """Feeds a reconciler from YAML files. It raises SetupError if the state folder is unusable."""

    def __init__(
        self,
        settings: Settings,
        paths: Sequence[Path],
        state_dir: Path,
        new_installation: str,
        client: AgentClient,
        catalogs: LocalCatalogStore,
    ) -> None:
        self._state_file = state_dir / "operator.json"
        state = _begin_term(self._state_file, new_installation)
        options = PlainFolderOptions.of(settings)
        self.folder = FolderInput(paths, state.records, state.shelf, options)
        overrides = StateFile(state_dir / "overrides.json", SavedOverrides)
        purges = StateFile(state_dir / "purges.json", SavedPurges)
        self.reconciler = Reconciler(
            settings, client, state.term, catalogs.publish, overrides, self._save, purges=purges
        )
        self.reconciler.restore(state)

    async def run(self) -> None:
        await self.reconciler.overrides.refresh()
        await self.reconciler.purges.refresh()
        await asyncio.gather(self.reconciler.run(), self._follow_files())

    def set_inputs(self, contents: FolderContents) -> None:
        inputs = self.reconciler.inputs
        inputs.adapters = contents.adapters
        inputs.secrets = contents.secrets
        inputs.keys = contents.keys
        inputs.may_hide_keys = contents.may_hide_keys
        inputs.problems = contents.problems
        inputs.has_synced = True
        self.reconciler.enqueue()

    async def _follow_files(self) -> None:
        # Without this wait, every pin would go to whichever agent starts first.
        await self.reconciler.wait_for_all_agents()
        async for contents in self.folder.changes():
            self.set_inputs(contents)

    async def _save(self, state: OperatorState) -> None:
        await asyncio.to_thread(_write_operator_state, self._state_file, state)


class StateFile(Generic[T]):
    """Stores state in a file that only this process writes. A damaged one raises SetupError."""

    def __init__(self, path: Path, kind: type[T]) -> None:
        self._path = path
        self._saved = load_state(path, kind) or kind()

    async def read(self) -> T:
        return self._saved

    async def write(self, saved: T) -> None:
        await asyncio.to_thread(_write, self._path, saved)
        self._saved = saved


def _begin_term(path: Path, new_installation: str) -> OperatorState:
    """Return the last run's state, with a higher term and an installation id."""
    state = load_state(path, OperatorState)
    if state is None and any(path.parent.glob("agents/*/store/v1/*")):
        raise SetupError(
            f"{path} is missing, so nothing says which revisions were served. Restore "
            f"it, or delete {path.parent / 'agents'} to read every source again"
        )
    state = state or OperatorState()
    # The clock keeps terms rising even if the state file is lost while the agents' is not.
    state = replace(state, term=max(state.term + 1, time.time_ns() // 1_000_000))
    if not state.installation:
        state = replace(state, installation=new_installation)
        try:
            _write_operator_state(path, state)
        except Unreachable as error:
            raise SetupError(f"cannot use the state folder: {error}") from None
    return state


def _write_operator_state(path: Path, state: OperatorState) -> None:
    records = {name: _without_credentials(record) for name, record in state.records.items()}
    shelf = {n: replace(t, record=_without_credentials(t.record)) for n, t in state.shelf.items()}
    _write(path, replace(state, records=records, shelf=shelf))


def _without_credentials(record: Record) -> Record:
    spec = public_spec(record.spec) if record.spec else None
    return record if spec is record.spec else replace(record, spec=spec)


def _write(path: Path, state: object) -> None:
    try:
        write_state(path, state)
    except OSError as error:
        raise Unreachable(f"{path}: {error.strerror}") from None
