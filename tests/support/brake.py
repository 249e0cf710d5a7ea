"""Slows the agents' engines to a crawl, so that a reply lasts until a test has acted on it.

A tiny model ends even a long reply in a second or two, and a test may be kept waiting for longer.
"""

import contextlib
import os
from pathlib import Path

STARTUP = Path(__file__).with_name("startup")


class Brake:
    """Acts on the agents whose environment has `env`, for as long as `file` exists."""

    def __init__(self, file):
        self._file = file
        # The tests' own path is kept, so that agents run the code that the tests import.
        path = os.pathsep.join(filter(None, [str(STARTUP), os.getenv("PYTHONPATH")]))
        self.env = {"PYTHONPATH": path, "BRAKE_FILE": str(file)}

    @contextlib.contextmanager
    def applied(self):
        """Make each step take a tenth of a second."""
        self._file.touch()
        try:
            yield
        finally:
            self._file.unlink()
