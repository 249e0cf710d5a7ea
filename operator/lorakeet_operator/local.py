"""The operator without Kubernetes: Adapters from YAML files, and its memory in a state folder."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lorakeet_core.adapter import MAX_URI_LENGTH
from lorakeet_core.agent_client import AgentClient
from lorakeet_core.catalog_store import LocalCatalogStore
from lorakeet_core.settings import Settings
from lorakeet_core.source_uris import public_uri
from lorakeet_core.state_files import load_state, save_state
from lorakeet_operator.folder_input import FolderInput
from lorakeet_operator.override_file import OverrideFile
from lorakeet_operator.planner.model import Record
from lorakeet_operator.reconciler import Reconciler


@dataclass(frozen=True)
class OperatorState:
    term: int = 0
    records: dict[str, Record] = field(default_factory=dict)


class LocalOperator:
    def __init__(
        self,
        settings: Settings,
        paths: Sequence[Path],
        state_dir: Path,
        client: AgentClient,
        catalogs: LocalCatalogStore,
    ) -> None:
        self._state_file = state_dir / "operator.json"
        saved = load_state(self._state_file, OperatorState) or OperatorState()
        # The clock keeps terms rising even if the state file is lost while the agents' is not.
        self._term = max(saved.term + 1, time.time_ns() // 1_000_000)
        self._input = FolderInput(paths, {name: r.file for name, r in saved.records.items()})
        overrides = OverrideFile(state_dir / "overrides.json")
        self.reconciler = Reconciler(
            settings, client, self._term, catalogs.publish, overrides, self._save
        )
        self.reconciler.restore(saved.records)

    async def run(self) -> None:
        await self.reconciler.overrides.refresh()
        await asyncio.gather(self.reconciler.run(), self._follow_files())

    async def _follow_files(self) -> None:
        # Otherwise every pin would go to whichever agent starts first.
        await self.reconciler.wait_for_agents()
        async for wishes, problems in self._input.changes():
            self.reconciler.set_secrets(self._input.secrets)
            self.reconciler.set_keys(self._input.keys)
            self.reconciler.set_wishes(wishes, problems)

    async def _save(self, records: Mapping[str, Record]) -> None:
        state = OperatorState(self._term, {name: _public(each) for name, each in records.items()})
        await asyncio.to_thread(save_state, self._state_file, state)


def _public(record: Record) -> Record:
    spec = record.spec
    if spec is None or all(public_uri(source.uri) == source.uri for source in spec.sources):
        return record
    return replace(record, spec=spec.with_uris(lambda uri: public_uri(uri)[:MAX_URI_LENGTH]))
