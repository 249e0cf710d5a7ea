"""The faults. Those of a lane take turns, and the lanes overlap. Each waits for recovery."""

import contextlib
import functools
import random
import threading
import time

import httpx

from e2e.soak import disks
from e2e.soak.adapters import PINS, TIMEOUT_SECONDS, UNPINNED
from e2e.soak.checks import WARM_UP, is_long
from e2e.soak.history import Fault
from support.cluster import eventually

LANES = {
    # With two agents, a fault of each at once would leave a request nowhere to go.
    "agents": ["kill_agent", "pause_agent", "hang_agent", "fill_disk"],
    "routers": ["kill_router", "pause_router", "hang_router"],
    "operator": ["kill_operator", "pause_operator", "hang_operator"],
    "redis": ["kill_redis", "pause_redis", "hang_redis"],
    "files": ["corrupt_kv", "corrupt_store"],
    "adapters": ["update_adapter", "update_pinned", "delete_adapter"],
}
# There is one Redis and one leader, whose memory can be judged only if they last.
ONLY_IN_WARM_UP = {"kill_operator", "hang_operator", "kill_redis"}
# A hang outlasts the 15 s after which a silent agent or leader is given up.
PAUSE_SECONDS = (1, 4)
HANG_SECONDS = (18, 22)
# No fault begins this near the end, so that recovery adds little to the run.
LAST_SECONDS = 12

wait_until = functools.partial(eventually, seconds=TIMEOUT_SECONDS)


def kinds_for(seconds):
    kinds = [kind for lane in LANES.values() for kind in lane]
    return [kind for kind in kinds if is_long(seconds) or not kind.startswith("hang")]


