"""Each alert, as Helm renders it, on series that must fire it and series that must not."""

import re
import subprocess

import pytest
import yaml

from lorakeet_tools.files import ROOT
from support.kube.release import CHART
from support.prometheus import promtool

OURS = "space/ours"
MINUTES = 90
POOL = {"pool": "p"}
AGENT = {"pool": "p", "agent": "a"}
DISK = AGENT | {"tier": "fast"}
PIN = POOL | {"adapter": "t/a", "reason": "Outranked"}
KEY = POOL | {"key": "kv.ram.size"}


def always(value):
    return f"{value}x{MINUTES}"


def rising(each_minute):
    return f"0+{each_minute}x{MINUTES}"


def lately(before, after, minutes):
    return f"{before}x{MINUTES - minutes} {after}x{minutes - 1}"


def of_routers(name, labels, *values):
    return [(name, labels | {"pod": f"router-{n}"}, own) for n, own in enumerate(values)]


def thrash(seconds, evictions):
    """Return series with these waits and evictions in each minute of 60 requests."""
    return [
        ("agent_wait_seconds_sum", AGENT | {"wait": "slot_wait"}, rising(seconds / 2)),
        ("agent_wait_seconds_sum", AGENT | {"wait": "adapter_load"}, rising(seconds / 2)),
        ("agent_wait_seconds_sum", AGENT | {"wait": "prefill"}, rising(600)),
        ("agent_wait_seconds_count", AGENT | {"wait": "slot_wait"}, rising(60)),
        ("agent_wait_seconds_count", AGENT | {"wait": "adapter_load"}, rising(60)),
        ("agent_adapter_evictions_total", AGENT, rising(evictions)),
    ]


def budget(left, reason):
    return [
        ("agent_kv_budget_left_bytes", DISK, left),
        ("agent_kv_dropped_blocks_total", DISK | {"reason": reason}, rising(5)),
    ]


def agent(up, ejected):
    """Return one agent's series from each router, beside those of a healthy agent."""
    return [
        *of_routers("agent_up", AGENT, *up),
        *of_routers("agent_ejected", AGENT, *ejected),
        *of_routers("agent_up", POOL | {"agent": "well"}, ON, ON),
    ]


def requests(outcome, each_minute):
    return [
        *of_routers("requests_total", POOL | {"outcome": "ok"}, rising(10), rising(90)),
        *of_routers("requests_total", POOL | {"outcome": outcome}, rising(each_minute)),
    ]


def operators(*values):
    own = [("operator_leader", {"pod": f"operator-{n}"}, each) for n, each in enumerate(values)]
    return [*own, *of_routers("adapters", {"state": "ready"}, always(3))]


def pods(count):
    return [("operator_agents_expected", POOL, count)]


def waiting(*values):
    return of_routers("requests_awaiting_agent", POOL, *values)


