"""The operator of `lorakeet up` on real files, with simulated agents and a virtual clock."""

import asyncio
from types import SimpleNamespace
from unittest import mock

from lorakeet_core.errors import Failure
from lorakeet_core.protocol.state_stream import RevisionState
from lorakeet_operator import reconciler
from lorakeet_operator.local.operator import LocalOperator
from lorakeet_operator.planner.plan import Plan
from support.planning import NAME, World

POLL_SECONDS = 0.25


class Up(World):
    """Each agent has a store, which it fills from a peer or the source, and erases as told."""

    def __init__(self, folder):
        self.stores = {}
        super().__init__()
        self.paths = [folder / "adapters"]
        self.state = folder / "state"
        for each in (*self.paths, self.state):
            each.mkdir()
        self._runner = asyncio.Runner()
        self.restart()

    def close(self):
        self._runner.close()

    def start(self, name):
        super().start(name)
        self.stores.setdefault(name, set())

    def restart(self):
        catalogs = SimpleNamespace(publish=self._publish)
        self.operator = LocalOperator(self.settings, self.paths, self.state, "id", None, catalogs)
        self.operator.reconciler.agent_sync.send = lambda desired, stamp: None
        self.last = Plan({}, {}, {})
        self.catalog = None
        for name in self.stores:
            self.start(name)

    def put(self, text, name="adapters.yaml"):
        (self.paths[0] / name).write_bytes(text if isinstance(text, bytes) else text.encode())

    def fill_disk(self, is_full):
        draft = self.state / "operator.draft"
        if is_full != draft.exists():
            draft.mkdir() if is_full else draft.rmdir()

    def plan(self):
        self.now += POLL_SECONDS
        operator = self.operator
        operator.set_inputs(operator.folder.read(self.now))
        operator.reconciler.agent_watch.live.update(self.agents)
        for agent in self.agents:
            operator.reconciler._on_agent_report(agent, None)
        clock = SimpleNamespace(time=lambda: self.now, monotonic=lambda: self.now)
        with mock.patch.object(reconciler, "time", clock):
            self._runner.run(operator.reconciler.reconcile())
        self.last = operator.reconciler.plan
        self.records = self.last.records
        return self.last.statuses.get(NAME)

    def wait(self, seconds):
        self.settle()
        self.now += seconds
        return self.settle()

    def sync_agents(self, names=None):
        super().sync_agents(names)
        for agent, desired in self.last.desired.items():
            found = {each.digest for each in self.agents[agent].resolutions.values() if each.digest}
            wanted = {d for known in desired.revisions for d in (known.id.digest, *known.history)}
            self.stores[agent.name] &= wanted.union(desired.shelved)
            self.stores[agent.name] |= found

    @property
    def history(self):
        return [past.digest for past in self.catalog.adapters[NAME].history]

    async def _publish(self, catalog):
        self.catalog = catalog

    def _holding(self, agent, revision, desired):
        (uri,) = {known.uri for known in desired.revisions if known.id == revision}
        if revision.digest not in set.union({self.overwritten[uri]}, *self.stores.values()):
            return RevisionState(revision, failure=Failure("RevisionLost", "no agent has it"))
        self.stores[agent.name].add(revision.digest)
        return super()._holding(agent, revision, desired)
