from types import SimpleNamespace

from lorakeet_node_agent.adapters.read_plans import ReadPlans


def planned(size):
    return SimpleNamespace(read_plan=lambda: SimpleNamespace(nbytes=size))


def test_a_tenant_with_many_plans_pushes_out_only_its_own():
    plans = ReadPlans(1600)
    plans.note("quiet", planned(100), "one")
    for number in range(100):
        plans.note(str(number), planned(100), "other")
    assert plans.get("quiet")
    assert [number for number in range(100) if plans.get(str(number))] == list(range(85, 100))


def test_a_large_plan_or_an_unwanted_one_is_not_kept():
    plans = ReadPlans(1600)
    for digest, size in {"large": 101, "kept": 100, "deleted": 100}.items():
        plans.note(digest, planned(size), "one")
    plans.keep_only({"large", "kept"})
    assert plans.get("kept") and not plans.get("large") and not plans.get("deleted")
