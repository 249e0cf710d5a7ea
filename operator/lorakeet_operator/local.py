"""The operator without Kubernetes: Adapters from YAML files, and its memory in a state folder."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from lorakeet_core.agent_client import AgentClient
from lorakeet_core.catalog import Problem
from lorakeet_core.catalog_store import LocalCatalogStore
from lorakeet_core.settings import Settings
from lorakeet_operator.folder_input import FolderInput
from lorakeet_operator.override_file import OverrideFile
from lorakeet_operator.planner.model import Wish
from lorakeet_operator.reconciler import Reconciler
from lorakeet_operator.state_file import StateFile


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

    def take_input(self, wishes: dict[str, Wish], problems: list[Problem]) -> None:
        self.reconciler.set_secrets(self.input.secrets)
        self.reconciler.set_keys(self.input.keys, may_be_more=self.input.may_hide_keys)
        self.reconciler.set_wishes(wishes, problems)

    async def _follow_files(self) -> None:
        # Otherwise every pin would go to whichever agent starts first.
        await self.reconciler.wait_for_agents()
        async for wishes, problems in self.input.changes():
            self.take_input(wishes, problems)
