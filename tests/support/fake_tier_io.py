"""A `TierIO` whose clock the test sets and whose tasks it runs, and a KV cache on top of it."""

from collections import deque

from lorakeet_cli.simulator.tier_io import FakeHardware
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_node_agent.engines.native.prefix_cache import TieredKVCache
from lorakeet_node_agent.engines.native.prefix_restore import PrefixHold
from lorakeet_node_agent.engines.native.scheduler import Scheduler
from lorakeet_node_agent.kv.options import TierOptions

START = 1_800_000_000.0


def device_only(blocks, step_tokens):
    return Scheduler(TieredKVCache(blocks, TierOptions(), PaperTierIO()), step_tokens)


def step(scheduler):
    """Run one step, and return how many tokens each request got."""
    chunks = scheduler.schedule()
    for chunk in chunks:
        scheduler.commit(chunk)
        if chunk.samples:
            scheduler.extend(chunk.sequence, 0)
    return {chunk.sequence.request.id: chunk.size for chunk in chunks}


class PaperKVCache:
    """The tiers' own code, serving one conversation at a time. A conversation is a list of keys."""

    def __init__(self, device_blocks, options, block_bytes=4096):
        self.io = PaperTierIO(block_bytes)
        self.options = options
        self.kv_cache = TieredKVCache(device_blocks, options, self.io)
        self.pass_time(0)

    def pass_time(self, seconds):
        self.io.clock += seconds
        self.io.finish(self.kv_cache)

    def serve(self, keys, prompt_blocks=None, owner=None, activation=None, tenancy=None):
        """Serve one conversation, and return how many of its blocks were cached."""
        kv_cache = self.kv_cache
        device = self.kv_cache.device
        claim = PrefixHold(keys, owner, activation, tenancy)
        while kv_cache.restorer.start_restore(claim):
            self.pass_time(0)
        cached = device.match(keys)
        blocks = device.acquire(cached, len(keys) - len(cached))
        kv_cache.restorer.release_hold(claim)
        kv_cache.before_overwriting(blocks[len(cached) :])
        for index in range(len(cached), len(keys)):
            device.publish(blocks[index], keys, index)
        prompt = bytes(BLOCK_TOKENS * (len(keys) if prompt_blocks is None else prompt_blocks))
        kv_cache.release(keys, blocks, prompt, owner, activation, tenancy)
        kv_cache.work_ahead()
        self.pass_time(0)
        return len(cached)

    def evict_device(self):
        device = self.kv_cache.device
        self.kv_cache.release([], device.acquire([], device.count), [], None)
        self.pass_time(0)

    def flush(self):
        ended = []
        self.kv_cache.flush(lambda: ended.append(True))
        self.pass_time(0)
        assert ended


class PaperTierIO(FakeHardware):
    def __init__(self, block_bytes=4096):
        super().__init__(block_bytes)
        self.clock = START
        self.read_seconds = 0
        self.queues = {}
        self.widths = {}
        self.finished = deque()

    def now(self):
        return self.clock

    def workers(self, name, count):
        self.queues[name] = deque()
        self.widths[name] = count
        return self.queues[name].append

    def runnable(self):
        """Return each task that a thread could have got to, and that waits for no other."""
        return [
            (name, task)
            for name, queue in self.queues.items()
            for task in list(queue)[: self.widths[name]]
            if all(earlier.finished.is_set() for earlier in task.after)
        ]

    def run(self, name, task):
        self.queues[name].remove(task)
        self.clock += self.read_seconds * name.endswith("-read")
        task.run()
        self.finished.append(task)

    def settle(self):
        while self.finished:
            self.finished.popleft().settle()

    def finish(self, kv_cache, but=None):
        """Run tasks until nothing is left to do. Return whether there was anything."""
        has_worked = False
        while True:
            self.settle()
            kv_cache.tick()
            runnable = [pair for pair in self.runnable() if pair[0] != but]
            if not (runnable or kv_cache.has_pending_work):
                return has_worked
            has_worked = True
            for name, task in runnable:
                self.run(name, task)
