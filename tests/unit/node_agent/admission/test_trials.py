"""Many new revisions are tried in one slot, beside pins and requests."""

from collections import Counter

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_core.protocol.load import RequestProgress
from lorakeet_node_agent.admission.adapter_memory import AdapterMemory
from lorakeet_node_agent.admission.queue import Admission
from lorakeet_node_agent.admission.ticket import Ticket

TICK = 0.25
NEW = [RevisionId(f"new/{number}", str(number)) for number in range(200)]
PIN, *BUSY = (RevisionId(f"busy/{name}", name) for name in ("pin", *"abc"))


class Agent:
    """It has four slots, and one pin. A load takes one tick."""

    def __init__(self):
        self.admission = Admission(AdapterMemory.of_slots(4), 3, idle_after=300)
        self.admission.slots.set_policy(dict.fromkeys((PIN, *BUSY, *NEW), 0), [PIN])
        self.now = 0.0
        self.loads = Counter()
        self.tried = []
        self.refused = set()
        self._loading = []

    def submit(self, revision, **fields):
        ticket = Ticket(revision, self.now, RequestProgress(1, SamplingParams(10)), **fields)
        self.admission.enqueue(ticket)
        return ticket

    def tick(self):
        self.now += TICK
        for load in self._loading:
            if load.revision in self.refused:
                self.admission.load_failed(load.slot)
            else:
                self.admission.slots.loaded(load.slot, self.now)
        moves = self.admission.advance(self.now)
        assert not moves.paused and PIN not in moves.unloads.values()
        self._loading = moves.loads
        self.loads.update(load.revision for load in moves.loads)
        self.tried += [ticket.revision for ticket, _ in moves.admitted if ticket.is_trial]

    def fill_slots(self):
        tickets = [self.submit(revision, tenant="busy") for revision in BUSY]
        self.tick()
        self.tick()
        assert list(self.admission.running) == tickets
        return tickets


def test_with_no_requests_they_take_no_rest_and_evict_one_adapter_in_all():
    agent = Agent()
    for ticket in agent.fill_slots():
        agent.admission.leave(ticket, agent.now)
    agent.now += 60
    for revision in NEW:
        agent.submit(revision, is_trial=True)
    for _ in range(len(NEW) + 1):
        agent.tick()
        assert not any(map(agent.admission.slots.is_resident, NEW))
    assert agent.tried == NEW
    assert agent.admission.slots.evictions == 1


def test_beside_requests_that_fill_every_slot_they_take_a_small_part_of_the_time():
    agent = Agent()
    requests = agent.fill_slots()
    for revision in NEW:
        agent.submit(revision, is_trial=True)
    replies = 0
    while agent.tried != NEW:
        assert agent.now < 5 * len(NEW) * TICK
        for index, ticket in enumerate(requests):
            if agent.now - ticket.admitted_at >= 1:
                agent.admission.leave(ticket, agent.now)
                requests[index] = agent.submit(ticket.revision, tenant="busy")
                replies += 1
        agent.tick()
    without_trials = len(BUSY) * agent.now / (1 + TICK)
    assert replies >= 0.85 * without_trials
    assert sum(agent.loads[revision] for revision in BUSY) < 0.6 * len(NEW)


def test_a_trial_pauses_no_reply_however_long_it_waits():
    agent = Agent()
    requests = agent.fill_slots()
    agent.submit(NEW[0], is_trial=True)
    while agent.now < 60:
        agent.tick()
    assert not agent.tried
    agent.admission.leave(requests[0], agent.now)
    agent.submit(PIN, tenant="busy")  # The batch is full again, but a trial needs no place in it.
    agent.tick()
    agent.tick()
    assert agent.tried == NEW[:1]


def test_trials_that_fail_or_are_called_off_hold_up_no_other():
    agent = Agent()
    agent.refused = {NEW[1]}
    tickets = [agent.submit(revision, is_trial=True) for revision in NEW[:4]]
    agent.tick()
    for ticket in (tickets[0], tickets[2]):
        agent.admission.leave(ticket, agent.now)
    for _ in range(3):
        agent.tick()
    assert agent.tried == [NEW[3]]
