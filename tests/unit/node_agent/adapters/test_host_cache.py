"""Tenants share an agent's RAM for adapters."""

from types import SimpleNamespace

from lorakeet_core.runtime import fair_cache
from lorakeet_node_agent.adapters.host_cache import HostCache


def use(ram, tenant, names):
    for name in names:
        ram.put(name, SimpleNamespace(nbytes=1), tenant, in_demand=True)
    return "".join(ram.digests())


def test_room_is_taken_from_the_tenant_over_its_share_or_from_an_idle_one(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(fair_cache, "time", clock)
    ram = HostCache(4)
    assert use(ram, "greedy", "abcde") == "bcde"
    assert use(ram, "modest", "XY") == "deXY"
    assert use(ram, "greedy", "fghij") == "XYij"
    clock.monotonic = lambda: fair_cache.IDLE_SECONDS
    assert use(ram, "greedy", "klmn") == "klmn"


def test_what_slots_hold_counts_once_is_given_up_fairly_and_comes_back():
    ram = HostCache(4)
    use(ram, "modest", "X")
    use(ram, "greedy", "abc")
    for slot in (0, 1):
        ram.hold(slot, "a", ram.get("a"), "greedy")
    assert (sorted(ram.digests()), ram.bytes) == (["X", "a", "b", "c"], 4)
    ram.hold(2, "d", SimpleNamespace(nbytes=1), "greedy")
    assert ram.digests() == ["X", "c", "a", "d"]
    ram.hold(3, "large", SimpleNamespace(nbytes=5), "greedy")
    assert use(ram, "greedy", "e") == "adlarge"
    for slot in (3, 2, 1):
        ram.release(slot)
    assert use(ram, "greedy", "efgh") == "fgha"
    ram.release(0)
    assert use(ram, "greedy", "ijkl") == "ijkl"
