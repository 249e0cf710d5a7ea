"""The operator's memory in the state folder of `lorakeet up`."""

import asyncio
import time
from dataclasses import dataclass, replace
from pathlib import Path

from lorakeet_core.adapter import MAX_URI_LENGTH, AdapterSpec
from lorakeet_core.errors import SetupError, Unreachable
from lorakeet_core.source_uris import public_uri
from lorakeet_core.state_files import load_state, write_state
from lorakeet_operator.planner.model import Record
from lorakeet_operator.reconciler import Memory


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


def public_spec(spec: AdapterSpec) -> AdapterSpec:
    """As it is saved, with no credential in a uri."""
    if all(public_uri(source.uri) == source.uri for source in spec.sources):
        return spec
    return spec.with_uris(lambda uri: public_uri(uri)[:MAX_URI_LENGTH])


def _public(record: Record) -> Record:
    spec = record.spec and public_spec(record.spec)
    return record if spec is record.spec else replace(record, spec=spec)
