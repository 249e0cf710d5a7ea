"""Mixed traffic under seeded faults: a minute of it here, and 20 under `make soak`."""

import dataclasses
import json
import os
import time

import pytest

from e2e.soak import checks
from e2e.soak.adapters import PINS, TIMEOUT_SECONDS, Adapters
from e2e.soak.conversations import CONTEXT
from e2e.soak.disks import Disks
from e2e.soak.faults import Faults, kinds_for
from e2e.soak.history import History
from e2e.soak.summary import summarise
from e2e.soak.threads import side_by_side
from e2e.soak.traffic import Traffic
from e2e.soak.watch import Watch
from support.cluster import eventually
from support.kube.release import SMALL_POOL
from support.models import BLOCK_BYTES

SECONDS = int(os.environ.get("LORAKEET_SOAK_SECONDS", 60))
SEED = int(os.environ.get("LORAKEET_SOAK_SEED", 0))
AGENTS = [f"lorakeet-agent-default-{number}" for number in range(2)]
DISK = {"path": "/mnt/store", "minTokens": 0}
POOL = SMALL_POOL | {
    "slots": 5,
    "maxPinned": len(PINS),
    "maxSeqs": 5,
    "maxModelLen": CONTEXT,
    # This is too little for all the adapters, so that the store is read again and again.
    "adapters": {"ramSize": "200Ki"},
    "kv": {
        "device": {"size": 96 * BLOCK_BYTES},
        "ram": {"size": 128 * BLOCK_BYTES, "minTokens": 0},
        "fast": DISK | {"size": 192 * BLOCK_BYTES},
        "cold": DISK | {"size": 1024 * BLOCK_BYTES},
        # The tiny model recomputes faster than any disk reads.
        "restore": "always",
    },
}
SMALL_CACHES = {
    part: {"env": [{"name": f"SMALL_{part.upper()}_CACHES", "value": "1"}]}
    for part in ("router", "agent")
}


@pytest.mark.timeout(SECONDS + 5 * TIMEOUT_SECONDS)
def test_soak(install, tiny_model, tmp_path):
    history = History()
    release = install({"pools": {"default": POOL}}, SMALL_CACHES)
    with Disks(tmp_path / "disks", AGENTS) as disks, release.with_volume("store", disks.folder):
        adapters = Adapters(release, tiny_model, history, SEED)
        adapters.create_all()
        watch = Watch(release, history)
        traffic = Traffic(release, adapters, history, SEED)
        faults = Faults(release, adapters, traffic, watch, disks, history, SECONDS, SEED)
        history.began = time.monotonic()
        with side_by_side(history, watch.loops):
            faults.wait_for_pins()
            with side_by_side(history, traffic.loops), side_by_side(history, faults.loops) as lanes:
                while not history.crashes and (
                    _lacks_time(history) or any(t.is_alive() for t in lanes)
                ):
                    time.sleep(0.2)
            history.ended = time.monotonic()
        violations = checks.violations(history, PINS, kinds_for(SECONDS), SECONDS)
        print("\n" + summarise(history, SECONDS, SEED, violations, has_mounts=disks.are_mounted))

        (tmp_path / "history.json").write_text(json.dumps(vars(history), default=_plain))
        if violations:
            pytest.fail(f"{', '.join(violations)}: see {tmp_path}/history.json", pytrace=False)

        # However a request ended, it has given back its place in the batch, its slot and its KV.
        def is_idle(agent):
            held = agent["tiers"]["device"]["heldBytes"]
            return not (agent["running"] or agent["waiting"] or agent["inUse"] or held)

        eventually(lambda: all(map(is_idle, release.agents().values())))
        for pod in release.kubelet.pods():
            kills = [f for f in history.faults if f.kind.startswith("kill") and f.pod == pod.name]
            assert pod.restarts == len(kills), f"{pod.name} ended by itself"


def _lacks_time(history):
    """Return whether the run must go on. A slow machine gets longer for all that has to happen."""
    overtime = time.monotonic() - history.began - SECONDS
    return overtime < 0 or (overtime < TIMEOUT_SECONDS and checks.untested(history, kinds=()))


def _plain(value):
    return dataclasses.asdict(value) if dataclasses.is_dataclass(value) else sorted(value)
