"""The queue gives out slots, and keeps pins in theirs."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.generate import SamplingParams
from lorakeet_core.protocol.load import RequestProgress
from lorakeet_node_agent.admission.adapter_memory import AdapterMemory
from lorakeet_node_agent.admission.queue import DRAIN_AFTER_SECONDS, Admission
from lorakeet_node_agent.admission.ticket import Ticket

REVISIONS = {name: RevisionId(f"default/{name}", name) for name in "abcdef"}
SIZES = {"a": (1, 0), "b": (2, 0), "c": (8, 0), "d": (3, 30), "e": (1, 45), "f": (5, 50)}


def footprint(revision):
    return Footprint.of_adapter(*SIZES[revision.digest])


class Pool:
    """Admission with instant loads."""

    def __init__(self, slots, priorities=None, pins="", max_seqs=100):
        self.admission = Admission(AdapterMemory.of_slots(slots), max_seqs, idle_after=300)
        self.now = 0.0
        self.set_policy(dict.fromkeys(REVISIONS, 0) | (priorities or {}), pins)

    def set_policy(self, priorities, pins=""):
        by_revision = {REVISIONS[name]: value for name, value in priorities.items()}
        self.admission.slots.set_policy(by_revision, [REVISIONS[name] for name in pins])
        self.settle()

    def settle(self):
        while loads := self.admission.advance(self.now).loads:
            for load in loads:
                self.admission.slots.loaded(load.slot, self.now)

    def start(self, name, tokens=10):
        self.now += 0.01
        ticket = Ticket(REVISIONS.get(name), self.now, RequestProgress(1, SamplingParams(tokens)))
        self.admission.enqueue(ticket)
        self.settle()
        return ticket

    def finish(self, ticket):
        self.admission.leave(ticket, self.now)
        self.settle()

    def use(self, names):
        for name in names:
            self.finish(self.start(name))

    def runs(self, ticket):
        return ticket in self.admission.running

    @property
    def resident(self):
        return "".join(name for name, r in REVISIONS.items() if self.admission.slots.is_resident(r))


def test_the_least_recently_used_is_evicted():
    pool = Pool(3)
    pool.use("abcad")
    assert pool.resident == "acd"


def test_a_lower_priority_is_evicted_before_an_older_use():
    pool = Pool(2, {"a": 5})
    pool.use("abc")
    assert pool.resident == "ac"


def test_an_idle_adapter_cannot_squat_on_its_priority():
    pool = Pool(2, {"a": 1000, "b": -1000})
    pool.use("a")
    pool.now += 300
    pool.use("bc")
    assert pool.resident == "bc"


def test_a_pin_loads_unasked_and_stays_however_idle():
    pool = Pool(2, {"a": -1000}, pins="a")
    assert pool.resident == "a"
    pool.now += 10_000
    pool.use("bcd")
    assert pool.resident == "ad"


def test_a_deleted_adapter_frees_its_slot_once_its_requests_end():
    pool = Pool(3)
    pool.use("ac")
    running = pool.start("b")
    pool.set_policy(dict.fromkeys("acd", 0))
    assert pool.resident == "abc"
    pool.finish(running)
    assert pool.resident == "ac"
    pool.use("d")
    assert pool.resident == "acd"


def test_the_base_model_needs_no_slot():
    pool = Pool(1)
    pool.start("a")
    assert not pool.runs(pool.start("b"))
    assert pool.runs(pool.start("base"))


def test_steady_traffic_on_every_slot_cannot_starve_another_adapter():
    pool = Pool(2)
    pool.start("a", tokens=1000)
    first_b = pool.start("b")
    waiter = pool.start("c")
    overtaker = pool.start("b")
    assert pool.runs(overtaker)
    pool.now += DRAIN_AFTER_SECONDS
    late_a = pool.start("a")
    late_b = pool.start("b")
    assert pool.runs(late_a) and not pool.runs(late_b), "only the slot that frees first is drained"
    pool.finish(first_b)
    pool.finish(overtaker)
    assert pool.runs(waiter) and not pool.runs(late_b)


def test_a_new_pin_drains_a_busy_slot_at_once():
    pool = Pool(2)
    running = [pool.start("a"), pool.start("b", tokens=99)]
    pool.set_policy(dict.fromkeys(REVISIONS, 0), pins="c")
    assert not pool.runs(pool.start("a"))
    pool.finish(running[0])
    assert pool.resident == "bc"


def test_requests_that_waited_for_one_load_all_use_it():
    pool = Pool(1)
    running = pool.start("a")
    tickets = [pool.start(name) for name in "bcbcb"]
    pool.now += 10
    pool.finish(running)
    assert [pool.runs(ticket) for ticket in tickets] == [True, False, True, False, True]


def test_an_adapter_loads_while_its_request_waits_for_a_place_in_the_batch():
    pool = Pool(2, max_seqs=1)
    pool.start("a")
    assert not pool.runs(pool.start("b"))
    assert pool.resident == "ab"


class AdmissionMachine(RuleBasedStateMachine):
    """`device` is what each slot really holds: nothing, while a load is under way."""

    @initialize(
        slots=st.integers(1, 6),
        lora_bytes=st.sampled_from([16, 16, 48]),
        max_seqs=st.integers(1, 5),
        kv=st.sampled_from([700, 10**6]),
        kv_token_bytes=st.sampled_from([0, 1]),
    )
    def start(self, slots, lora_bytes, max_seqs, kv, kv_token_bytes):
        self.room = Footprint(116, lora_bytes, 100, slots)
        memory = AdapterMemory(self.room, 8, kv_token_bytes)
        pin_room = memory.pin_room(None, counts_slots=False)._replace(slots=slots - 1)
        self.admission = Admission(memory, max_seqs, 5, kv, footprint, pin_room)
        self.max_seqs = max_seqs
        self.device = [None] * slots
        self.loading = {}
        self.running = {}
        self.pausing = {}
        self.waiting = []
        self.now = 0.0

    @property
    def pins(self):
        return self.admission.slots.pins

    def advance(self):
        moves = self.admission.advance(self.now)
        for slot, revision in moves.unloads.items():
            assert revision not in self.pins and self.device[slot] == revision
            assert all(ticket.revision != revision for ticket in (*self.running, *self.pausing))
            self.device[slot] = None
        for load in moves.loads:
            assert self.device[load.slot] is None and load.slot not in self.loading
            assert load.revision not in [*self.device, *self.loading.values()]
            self.loading[load.slot] = load.revision
        for ticket, slot in moves.admitted:
            self.waiting.remove(ticket)
            self.running[ticket] = slot
        for ticket in moves.paused:
            assert ticket.is_resumable or not ticket.progress.generated
            self.pausing[ticket] = self.running.pop(ticket)

    @precondition(lambda self: self.pausing)
    @rule()
    def engine_lets_go(self):
        ticket = next(iter(self.pausing))
        del self.pausing[ticket]
        self.waiting.append(ticket)
        self.admission.leave(ticket, self.now)
        self.admission.requeue(ticket, self.now)
        self.advance()

    @rule(data=st.data())
    def change_policy(self, data):
        revisions = st.sampled_from(list(REVISIONS.values()))
        priorities = data.draw(st.dictionaries(revisions, st.integers(-1, 1)))
        pins = list(priorities)[: data.draw(st.integers(0, len(self.device) - 1))]
        warmed = data.draw(st.permutations(list(priorities)))[:2]
        self.admission.slots.set_policy(priorities, pins, warmed)
        self.advance()

    @rule(
        revision=st.sampled_from([None, *REVISIONS.values()]),
        pause=st.sampled_from([0.01, 1, 6]),
        tokens=st.integers(1, 3),
        tenant=st.sampled_from("xxyz"),
        length=st.sampled_from([1, 1, 300, 600]),
        is_resumable=st.sampled_from([True, True, False]),
    )
    def arrive(self, revision, pause, tokens, tenant="x", length=1, is_resumable=True):
        self.now += pause
        progress = RequestProgress(1, SamplingParams(tokens))
        root = tenant.encode()
        ticket = Ticket(revision, self.now, progress, tenant, [2] * length, root, is_resumable)
        self.waiting.append(ticket)
        self.admission.enqueue(ticket)
        self.advance()

    @precondition(lambda self: self.running or self.waiting)
    @rule(data=st.data())
    def finish_or_abort(self, data):
        self.leave(data.draw(st.sampled_from([*self.running, *self.pausing, *self.waiting])))

    def leave(self, ticket):
        self.running.pop(ticket, None)
        self.pausing.pop(ticket, None)
        self.waiting = [other for other in self.waiting if other is not ticket]
        self.admission.leave(ticket, self.now)
        self.advance()

    @precondition(lambda self: self.loading)
    @rule(data=st.data(), fails=st.booleans())
    def end_load(self, data, fails):
        self.finish_load(data.draw(st.sampled_from(sorted(self.loading))), fails)

    def finish_load(self, slot, fails=False):
        revision = self.loading.pop(slot)
        if fails:
            for ticket in self.admission.load_failed(slot):
                assert ticket.revision == revision
                self.waiting.remove(ticket)
        else:
            self.device[slot] = revision
            self.admission.slots.loaded(slot, self.now)
        self.advance()

    @invariant()
    def each_request_runs_on_its_own_weights(self):
        assert len(self.running) <= self.max_seqs
        for ticket, slot in (self.running | self.pausing).items():
            assert ticket.revision == (None if slot is None else self.device[slot])

    @invariant()
    def the_adapters_are_within_their_budget_and_all_counted(self):
        held = Footprint.total(map(footprint, filter(None, (*self.device, *self.loading.values()))))
        slots = self.admission.slots
        assert held.fits_in(self.room) and held == slots.used
        assert held == Footprint.total(g.footprint for g in (slots.pinned, slots.busy, slots.spare))

    @invariant()
    def nobody_waits_on_an_idle_agent(self):
        assert not self.waiting or self.running or self.loading or self.pausing

    def teardown(self):
        """The oldest request starts although new ones keep every resident adapter busy."""
        if not hasattr(self, "admission"):
            return
        oldest = self.waiting[:1]
        for _ in range(2 * len(self.waiting) + 30):
            for revision in filter(None, self.device):
                self.arrive(revision, 1, 2)
            self.tick()
        assert all(ticket.is_charged for ticket in oldest)
        for _ in range(4 * len(self.waiting) + 10):
            self.tick()
        assert not (self.waiting or self.admission.waiting or self.admission.running)
        assert not any(slot.users for slot in self.admission.slots)
        assert set(self.pins) <= set(self.device)

    @rule()
    def tick(self):
        for _ in range(20):
            if self.pausing:
                self.engine_lets_go()
        assert not self.pausing, "pauses go back and forth"
        for slot in list(self.loading):
            self.finish_load(slot)
        for ticket in filter(self.running.__contains__, list(self.running)):
            ticket.progress.generated += 1
            if not ticket.progress.most_tokens_left:
                self.leave(ticket)


TestAdmission = AdmissionMachine.TestCase
TestAdmission.settings = settings(max_examples=150, stateful_step_count=30)
