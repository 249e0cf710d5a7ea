"""A real Prometheus scrapes a release, as the chart's monitors tell it to."""

import json
import math
import re
from collections import Counter, defaultdict

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from lorakeet_core.protocol.common import TIERS
from lorakeet_tools.files import ROOT
from support.cluster import eventually, source
from support.kube import monitors
from support.kube.release import NAMESPACE, SMALL_POOL
from support.models import BLOCK_BYTES, random_prompt
from support.prometheus import Prometheus, metrics_in, promtool

KV = {
    "device": {"size": 70 * BLOCK_BYTES},
    "ram": {"enabled": False},
    "fast": {"dailyWriteBudget": "1Gi"},
    "restore": "always",
}
VALUES = {
    # The disk `fast` is off, but has a volume. `cold` has none.
    "pools": {"default": SMALL_POOL | {"kv": KV, "replicas": 1}},
    "agent": {"volumes": {"fast": {"emptyDir": {}}}},
    "serviceMonitor": {"enabled": True, "interval": "1s"},
    "prometheusRule": {"enabled": True},
    "grafanaDashboard": {"enabled": True},
}
TARGETS = {"router": 2, "operator": 2, "agent": 1}
WIDE = "team-a/wide"
TRIED = "team-b/tried"
PROMPTS = [random_prompt(1028, seed) for seed in range(4)]
TOKENS = 4
# Grafana would fill these in.
VARIABLES = {"__rate_interval": "5m", "__range": "5m", "__range_s": "300", "pool": ".*"}


def as_admin(release, method, url, **options):
    headers = {"Authorization": f"Bearer {release.secret('admin-token')}"}
    return release.http.request(method, url, headers=headers, **options)


def change(release, changes):
    url = f"http://{release.routers()[0].ip}:8001/admin/settings/default"
    return as_admin(release, "PATCH", url, json=changes)


def disk(release):
    (agent,) = release.agents().values()
    return agent["tiers"]["fast"]


@pytest.fixture(scope="module")
def release(install, plane):
    promtool("--version")  # Skips before the costly part.
    monitors.add_kinds(plane)
    with install(VALUES) as release:
        yield release


@pytest.fixture(scope="module")
def prometheus(release, tiny_adapters, tmp_path_factory):
    """Scrape a release with a canary, an unmet pin, an override and a disk in use."""
    folder = tmp_path_factory.mktemp("prometheus")
    (rules,) = monitors.installed(release, "prometheusrules")
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules["spec"]))
    config = {"scrape_configs": monitors.scrape_configs(release), "rule_files": ["rules.yaml"]}
    with Prometheus(folder, config | {"global": {"evaluation_interval": "1s"}}) as prometheus:
        canary = {"source": source(release.put_files("team-b/next", tiny_adapters["c"]))}
        release.apply(TRIED, tiny_adapters["b"], canary=canary | {"percent": 50})
        assert change(release, {"kv.fast.enabled": True}).is_success
        eventually(lambda: disk(release)["size"])
        first, second = release.routers()
        # A rate needs its series to be there before they rise.
        release.complete(TRIED, [1], TOKENS, router=first)
        assert release.request(TRIED, [1], 10**6, router=first).status_code == 400
        prometheus.wait_for_scrapes(sum(TARGETS.values()))
        assert release.request(TRIED, [1], 10**6, router=first).status_code == 400
        release.complete(TRIED, [1], TOKENS, router=first)
        release.apply(WIDE, tiny_adapters["a"], pinned=True, replicas=2)
        assert release.request("unknown", [1], router=first).status_code == 404
        for prompt in PROMPTS:
            release.complete(WIDE, prompt, TOKENS, router=second)
        eventually(lambda: disk(release)["writtenBytes"] >= 64 * BLOCK_BYTES)
        release.complete(WIDE, PROMPTS[0], TOKENS, router=first)
        eventually(lambda: disk(release)["hitTokens"])
        prometheus.wait_for_scrapes(sum(TARGETS.values()))
        yield prometheus


@pytest.fixture(scope="module")
def pages(release, prometheus):
    """Return each pod's metrics page, by service."""
    pages = defaultdict(list)
    for target in prometheus.api("targets")["activeTargets"]:
        # Prometheus takes TLS to routers, but a scraper of one's own need not.
        url = target["scrapeUrl"].replace("https://", "http://")
        page = as_admin(release, "GET", url).raise_for_status().text
        pages[target["labels"]["container"]].append(page)
    return pages


@pytest.fixture(scope="module")
def panels(release):
    """Return each query of the installed dashboard, by its panel's title and its legend."""
    config = release.plane.get(f"/api/v1/namespaces/{NAMESPACE}/configmaps/lorakeet-dashboard")
    (dashboard,) = map(json.loads, config["data"].values())
    own = {variable["name"]: variable for variable in dashboard["templating"]["list"]}
    values = VARIABLES | {"installation": own["installation"]["current"]["value"]}
    queries = {
        (panel["title"], target["legendFormat"]): target["expr"]
        for panel in dashboard["panels"]
        for target in panel.get("targets", ())
    }
    for name in ("installation", "pool"):
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", own[name]["query"]).groups()
        queries[name, ""] = f"count by ({label}) ({series})"
    return {key: re.sub(r"\$(\w+)", lambda m: values[m[1]], text) for key, text in queries.items()}


def alerts(prometheus):
    (group,) = prometheus.api("rules")["groups"]
    return group["rules"]


def keda_queries():
    scaler = yaml.safe_load((ROOT / "examples/kubernetes/keda.yaml").read_text())
    return [trigger["metadata"]["query"] for trigger in scaler["spec"]["triggers"]]


