"""What stands in for the real world: a virtual clock, requests, and tier I/O that takes time."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from lorakeet_cli.simulator.profile import Profile
from lorakeet_cli.simulator.tier_io import MODEL_IDENTITY, FakeHardware
from lorakeet_cli.traffic.traces import Request
from lorakeet_core.names import DEFAULT_NAMESPACE
from lorakeet_core.protocol.block_keys import Activation, RevisionId, root_key
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_node_agent.engines.base import EngineRequest
from lorakeet_node_agent.kv.tasks import Task

TENANT = DEFAULT_NAMESPACE
# As with a real chat, nobody is told how long the reply will be.
OPEN_ENDED = SamplingParams(2**30, stop_tokens=(-1,))
_FIRST_REPLY_TOKEN = 2**31
VOCAB_SIZE = 2**32


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def at(self, when: float, act: Callable[[], object]) -> None:
        """Schedule `act`. Events of one moment run in the order in which they were scheduled."""
        heapq.heappush(self._events, (max(when, self.now), next(self._order), act))

    def after(self, seconds: float, act: Callable[[], object]) -> None:
        self.at(self.now + seconds, act)

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        while self._events and not until():
            self.now, _, act = heapq.heappop(self._events)
            act()


@dataclass(eq=False)
class SimulatedRequest:
    number: int
    request: Request
    revision: RevisionId | None
    adapter_bytes: int
    sent_at: float
    expected_hit_tokens: int = 0
    generated: int = 0
    """This and `hit_tokens` count real tokens. `expected_hit_tokens` counts simulated ones."""
    hit_tokens: dict[str, int] = field(default_factory=dict)
    first_token_at: float = 0.0
    last_token_at: float = 0.0

    @property
    def reply_token(self) -> int:
        """Return a token that no prompt has, since a trace does not say which repeat a reply."""
        return _FIRST_REPLY_TOKEN + self.number

    def engine_request(self, trace_block_tokens: int, grain: int) -> EngineRequest:
        prompt: list[int] = []
        for block in self.request.blocks:
            prompt += [block] * (trace_block_tokens // grain)
        del prompt[-(-self.request.input_length // grain) :]
        revision = self.revision
        activation = None
        if revision and (start := self.request.invocation_start) is not None:
            activation = Activation(revision, start // grain)
        root = root_key(MODEL_IDENTITY, None if activation else revision, TENANT)
        return EngineRequest(
            str(self.number),
            prompt,
            OPEN_ENDED,
            root,
            revision=revision,
            tenant=TENANT,
            activation=activation,
        )


class TimedTierIO(FakeHardware):
    """The tiers' workers, on the virtual clock. A lane's tasks run one after the other."""

    def __init__(
        self, clock: Clock, profile: Profile, block_bytes: int, wake: Callable[[], None]
    ) -> None:
        super().__init__(block_bytes)
        self._clock = clock
        self._wake = wake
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
        lane: deque[Task] = deque()
        self._lanes.append(lane)
        # Only a step waits for copies out of the device, and it asks for them itself.
        wakes = name != "kv-copy-out"

        def submit(task: Task) -> None:
            before = (*task.after, *([lane[-1]] if lane else ()))
            start = max((self._clock.now, *(earlier.finished_at for earlier in before)))
            # A task changes no index, so it can run now to show how much it moves.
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
