"""A real Prometheus scrapes `lorakeet up`, with the manual's configuration."""

import yaml

from support.cluster import Cluster, eventually
from support.kube.release import CHART, yaml_blocks
from support.prometheus import Prometheus, promtool


def test_prometheus_finds_the_agents_and_promtool_passes_all_three_services(tiny_model, tmp_path):
    promtool("--version")  # Skips before the costly part.
    (tmp_path / "charts").symlink_to(CHART.parent)
    with Cluster("--model", tiny_model, "--agents=1") as cluster:
        text = yaml_blocks("monitoring.md")[1].replace(":8001", f":{cluster.admin_port}")
        often = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        cluster.complete("base:default", [1, 2], 3)
        with Prometheus(tmp_path, yaml.safe_load(text) | {"global": often}) as prometheus:
            prometheus.wait_for_scrapes(2)
            for name in ("output_tokens_total", "agent_output_tokens_total"):
                assert prometheus.values(f"sum(lorakeet_{name})") == [3]
            assert prometheus.values("lorakeet_operator_agents_up") == [1]
            for target in prometheus.api("targets")["activeTargets"]:
                promtool("check", "metrics", text=cluster.http.get(target["scrapeUrl"]).text)

            def states():
                (group,) = prometheus.api("rules")["groups"]
                return {(rule["health"], rule["state"]) for rule in group["rules"]}

            eventually(lambda: states() == {("ok", "inactive")})
