"""Overrides in the state folder of `lorakeet up`."""

import asyncio
from pathlib import Path

from lorakeet_core.errors import Unreachable
from lorakeet_core.state_files import load_state, write_state
from lorakeet_operator.override_keeper import SavedOverrides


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
