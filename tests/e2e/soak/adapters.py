"""The soak's adapters, their changes, and a reference for each revision."""

import itertools
import time

from e2e.soak.history import Change
from lorakeet_core.protocol.digests import revision_digest
from support.cluster import eventually
from support.models import make_adapter
from support.reference import Reference

BASE = "base:default"
SHARED = "team-a/shared"
# These are the pinned adapters and their replicas. One agent has room for all three.
PINS = {"team-a/everywhere": 2, "team-a/pinned": 1, "team-b/pinned": 1}
UNPINNED = [SHARED, "team-a/sql", "team-b/sql", "team-a/chat", "team-b/chat", "team-b/rare"]
# The greedy tenant has more adapters than an agent has unpinned slots.
GREEDY = [f"team-c/bulk-{number}" for number in range(5)]
FORMS = [
    {},
    {"rank": 16, "use_rslora": True, "target_modules": "all-linear", "strength": 0.02},
    {"rank": 1, "target_modules": ["v_proj", "layers.1.mlp.up_proj"], "strength": 0.5},
]
# This limits every wait. It only keeps a cluster that never recovers from hanging the test.
TIMEOUT_SECONDS = 120


class Adapters:
    """Creates, updates and deletes the adapters, and notes each change in the history."""

    def __init__(self, release, model, history, seed):
        self.references = {}
        self.base = Reference(model)
        self._release = release
        self._model = model
        self._history = history
        self._seeds = itertools.count(seed * 10_000)
        self._folders = {name: [] for name in (*PINS, *UNPINNED, *GREEDY)}

    def create_all(self):
        changes = [self._apply(name, self._train(name)) for name in self._folders]
        for change in changes:
            self._wait_until_ready(change)
        identity = self._release.complete(BASE, [2], 1).revision
        self.references[identity] = self.base
        self._history.changes.append(Change(BASE, identity, 0, time.monotonic()))

    def update(self, name, *, goes_back=False):
        """Roll out new weights, or go back to a retired revision with whatever KV is left of it."""
        folders = self._folders[name]
        if goes_back and len(folders) > 1:
            folders.append(folders[-2])
        else:
            self._train(name)
        self._wait_until_ready(self._apply(name, folders[-1]))

    def delete(self, name, is_unknown):
        change = Change(name, None, time.monotonic())
        self._history.changes.append(change)
        self._release.delete(name)
        eventually(is_unknown, TIMEOUT_SECONDS)
        change.done = time.monotonic()

    def _train(self, name):
        seed = next(self._seeds)
        folder = self._release.adapters / f"{name}-{seed}"
        make_adapter(self._model, folder, seed, **FORMS[seed % len(FORMS)])
        self.references[revision_digest(folder)] = Reference(self._model, folder)
        self._folders[name].append(folder)
        return folder

    def _apply(self, name, folder):
        spec = {"pinned": True, "replicas": PINS[name]} if name in PINS else {}
        spec |= {"sharedWith": ["team-b"]} if name == SHARED else {}
        change = Change(name, revision_digest(folder), time.monotonic())
        self._history.changes.append(change)
        self._release.apply(name, uri=folder.as_uri(), wait=False, **spec)
        return change

    def _wait_until_ready(self, change):
        """Wait as `kubectl wait` does, without the cost of a process."""
        generation = self._release.object(change.model)["metadata"]["generation"]
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            status = self._release.status(change.model)
            is_current = status.get("observedGeneration") == generation
            if is_current and status["Ready"]["status"] == "True":
                break
            assert time.monotonic() < deadline, f"{change.model} is not Ready: {status}"
            time.sleep(0.05)
        change.done = time.monotonic()
        assert status["revision"] == change.revision
