"""The KV tiers' workers, on the virtual clock."""

from collections import deque
from collections.abc import Callable

from lorakeet_cli.simulator.clock import Clock
from lorakeet_cli.simulator.paper import PaperHardware
from lorakeet_cli.simulator.profile import Profile
from lorakeet_node_agent.kv.tasks import Task


class TimedMachine(PaperHardware):
    """A lane's threads share one bandwidth, so it takes its tasks one after the other."""

    def __init__(
        self, clock: Clock, profile: Profile, block_bytes: int, wake: Callable[[], None]
    ) -> None:
        super().__init__(block_bytes)
        self._clock, self._wake = clock, wake
        self._bandwidths = {
            "ram": profile.ram_bandwidth,
            "fast": profile.fast_bandwidth,
            "cold": profile.cold_bandwidth,
        }
        self._lanes: list[deque[Task]] = []
        self._seconds = 0.0

    def now(self) -> float:
        return self._clock.now

    def note_move(self, tier: str, blocks: int) -> None:
        self._seconds += blocks * self.block_bytes / self._bandwidths[tier]

    def workers(self, name: str, count: int) -> Callable[[Task], None]:
        self._lanes.append(lane := deque[Task]())
        # Nothing waits for these but a step, which asks for them itself.
        wakes = name != "kv-copy-out"

        def submit(task: Task) -> None:
            before = (*task.after, *([lane[-1]] if lane else ()))
            start = max((self._clock.now, *(earlier.finished_at for earlier in before)))
            # Its work touches no books, so it is run now, to learn how much it moves.
            self._seconds = 0.0
            task.run()
            task.finished_at = start + self._seconds
            lane.append(task)
            if task.is_last() and wakes:
                self._clock.at(task.finished_at, self._wake)

        return submit

    def settle(self) -> None:
        for lane in self._lanes:
            while lane and lane[0].finished_at <= self._clock.now:
                lane.popleft().settle()
