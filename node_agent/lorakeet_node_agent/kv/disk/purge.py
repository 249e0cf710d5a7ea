"""Finds out when a purge has left no file on a disk."""

from lorakeet_core.protocol.purges import Purges
from lorakeet_node_agent.kv.disk.io import DiskWriter
from lorakeet_node_agent.kv.io import Disk
from lorakeet_node_agent.kv.tasks import Task
from lorakeet_node_agent.kv.tier import Context


class DiskPurger:
    """Waits for the deletions of a tier's own files, and deletes those that no tier has listed.

    Those are the files of a disk that is off or cannot be opened, and of agents that are gone.
    """

    def __init__(self, name: str, disk: Disk, writer: DiskWriter, context: Context) -> None:
        self._name = name
        self._disk = disk
        self._writer = writer
        # Reading many headers takes long, and must not hold up the writer.
        self._lane = context.new_lane(f"{name}-purge")
        self._done = Purges()
        self._running = 0
        self._error: Exception | None = None

    def advance(self, purges: Purges, *, is_listed: bool) -> str | None:
        """Begin or retry a purge whose runs have left the tier. Return why it is not over."""
        if purges == self._done:
            return None
        if not self._running:
            self._begin(purges, is_listed)
        if isinstance(self._error, OSError):
            return f"its {self._name} disk, which fails: {self._error.strerror}"
        return f"its {self._name} disk"

    def _begin(self, purges: Purges, is_listed: bool) -> None:
        def note_end(_: Task) -> None:
            self._running -= 1
            if not self._running:
                self._error = listed.error or unlisted.error
                if not self._error:
                    self._done = purges

        listed = Task(lambda _: self._disk.finish_deleting(), note_end)
        unlisted = Task(lambda _: self._disk.purge_unlisted(purges, is_listed=is_listed), note_end)
        self._running = 2
        self._writer.queue(listed)
        self._lane.submit(unlisted)
