"""An agent's admission, on a virtual clock."""

import itertools
from collections import Counter

import pytest

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_core.protocol.load import RequestProgress
from lorakeet_node_agent.admission.adapter_memory import AdapterMemory
from lorakeet_node_agent.admission.queue import Admission
from lorakeet_node_agent.admission.ticket import Ticket

STEP_SECONDS = 0.25
ENDLESS = 10**6
SHARED = "third/shared"


class Pool:
    """Loads and pauses take no time, and each step gives every running request a token."""

    def __init__(self, slots=8, max_seqs=32, kv_tokens=10**9, extras=None, pins=()):
        def footprint(revision):
            return Footprint.of_adapter(1, (extras or {}).get(revision.name, 0))

        memory = AdapterMemory(Footprint(slots + 100, slots, 100, slots), largest_bytes=1)
        self.admission = Admission(memory, max_seqs, 300, kv_tokens, footprint)
        self.now = 0.0
        self._pins = [RevisionId(name, name) for name in pins]
        self._known = dict.fromkeys(self._pins, 0)
        self._prompts = itertools.count()

    def start(self, tenant, adapter=None, tokens=ENDLESS, prompt=1, **options):
        name = adapter if adapter == SHARED else f"{tenant}/{adapter}"
        revision = None if adapter is None else RevisionId(name, name)
        self._known[revision] = 0
        self.admission.slots.set_policy(self._known, self._pins)
        prompt = [next(self._prompts)] * prompt if isinstance(prompt, int) else prompt
        progress = RequestProgress(len(prompt), SamplingParams(tokens, stop_tokens=(1,)))
        ticket = Ticket(revision, self.now, progress, tenant, prompt, **options)
        self.admission.enqueue(ticket)
        self._settle()
        return ticket

    def run(self, seconds):
        for _ in range(round(seconds / STEP_SECONDS)):
            self.now += STEP_SECONDS
            for ticket in list(self.admission.running):
                ticket.progress.generated += 1
                if not ticket.progress.most_tokens_left:
                    self.admission.leave(ticket, self.now)
            self._settle()

    def runs(self, ticket):
        return ticket in self.admission.running

    @property
    def places(self):
        return Counter(ticket.tenant for ticket in self.admission.running)

    def _settle(self):
        for _ in range(1000):
            moves = self.admission.advance(self.now)
            for load in moves.loads:
                self.admission.slots.loaded(load.slot, self.now)
            for ticket in moves.paused:
                self.admission.leave(ticket, self.now)
                self.admission.requeue(ticket, self.now)
            if not (moves.loads or moves.paused):
                return
        pytest.fail("loads and pauses go back and forth")
