"""What a router keeps of each adapter's requests, and the reason that it gives for a choice."""

from dataclasses import replace

import pytest

from lorakeet_core.protocol.adapter import AdapterStatus, Condition
from lorakeet_core.protocol.block_keys import RevisionId
from lorakeet_core.protocol.catalog import CanaryEntry, CatalogEntry, Routing, TenantLimits
from lorakeet_core.protocol.state_stream import Rates
from lorakeet_router.fleet.directory import Target
from lorakeet_router.inference.request_record import Attempt, RequestRecord
from lorakeet_router.routing.cost import Backlog, Candidate, CostModel
from lorakeet_router.routing.policies import RoutingContext, choose
from lorakeet_router.telemetry import adapter_usage
from lorakeet_router.telemetry.adapter_usage import KEPT_SECONDS, STEP_SECONDS, AdapterUsage
from lorakeet_router.telemetry.explain import explanation
from lorakeet_router.tenants.auth import Caller

ENTRY = CatalogEntry("default", 0, 0, AdapterStatus(*[Condition(True, "Yes")] * 3, revision="old"))


def use(usage, name, now, tenant="t", side="stable"):
    target = Target("default", RevisionId(name, "old" if side == "stable" else "new"), side=side)
    caller = Caller(tenant, "keys/one", TenantLimits())
    usage.observe(RequestRecord("id", caller=caller, target=target, time=now), now)


async def figures(usage, now, tenant=None):
    return {n: (f.counts.requests, f.last_used) async for n, f in usage.figures(tenant, now)}


async def test_counts_last_an_hour_and_the_last_use_outlasts_them():
    usage = AdapterUsage(lambda: {"t/early": ENTRY, "t/steady": ENTRY})
    use(usage, "t/early", 5)
    for now in range(0, 3 * KEPT_SECONDS, 100):
        use(usage, "t/steady", now)
    assert await figures(usage, now) == {"t/early": (0, 5), "t/steady": (KEPT_SECONDS / 100, now)}
    steps = {name: len(uses["t"].steps) for name, uses in usage._uses.items()}
    assert steps == {"t/early": 0, "t/steady": KEPT_SECONDS / STEP_SECONDS}


async def test_deleted_adapters_and_their_guests_leave_nothing_behind():
    adapters = {}
    usage = AdapterUsage(lambda: adapters)
    for number in range(1000):
        adapters = {f"t/a{number}": ENTRY}
        use(usage, f"t/a{number}", number, "guest")
    assert await figures(usage, number) == {"t/a999": (1, 999)}
    assert len(usage._uses) == usage._guests == 1


async def test_guests_beyond_the_limit_still_count_for_the_adapter(monkeypatch):
    monkeypatch.setattr(adapter_usage, "MAX_GUESTS", 1)
    usage = AdapterUsage(lambda: {"t/a": ENTRY})
    for tenant in ("first", "second", "third", "t"):
        use(usage, "t/a", 1, tenant)
    assert await figures(usage, 1) == {"t/a": (4, 1)} and len(usage._uses["t/a"]) == 3
    for tenant, own in (("first", {"t/a": (1, 1)}), ("t", {"t/a": (1, 1)}), ("second", {})):
        assert await figures(usage, 1, tenant) == own


def test_both_sides_count_from_the_canarys_start():
    adapters = {"t/a": ENTRY}
    usage = AdapterUsage(lambda: adapters)
    for now in range(12):
        use(usage, "t/a", now)
    adapters["t/a"] = replace(ENTRY, canary=CanaryEntry("default", "new", 50, "base"))
    for now in range(12, 32):
        use(usage, "t/a", now, side=("stable", "canary")[now % 2])
    sides = {"stable": RevisionId("t/a", "old"), "canary": RevisionId("t/a", "new")}
    counts, since = usage.by_side(sides, None, now)
    assert (counts["stable"].requests, counts["canary"].requests, since) == (10, 10, 12)
    del sides["canary"]
    assert usage.by_side(sides, None, now)[0]["stable"].requests == 22


@pytest.mark.parametrize(
    ("rival_queue", "reason"), [(3, "its queue was shorter"), (1.5, "a slot to spare sooner")]
)
def test_the_reason_for_a_choice_is_never_a_wait_that_a_longer_one_hid(rival_queue, reason):
    candidates = [
        Candidate("chosen", Backlog(queue=rival_queue - 0.5, spare_bytes=9), adapter_level="ram"),
        Candidate("rival", Backlog(queue=rival_queue, slot_wait=2), adapter_level="ram"),
    ]
    context = RoutingContext(candidates, 10, "t/a", 0, CostModel([Rates(copy=0.1)]), Routing())
    record = RequestRecord("id", attempts=[Attempt(context, choose(context), 0)])
    assert explanation(record, "router")["choice"].endswith(f"{reason}.")
