"""Machines for the KV tiers with a clock that the caller sets, and tasks that it runs."""

from collections import deque

from lorakeet_cli.simulator.fakes import PaperHardware
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_node_agent.engines.native.scheduler import Scheduler
from lorakeet_node_agent.kv.cache import Cascade
from lorakeet_node_agent.kv.options import TierOptions
from lorakeet_node_agent.kv.restore import Claim

START = 1_800_000_000.0


def device_only(blocks, step_tokens):
    return Scheduler(Cascade(blocks, TierOptions(), PaperMachine()), step_tokens)


def step(scheduler):
    """The tokens that each request got."""
    chunks = scheduler.schedule()
    for chunk in chunks:
        scheduler.commit(chunk)
        if chunk.samples:
            scheduler.extend(chunk.sequence, 0)
    return {chunk.sequence.request.id: chunk.size for chunk in chunks}


class PaperCascade:
    """The tiers' own code, serving one conversation at a time. A conversation is a list of keys."""

    def __init__(self, device_blocks, options, block_bytes=4096):
        self.machine, self.options = PaperMachine(block_bytes), options
        self.cascade = Cascade(device_blocks, options, self.machine)
        self.pass_time(0)

    def pass_time(self, seconds):
        self.machine.clock += seconds
        self.machine.finish(self.cascade)

    def serve(self, keys, prompt_blocks=None, owner=None):
        """Returns how many blocks were cached."""
        cascade, device, claim = self.cascade, self.cascade.device, Claim(keys, owner)
        while cascade.restorer.pursue(claim):
            self.pass_time(0)
        cached = device.match(keys)
        blocks = device.acquire(cached, len(keys) - len(cached))
        cascade.restorer.let_go(claim)
        cascade.stager.before_overwriting(blocks[len(cached) :])
        for index in range(len(cached), len(keys)):
            device.publish(blocks[index], keys, index)
        prompt = bytes(BLOCK_TOKENS * (len(keys) if prompt_blocks is None else prompt_blocks))
        cascade.release(keys, blocks, prompt, owner)
        cascade.work_ahead()
        self.pass_time(0)
        return len(cached)

    def evict_device(self):
        device = self.cascade.device
        self.cascade.release([], device.acquire([], device.count), [], None)
        self.pass_time(0)

    def flush(self):
        ended = []
        self.cascade.flush(lambda: ended.append(True))
        self.pass_time(0)
        assert ended


class PaperMachine(PaperHardware):
    def __init__(self, block_bytes=4096):
        super().__init__(block_bytes)
        self.clock = START
        self.read_seconds = 0
        self.queues, self.widths = {}, {}
        self.finished = deque()

    def now(self):
        return self.clock

    def workers(self, name, count):
        self.queues[name], self.widths[name] = deque(), count
        return self.queues[name].append

    def runnable(self):
        """Each task that a thread could have got to, and that waits for no other."""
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

    def finish(self, cascade, but=None):
        """Until nothing is left to do. Returns whether anything was."""
        has_worked = False
        while True:
            self.settle()
            cascade.tick()
            runnable = [pair for pair in self.runnable() if pair[0] != but]
            if not (runnable or cascade.can_go_on):
                return has_worked
            has_worked = True
            for name, task in runnable:
                self.run(name, task)
