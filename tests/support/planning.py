"""Simulated agents for the planner, which act only when told to."""

from dataclasses import replace

from lorakeet_core.config.settings import Settings
from lorakeet_core.errors import Failure
from lorakeet_core.protocol.adapter import AdapterSpec
from lorakeet_core.protocol.agent_state import AgentState
from lorakeet_core.protocol.catalog import AgentAddress
from lorakeet_core.protocol.codec import encode
from lorakeet_core.protocol.footprint import Footprint
from lorakeet_core.protocol.state_stream import AgentInfo, Gauges, Resolution, RevisionState
from lorakeet_node_agent.admission.adapter_memory import MAX_SLOTS, AdapterMemory
from lorakeet_node_agent.admission.slot_table import SlotTable
from lorakeet_operator.planner.catalog import CatalogEntries
from lorakeet_operator.planner.model import DesiredAdapter, Snapshot
from lorakeet_operator.planner.placement import Placer
from lorakeet_operator.planner.plan import Plan, Planner, make_plan
from support.cluster import source

NAME = "default/a"


class World:
    """Adapters and agents. A source's digest is its uri, except for those that `resolve` names.

    With `pin_bytes`, memory limits the pins, and the files at the uri "30 bytes" take that much.
    """

    def __init__(self, agents="xy", pin_bytes=None):
        self.pin_bytes = pin_bytes
        self.overheads = {}
        """The bytes that an agent's kernels add to every adapter."""
        self.adapters = {}
        self.records = {}
        self.agents = {}
        self.now = 0.0
        self.cannot_store = set()
        """Agents that can store nothing, and digests that none can."""
        self.saved_candidates = None
        self.secrets = {}
        self.sites = {}
        self.more = {}
        """Further fields of the snapshot."""
        self.last = Plan({}, {}, {})
        self.entries = {}
        self._planner = Planner()
        self._entries = CatalogEntries(with_history=False)
        self.overwritten = {}
        """The digest that a uri has now, if not its own."""
        self.configure()
        for name in agents:
            self.start(name)

    def configure(self, **settings):
        pools = {"default": {"model": "one"}, "other": {"model": "two"}}
        self.settings = Settings.model_validate({"pools": pools} | settings)

    def drain(self, name):
        for agent, state in self.agents.items():
            if agent.name == name:
                state.gauges = Gauges(leaving=True)

    def desired_of(self, name):
        return next(desired for agent, desired in self.last.desired.items() if agent.name == name)

    def start(self, name, pool="default", max_pinned=1):
        info = AgentInfo(
            1,
            "model",
            "tokenizer",
            100,
            100,
            4,
            slots=3,
            max_pinned=max_pinned,
        )
        if self.pin_bytes:
            memory = AdapterMemory(Footprint(*[2 * self.pin_bytes] * 3, MAX_SLOTS))
            pin_room = memory.pin_room(None, counts_slots=False)
            info = replace(info, adapter_room=memory.room, pin_room=pin_room)
        self.agents[AgentAddress(name, pool, f"http://{name}")] = AgentState(info, epoch=name)

    def kill(self, name):
        self.agents = {agent: state for agent, state in self.agents.items() if agent.name != name}

    def write(self, uri, version="", name=NAME, digest=None, secret=None, **spec):
        spec["source"] = source(uri, version, digest, secret)
        self.adapters[name] = DesiredAdapter(AdapterSpec.model_validate(spec))

    def plan(self):
        """Plan what has changed, and check that planning everything comes to the same."""
        self.now += 1
        snapshot = Snapshot(
            self.adapters,
            self.records,
            self.settings,
            self.agents,
            self.sites,
            self.saved_candidates,
            self.secrets,
            "home",
            self.last.demand,
            **self.more,
        )
        self.last = self._planner.plan(snapshot, self.now)
        self.entries = self._entries.of(self.last)
        afresh = make_plan(snapshot, self.now)
        assert self.last == afresh
        # Some fields of a resolve request do not count when it is compared.
        assert encode([*self.last.desired.values()]) == encode([*afresh.desired.values()])
        assert self.entries == CatalogEntries(with_history=False).of(afresh)
        self.records = self.last.records
        return self.last.statuses.get(NAME)

    def sync_agents(self, names=None):
        """Have the named agents, or all of them, carry out their desired states."""
        for agent, desired in self.last.desired.items():
            if agent not in self.agents or (names is not None and agent.name not in names):
                continue
            state = self.agents[agent]
            kept = {
                id: found for id, found in state.resolutions.items() if id in desired.unrecorded
            }
            state.resolutions = kept | {each.id: self._resolve(each) for each in desired.resolve}
            held = [known for known in desired.revisions if agent.name in known.holders]
            state.copies = {
                digest: not self.cannot_store & {agent.name, digest}
                for known in held
                for digest in (known.id.digest, *known.history)
            }
            state.holdings = {
                known.id: self._holding(agent, known.id, desired)
                for known in desired.revisions
                # A failure is reported for as long as it lasts, by a former holder too.
                if agent.name in known.holders
                or (self._fails(agent, known.id) and state.holding(known.id).failure)
            }

    def _resolve(self, request):
        found = request.digest if request.recall else self.overwritten.get(request.uri, request.uri)
        if request.digest not in (None, found):
            return Resolution(request.id, failure=Failure("DigestMismatch", f"its uri has {found}"))
        if request.first_digest not in (None, found):
            failure = Failure("SourceChanged", "its files have changed")
            return Resolution(request.id, failure=failure, is_final=request.once)
        resolution = resolve(replace(request, uri=found))
        if not request.once:
            return resolution
        if found == "no archive":
            return replace(resolution, is_final=True)
        return replace(resolution, first_digest=found, is_final=bool(resolution.failure))

    def _fails(self, agent, revision):
        return self.cannot_store & {agent.name, revision.digest}

    def _holding(self, agent, revision, desired):
        if self._fails(agent, revision):
            return RevisionState(revision, failure=Failure("StoreFull", "no room"))
        pinned = revision in desired.pin
        loaded = pinned or revision in desired.warm
        held = RevisionState(revision, "slot" if loaded else "disk", pinned, loaded)
        if not self.pin_bytes:
            return held

        def footprint_of(revision):
            size = int(revision.digest.split()[0])
            return Footprint.of_adapter(size + self.overheads.get(agent.name, 0))

        # The real agent's table decides which of the desired pins hold.
        info = self.agents[agent].info
        table = SlotTable(AdapterMemory(info.adapter_room), info.pin_room, 0, footprint_of)
        table.set_policy({}, desired.pin)
        can_load = loaded and table.could_ever_load(revision)
        return replace(
            held,
            pinned=revision in table.pins,
            warmed=can_load,
            vocab_size=100,
            footprint=footprint_of(revision),
        )

    def settle(self):
        for _ in range(5):
            self.plan()
            self.sync_agents()
        return self.plan()

    def all_desired(self, field):
        """Return the items of one field of every agent's desired state."""
        return [item for desired in self.last.desired.values() for item in getattr(desired, field)]


def resolve(request):
    if request.uri == "no archive":
        return Resolution(request.id, failure=Failure("InvalidArchive", "it cannot be unpacked"))
    if request.uri == "bad":
        return Resolution(request.id, failure=Failure("WrongShape", "it does not fit"))
    if request.uri == "zero":
        return Resolution(request.id, request.uri, has_no_effect=True)
    if request.uri in ("own", "loops"):
        failure = Failure("InvalidTemplate", "it loops") if request.uri == "loops" else None
        return Resolution(
            request.id, request.uri, "its own chat template", tokenizer_failure=failure
        )
    return Resolution(request.id, request.uri, base_model=request.uri.partition("for ")[2] or None)


def place(claims, pin_rooms, sites):
    placer = Placer(pin_rooms, sites)
    placer.update({claim.name: claim for claim in claims})
    return {claim.name: placer.placement(claim.name) for claim in claims}
