"""A real Prometheus scrapes `lorakeet up`, with the manual's configuration."""

import yaml

from support.cluster import Cluster, adapter_yaml, eventually
from support.kube.release import CHART, yaml_blocks
from support.prometheus import Prometheus, promtool


def test_prometheus_finds_the_agents_and_promtool_passes_all_three_services(
    tiny_model, tiny_adapters, tmp_path
):
    promtool("--version")  # Skips before the costly part.
    (tmp_path / "charts").symlink_to(CHART.parent)
    adapters = tmp_path / "adapters.yaml"
    pins = {"held": tiny_adapters["a"], "lost": tmp_path / "nowhere"}
    adapters.write_text("---\n".join(adapter_yaml(*each, pinned=True) for each in pins.items()))
    with Cluster(adapters, "--model", tiny_model, "--agents=1") as cluster:
        text = yaml_blocks("guides/monitoring.md")[1].replace(":8001", f":{cluster.admin_port}")
        often = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        cluster.complete("base:default", [1, 2], 3)
        with Prometheus(tmp_path, yaml.safe_load(text) | {"global": often}) as prometheus:
            prometheus.wait_for_scrapes(2)
            # A scrape has only its interval to answer in, and one that fails hides the series.
            for name in ("output_tokens_total", "agent_output_tokens_total"):
                eventually(lambda name=name: prometheus.values(f"sum(lorakeet_{name})") == [3])
            eventually(lambda: prometheus.values("lorakeet_operator_agents_up") == [1])
            for target in prometheus.api("targets")["activeTargets"]:
                promtool("check", "metrics", text=cluster.http.get(target["scrapeUrl"]).text)

            def raised():
                alerts = (alert["labels"] for alert in prometheus.api("alerts")["alerts"])
                return [(alert["alertname"], alert.get("adapter")) for alert in alerts]

            def healths():
                (group,) = prometheus.api("rules")["groups"]
                return {rule["health"] for rule in group["rules"]}

            eventually(lambda: raised() == [("LorakeetPinUnmet", "default/lost")])
            eventually(lambda: healths() == {"ok"})