class Faults:
    """Has a loop for each lane. `pause_x` and `hang_x` run `_stop_x`, and any other its method."""

    def __init__(self, release, adapters, traffic, watch, disks, history, seconds, seed):
        self._release = release
        self._adapters = adapters
        self._traffic = traffic
        self._watch = watch
        self._disks = disks
        self._history = history
        self._seconds = seconds
        self._agents = release.kubelet.pods("agent")
        self._routers = release.routers()
        (self._redis,) = release.kubelet.pods("redis")
        # Ready does not wait for a router that is paused, so nothing changes while one is.
        self._catalog_lock = threading.Lock()
        self.loops = [functools.partial(self._run, lane, seed) for lane in LANES]

    def _run(self, lane, seed, stop):
        """Inject a lane's faults in rounds. The first runs whole, however slow the machine is."""
        rng = random.Random(f"{seed} {lane}")
        history = self._history
        seconds = self._seconds
        kinds = [kind for kind in LANES[lane] if kind in kinds_for(seconds)]
        rest = min(max(seconds / 30, 2), 4 if lane == "adapters" else 15)
        is_first = True
        while True:
            for kind in rng.sample(kinds, len(kinds)):
                pause = rest * rng.uniform(0.5, 1.5)
                fault_rng = random.Random(rng.random())
                elapsed = time.monotonic() + pause - history.began
                if (not is_first and elapsed > seconds - LAST_SECONDS) or stop.wait(pause):
                    return
                last_call = WARM_UP * seconds - 3 * HANG_SECONDS[1]
                if is_first or kind not in ONLY_IN_WARM_UP or elapsed < last_call:
                    self._inject(kind, fault_rng)
            is_first = False

    def _inject(self, kind, rng):
        verb, _, target = kind.partition("_")
        if span := {"pause": PAUSE_SECONDS, "hang": HANG_SECONDS}.get(verb):
            getattr(self, f"_stop_{target}")(kind, rng, rng.uniform(*span))
        else:
            getattr(self, f"_{kind}")(kind, rng)

    @contextlib.contextmanager
    def _recording(self, kind, pod=None):
        fault = Fault(kind, time.monotonic())
        if pod:
            fault.pod = pod.name
            fault.pid = pod.process.pid
            fault.pins = self._watch.pins_on(pod)
        self._history.faults.append(fault)
        yield
        fault.ended = time.monotonic()

    def _wait_for_a_stream(self, is_wanted):
        """Wait a few seconds at most for such a stream, since a fault is worth having without."""
        with contextlib.suppress(AssertionError):
            eventually(lambda: any(map(is_wanted, list(self._traffic.streaming.values()))), 3)

    def _wait_for_restart(self, pod, killed):
        wait_until(lambda: pod.process is not killed and pod.ready)

    def wait_for_pins(self):
        """Wait until the pins are spread evenly, after which none has a reason to move."""
        since = time.monotonic()
        each = sum(PINS.values()) // len(self._agents)

        def are_spread():
            samples = [sample for sample in self._history.pins[-2:] if sample.asked > since]
            counts = [
                len(sample.pins.get(a.name) or ()) for sample in samples for a in self._agents
            ]
            return counts == [each] * 2 * len(self._agents)

        wait_until(are_spread)

    def _kill_agent(self, kind, rng):
        # The first agent and router are never killed, so that their memory can be judged.
        survivor, agent = self._agents
        self._wait_for_a_stream(lambda request: request.agent == agent.name)
        with self._recording(kind, agent):
            killed = agent.process
            agent.kill(hold_down=True)
            # Only now can no read fall between the agent's check of a file and its use.
            for path in self._disks.weight_files(agent)[::2]:
                disks.zero_the_end(path)
            wait_until(lambda: self._watch.pins_on(survivor) == PINS.keys())
            agent.is_held_down = False
            self._wait_for_restart(agent, killed)
            self.wait_for_pins()

    def _stop_agent(self, kind, rng, seconds):
        agent = rng.choice(self._agents)
        self._wait_for_a_stream(lambda request: request.agent == agent.name)
        with self._recording(kind, agent):
            _pause(agent, seconds)
            self.wait_for_pins()

    def _fill_disk(self, kind, rng):
        agent = rng.choice(self._agents)
        history = self._history
        before = history.disk_faults["no_space"]
        until = time.monotonic() + rng.uniform(2, 5)
        with self._recording(kind, agent), self._disks.full(agent) as top_up:

            def has_failed_a_write():
                top_up()
                return history.disk_faults["no_space"] > before and time.monotonic() > until

            wait_until(has_failed_a_write)

    def _kill_router(self, kind, rng):
        router = self._routers[1]
        killed = router.process
        self._wait_for_a_stream(lambda request: request.router_pid == killed.pid)
        with self._recording(kind, router):
            router.kill()
            self._wait_for_restart(router, killed)

    def _stop_router(self, kind, rng, seconds):
        router = rng.choice(self._routers)
        with self._catalog_lock, self._recording(kind, router):
            _pause(router, seconds)

    def _kill_operator(self, kind, rng):
        leader = self._release.leader()
        term = self._release.term()
        with self._recording(kind, leader):
            killed = leader.process
            leader.kill()
            self._wait_for_restart(leader, killed)
            wait_until(lambda: self._release.term() > term)

    def _stop_operator(self, kind, rng, seconds):
        leader = self._release.leader()
        with self._recording(kind, leader):
            _pause(leader, seconds)

    def _kill_redis(self, kind, rng):
        with self._recording(kind, self._redis):
            killed = self._redis.process
            self._redis.kill(hold_down=True)
            time.sleep(rng.uniform(*PAUSE_SECONDS))
            self._redis.is_held_down = False
            self._wait_for_restart(self._redis, killed)

    def _stop_redis(self, kind, rng, seconds):
        with self._recording(kind, self._redis):
            _pause(self._redis, seconds)

    def _corrupt_kv(self, kind, rng):
        """Damage KV files until an agent has read a damaged one, since most are never read."""
        history = self._history
        deadline = time.monotonic() + TIMEOUT_SECONDS
        before = history.disk_faults["damaged"]
        damages = [disks.zero_the_end] * 4 + [disks.cut_short, disks.remove]
        wait_until(lambda: history.hit_tokens["fast"] and history.hit_tokens["cold"])
        with self._recording(kind):
            while history.disk_faults["damaged"] == before:
                assert time.monotonic() < deadline, "no agent has noticed a damaged KV file"
                for path in self._disks.kv_files(rng.choice(self._agents)):
                    rng.choice(damages)(path)
                time.sleep(2)

    def _corrupt_store(self, kind, rng):
        # It is always the same agent, so that two faults cannot leave both unable to serve.
        paths = wait_until(lambda: self._disks.weight_files(self._agents[1]))
        with self._recording(kind):
            for path in rng.sample(paths, (len(paths) + 1) // 2):
                rng.choice([disks.cut_short, disks.remove])(path)

    def _update_adapter(self, kind, rng, names=UNPINNED):
        with self._catalog_lock, self._recording(kind):
            self._adapters.update(rng.choice(names), goes_back=rng.random() < 0.25)

    def _update_pinned(self, kind, rng):
        self._update_adapter(kind, rng, list(PINS))

    def _delete_adapter(self, kind, rng):
        """Delete an adapter, and bring it back under the same name with other weights."""
        name = rng.choice(UNPINNED)

        def is_unknown():
            with contextlib.suppress(httpx.TransportError):
                replies = [self._release.request(name, [2], 1, r) for r in self._release.routers()]
                return {reply.status_code for reply in replies} == {404}

        with self._catalog_lock, self._recording(kind):
            self._adapters.delete(name, is_unknown)
            time.sleep(rng.uniform(0.5, 2))
            self._adapters.update(name)


def _pause(pod, seconds):
    with pod.paused():
        time.sleep(seconds)
    wait_until(lambda: pod.ready)
