"""The example autoscaler's queries, in Prometheus's own engine, for a pool with no agent."""

import yaml

from support.paths import ROOT
from support.prometheus import promtool

IDLE = "0x20"
# Each case has the series that are not idle, and what the three triggers then give.
CASES = [
    ({}, [0, 0, 0]),
    ({"waiting": "0x19 300"}, [0, 0, 1]),
    ({"aborted": "0x17 1x2"}, [0, 0, 1]),
    ({"aborted": "0x9 1x10"}, [0, 0, 0]),
    ({"other pool": "5x20"}, [0, 0, 0]),
    ({"rollouts": "0x19 1"}, [0, 1, 0]),
]
SERIES = {
    "waiting": 'requests_awaiting_agent{pool="default", pod="a"',
    "other router": 'requests_awaiting_agent{pool="default", pod="b"',
    "other pool": 'requests_awaiting_agent{pool="other", pod="a"',
    "aborted": 'requests_total{pool="default", outcome="aborted"',
} | {term: f'operator_demand{{pool="default", term="{term}"' for term in ("kv", "pins", "rollouts")}


def unit_test(busy, wanted, queries):
    inputs = [
        {
            "series": f'lorakeet_{start}, installation="lorakeet/lorakeet"}}',
            "values": busy.get(name, IDLE),
        }
        for name, start in SERIES.items()
    ]
    checks = [
        {"expr": query, "eval_time": "20m", "exp_samples": [{"labels": "{}", "value": value}]}
        for query, value in zip(queries, wanted, strict=True)
    ]
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}


def test_a_request_or_a_rollout_asks_for_one_agent_and_an_idle_pool_for_none(tmp_path):
    scaler = yaml.safe_load((ROOT / "examples/kubernetes/keda.yaml").read_text())
    queries = [trigger["metadata"]["query"] for trigger in scaler["spec"]["triggers"]]
    path = tmp_path / "tests.yaml"
    path.write_text(yaml.safe_dump({"tests": [unit_test(*case, queries) for case in CASES]}))
    assert "SUCCESS" in promtool("test", "rules", path)