def test_every_pod_is_scraped_and_promtool_passes_its_metrics(prometheus, pages):
    up = 'sum by (container) (max_over_time(up{installation="lorakeet/lorakeet"}[5m]))'
    assert prometheus.values(up, by="container") == TARGETS
    for page in (page for own in pages.values() for page in own):
        promtool("check", "metrics", text=page)
    # Prometheus renames a label that clashes with one of the target's.
    assert not [label for label in prometheus.api("labels") if label.startswith("exported_")]


def test_every_metric_label_and_value_that_a_query_names_exists(prometheus, panels):
    rules = [rule["query"] for rule in alerts(prometheus)]
    for query in [*panels.values(), *rules, *keda_queries()]:
        selectors = re.findall(r"(lorakeet_\w+)({[^}]*})?", query)
        labels = set()
        assert selectors, query
        for name, matchers in selectors:
            series = prometheus.series(name + matchers)
            assert series, f"nothing matches {name}{matchers}"
            labels.update(*series)
            for label, choices in re.findall(r'(\w+)=~"([\w|]+)"', matchers):
                # A disk that is off has no series.
                known = TIERS if label == "tier" else {each.get(label) for each in series}
                assert set(choices.split("|")) <= set(known), query
        for named in re.findall(r"\b(?:by|on|ignoring) ?\(([^)]*)\)", query):
            assert set(re.findall(r"\w+", named)) <= labels, query


def test_every_panel_has_numbers_and_the_labels_of_its_legend(prometheus, panels):
    empty = set()
    for (title, legend), query in panels.items():
        found = prometheus.api("query", query=query)["result"]
        if not any(math.isfinite(float(each["value"][1])) for each in found):
            empty.add(title)
        for each in found:
            assert set(re.findall(r"{{(\w+)}}", legend)) <= each["metric"].keys(), title
    assert empty == {"Disk faults"}


def test_only_the_alerts_with_a_cause_are_on_their_way(prometheus):
    def pending():
        return {rule["name"] for rule in alerts(prometheus) if rule["alerts"]}

    eventually(lambda: pending() == {"LorakeetPinUnmet", "LorakeetOverrideActive"})
    assert {rule["health"] for rule in alerts(prometheus)} == {"ok"}
    assert {a["annotations"]["summary"] for rule in alerts(prometheus) for a in rule["alerts"]} == {
        f"{WIDE} is not pinned as it asks: TooFewAgents",
        "kv.fast.enabled is overridden in pool default",
    }


def test_figures_are_right_with_two_routers_and_two_operators(release, prometheus, panels):
    first, second = release.routers()
    served = 'sum by (pod) (lorakeet_requests_total{outcome="ok"})'
    assert prometheus.values(served, by="pod") == {first.name: 3, second.name: 4}
    for name, total in {
        'requests_total{outcome="ok"}': 7,
        "prompt_tokens_total": 2 + 5 * len(PROMPTS[0]),
        "output_tokens_total": 7 * TOKENS,
    }.items():
        for prefix in ("lorakeet", "lorakeet_tenant", "lorakeet_adapter", "lorakeet_agent"):
            assert prometheus.values(f"sum({prefix}_{name})") == [total], (prefix, name)
    hits = 'kv_hit_tokens_total{tier="fast"}'
    assert prometheus.values(f"lorakeet_agent_{hits}") == [disk(release)["hitTokens"]]
    eventually(lambda: prometheus.values(f"lorakeet_{hits}") == [disk(release)["hitTokens"]] * 2)
    for title, wanted in {"Leaders": 1, "Pins unmet": 1, "Agents down": 0}.items():
        assert prometheus.values(panels[title, title]) == [wanted], title
    # The two replicas of the pin need an agent each.
    assert prometheus.values("lorakeet_pool_demand") == [2]
    (load,), (pins,), (in_use,) = map(prometheus.values, keda_queries())
    assert 0 < load < pins == 2 and in_use == 1


def in_code(markdown):
    return re.findall(r"`(\w+)`", markdown)


def test_the_manual_lists_exactly_the_metrics_and_labels_that_exist(pages):
    manual = (ROOT / "docs/guides/monitoring.md").read_text()
    for service, own in pages.items():
        section = re.search(rf"(?s)\n### {service.capitalize()}\n(.*?)(\n##|\Z)", manual)[1]
        prefix = re.search(r"Names start with `(\w+)`", section)[1]
        listed = [
            (name if name.startswith("lorakeet_") else prefix + name, kind, set(in_code(labels)))
            for kind, labels, names in re.findall(r"(?m)^\|([a-z]+)\|(.*?)\|(.*)", section)
            for name in in_code(names)
        ]
        kinds = metrics_in("".join(own))
        assert Counter((name, kind) for name, kind, _ in listed) == Counter(kinds.items())
        labels = {name: labels for name, _, labels in listed}
        common = {"le", "pool", "agent"} if service == "agent" else {"le"}
        for family in (each for page in own for each in text_string_to_metric_families(page)):
            name = family.name + "_total" * (family.type == "counter")
            for sample in family.samples:
                assert sample.labels.keys() - common == labels[name], name


def test_a_disk_is_switched_on_live_if_it_has_a_volume_and_else_refused(release, prometheus):
    (agent,) = release.kubelet.pods("agent")
    assert list(agent.mounts["/mnt/fast"].rglob("*.lkv")) and agent.restarts == 0
    refused = change(release, {"kv.cold.enabled": True})
    assert "set kv.cold.path" in refused.json()["error"]["fields"]["kv.cold.enabled"]