ON = always(1)
OFF = always(0)
# For each alert: its labels, the cases that fire it, and those that fire none.
CASES = {
    "PinUnmet": (
        PIN,
        [of_routers("adapter_pin_unmet", PIN, ON, ON) + pods(ON)],
        [
            of_routers("adapter_pin_unmet", PIN, lately("_", 1, 5)),
            of_routers("adapter_pin_unmet", PIN, ON) + pods(OFF),
        ],
    ),
    "AdapterThrash": (POOL, [thrash(20, 10)], [thrash(10, 600), thrash(600, 1)]),
    "WriteBudgetSpent": (
        POOL | {"tier": "fast"},
        # The pace frees a little now and then.
        [budget(OFF, "budget"), budget("0 9x8 " * 10, "budget")],
        [budget(always(9), "budget"), budget(OFF, "full")],
    ),
    "TierFailing": (
        DISK,
        [[("agent_kv_failing", DISK, values)] for values in (ON, "0 1 1 " * 31)],
        [[("agent_kv_failing", DISK, values)] for values in (OFF, "0x84 1 1 0x3")],
    ),
    "AgentLost": (
        AGENT,
        [agent((OFF, OFF), (OFF, OFF)), agent((ON, OFF), (ON, OFF))],
        [agent((ON, OFF), (OFF, OFF)), agent((lately(1, 0, 5),), (OFF,))],
    ),
    "OverrideActive": (
        KEY,
        [[("operator_override_active", KEY, ON)]],
        [[("operator_override_active", KEY, values)] for values in (OFF, lately(0, 1, 50))],
    ),
    "PoolDown": (
        POOL,
        [
            of_routers("agent_up", AGENT, OFF, OFF),
            of_routers("agent_up", AGENT, lately(1, 0, 4)) + pods(ON) + waiting(lately(0, 3, 4)),
            # It has left zero and does not start, or nothing scales it up.
            of_routers("agent_up", AGENT, lately("_", 0, 20)) + pods(lately(0, 1, 20)),
            pods(OFF) + waiting(OFF, lately(0, 2, 20)),
        ],
        [
            of_routers("agent_up", AGENT, OFF, ON),
            # It is at zero, is starting from there, or is asked to by a router that is new.
            pods(OFF) + waiting(OFF, OFF),
            of_routers("agent_up", AGENT, lately("_", 0, 12))
            + pods(lately(0, 1, 12))
            + waiting(lately(0, 1, 13)),
            pods(OFF) + waiting(lately("_", 1, 5)),
        ],
    ),
    "RequestsFailing": (
        POOL,
        [requests("overloaded", 6)],
        [requests("overloaded", 5), requests("model_not_found", 500)],
    ),
    "NoLeader": (
        {},
        [operators(OFF, OFF), operators()],
        [operators(ON, OFF), operators(lately(1, 0, 3), lately(0, 1, 1))],
    ),
    "OperatorFailing": (
        {"task": "write_status"},
        [[("operator_failing", {"task": "write_status"}, ON)]],
        [[("operator_failing", {"task": "write_status"}, lately(0, 1, 2))]],
    ),
}


@pytest.fixture(scope="module")
def rules(programs, tmp_path_factory):
    options = ["--namespace=space", "--set=prometheusRule.enabled=true"]
    options += ["--show-only=templates/prometheusrule.yaml"]
    text = subprocess.check_output([programs["helm"], "template", "ours", CHART, *options])
    path = tmp_path_factory.mktemp("rules") / "rules.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(text)["spec"]))
    return path


def selector(name, labels):
    return name + "{" + ", ".join(f'{key}="{value}"' for key, value in labels.items()) + "}"


def unit_test(series, firing, installation=OURS):
    own = {"installation": installation}
    inputs = [
        {"series": selector(f"lorakeet_{name}", labels | own), "values": values.strip()}
        for name, labels, values in series
    ]
    check = {
        "expr": 'sum without (alertstate, severity) (ALERTS{alertstate="firing"})',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [{"labels": selector("", labels | own), "value": 1} for labels in firing],
    }
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}


def test_promtool_passes_the_rules_and_each_has_cases_and_is_in_the_manual(rules):
    assert f"{len(CASES)} rules found" in promtool("check", "rules", rules)
    manual = (ROOT / "docs/guides/monitoring.md").read_text()
    (group,) = yaml.safe_load(rules.read_text())["groups"]
    severities = {rule["alert"]: rule["labels"]["severity"] for rule in group["rules"]}
    rows = re.findall(r"(?m)^\|(\w+)\|(`Lorakeet.*)", manual)
    listed = {name: severity for severity, names in rows for name in re.findall(r"\w+", names)}
    assert listed == severities


@pytest.mark.parametrize("name", CASES)
def test_an_alert_fires_once_for_its_cause_and_only_for_this_release(rules, tmp_path, name):
    labels, causes, harmless = CASES[name]
    tests = [unit_test(series, [labels | {"alertname": f"Lorakeet{name}"}]) for series in causes]
    tests += [unit_test(series, []) for series in harmless]
    tests.append(unit_test(causes[0], [], "space/theirs"))
    path = tmp_path / "tests.yaml"
    path.write_text(yaml.safe_dump({"rule_files": [str(rules)], "tests": tests}))
    assert "SUCCESS" in promtool("test", "rules", path)
