"""What the chart renders. The API server checks it, at the restricted Pod Security level."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest
import yaml

from lorakeet_core.config.settings import PoolSettings, Settings
from lorakeet_tools.files import ROOT
from lorakeet_tools.values_schema import Agent
from support.kube.release import CHART, yaml_blocks

EVERYTHING = {
    "pools": {
        "default": {
            "maxPinned": 0,
            "maxModelLen": 2**20,
            "idleAfter": "90s",
            "acceptedBaseModels": [],
            "chatTemplate": "{% for m in messages %}\n  # {{ m['role'] }}: \n{% endfor %}\n\n",
            "kv": {"device": {"size": 4 * 10**9}},
            "autoscaled": True,
            "volumes": {"store": {"claim": {"size": "100Gi", "storageClassName": "fast"}}},
        },
        "a-pool-with-a-name-that-is-as-long-as-any-name-of-a-pool-may-be": {
            "model": "/mnt/weights/x",
            "servedNames": ["no", "a: b # $(POD_IP) {{ c }}"],
            "kind": "DaemonSet",
            "gpus": 0,
            "image": {"tag": "cpu"},
            "resources": {"limits": {"cpu": 4}},
            "volumes": {"fast": {"claim": {"size": "1Ti"}}},
            "kv": {"fast": {"path": "/mnt/fast", "ttl": "1h"}, "cold": {"path": "/kv: #cold"}},
        },
        "7": {"model": "org/third", "replicas": 0, "maxUnavailable": 0},
    },
    "tenants": {"*": {"maxPins": 0}, "on": {"pools": ["7"], "maxPriority": -5}},
    "adapterVolume": {"source": {"persistentVolumeClaim": {"claimName": "a", "readOnly": True}}},
    "agent": {
        "nodeSelector": {"gpu": "true"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "volumes": {"weights": {"persistentVolumeClaim": {"claimName": "w"}}},
        "podLabels": {"team": "ml", "app.kubernetes.io/component": "other"},
        "podAnnotations": {"note": "a: b"},
        "env": [{"name": "HF_TOKEN", "value": "x"}],
        "runtimeClassName": "",
        "priorityClassName": "system-node-critical",
    },
    "image": {"digest": "sha256:" + "0" * 64},
    "imagePullSecrets": [{"name": "pull"}],
    "router": {"autoscaled": True, "service": {"type": "NodePort", "annotations": {"a": "1"}}},
    "networkPolicy": {"clients": [{"podSelector": {}}], "admins": [{"namespaceSelector": {}}]},
    "ingress": {"enabled": True, "className": "nginx", "host": "*.example.com", "tlsSecret": "t"},
}


@pytest.fixture
def render(plane, tmp_path):
    def render(values=None, *options, release="lorakeet", chart=CHART, fails=False):
        (path := tmp_path / "values.json").write_text(json.dumps(values or {}))
        arguments = [release, chart, "--namespace=dry-run", f"--values={path}", *options]
        return plane.run("helm", "template", *arguments, fails=fails)

    return render


def objects_of(text, *kinds):
    return [body for body in yaml.safe_load_all(text) if body and body["kind"] in kinds]


def settings_of(text):
    files = (
        config.get("data", {}).get("settings.yaml") for config in objects_of(text, "ConfigMap")
    )
    return [Settings.model_validate(yaml.safe_load(file)) for file in files if file]


def pools_of(text):
    workloads = objects_of(text, "StatefulSet", "DaemonSet")
    return {w["spec"]["selector"]["matchLabels"]["lorakeet.dev/pool"]: w for w in workloads}


@pytest.mark.parametrize(
    ("values", "options", "release"),
    [
        ({}, [], "lorakeet"),
        ({}, [f"--values={CHART / 'values-kind.yaml'}"], "trial"),
        (yaml.safe_load(yaml_blocks("guides/install.md")[0]), [], "lorakeet"),
        (yaml.safe_load(yaml_blocks("guides/kv.md")[0]), [], "lorakeet"),
        (yaml.safe_load(yaml_blocks("guides/memory.md")[0]), [], "lorakeet"),
        (EVERYTHING, [], "9.a-release-with-the-longest-name-that-helm-will-take"),
    ],
    ids=["defaults", "kind", "the manual's", "the tiers' page", "the memory page", "everything"],
)
def test_renders_are_identical_and_the_api_server_takes_them(
    plane, render, values, options, release
):
    text = render(values, *options, release=release)
    assert text == render(values, *options, release=release)
    plane.ensure_namespace("dry-run")
    plane.apply(text, "--dry-run=server", "--server-side", "--force-conflicts")
    assert settings_of(text)


def test_nothing_depends_on_the_cluster_or_on_chance(plane):
    plane.run("helm", "lint", "--strict", CHART)
    assert "checks.yaml" not in plane.run("helm", "template", CHART)
    for template in (CHART / "templates").iterdir():
        text = template.read_text()
        # This file renders nothing, so what it finds in the cluster can only refuse an upgrade.
        if template.name == "checks.yaml":
            text = text.replace("(lookup ", "(")
        for action in re.findall(r"(?s){{(?!-? ?/\*).*?}}", text):
            assert not re.search(
                r"\b(lookup|rand\w+|uuidv4|now|gen[A-Z]\w+|Capabilities)\b", action
            )


def test_settings_reach_the_services_as_they_were_written(render):
    configs = {c["metadata"]["name"]: c for c in objects_of(render(EVERYTHING), "ConfigMap")}
    settings = yaml.safe_load(configs["lorakeet-operator"]["data"]["settings.yaml"])
    (daemons,) = (pool for pool in settings["pools"].values() if "cold" in pool.get("kv", {}))
    assert daemons["kv"]["cold"].pop("maxSize") == "40Gi", "it lies on an emptyDir"
    setting_keys = {field.alias for field in PoolSettings.model_fields.values()}
    for name, pool in EVERYTHING["pools"].items():
        written = {key: value for key, value in pool.items() if key in setting_keys}
        assert written.items() <= settings["pools"][name].items()
    assert settings["tenants"] == EVERYTHING["tenants"]
    assert settings["sources"] == {"allowedPrefixes": ["hf://", "file:///adapters/{namespace}/"]}


def test_a_pool_takes_every_key_of_agent(render):
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())["agent"]
    assert set(defaults) == {field.alias for field in Agent.model_fields.values()}
    assert render({"pools": {"default": defaults}}) == render()


def test_pools_get_their_gpus_volumes_and_replicas(render):
    text = render(EVERYTHING)
    default, daemons, third = (pools_of(text)[name]["spec"] for name in EVERYTHING["pools"])
    router = next(d for d in objects_of(text, "Deployment") if "router" in d["metadata"]["name"])
    assert "replicas" not in default | daemons | router["spec"] and third["replicas"] == 0
    pod = default["template"]["spec"]
    cpu_pod = daemons["template"]["spec"]
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert [t["key"] for t in pod["tolerations"]] == ["spot", "nvidia.com/gpu"]
    assert pod["nodeSelector"] == {"gpu": "true"}
    assert "nvidia" not in json.dumps(cpu_pod) and "limits.cpu" in json.dumps(cpu_pod)
    assert cpu_pod["containers"][0]["image"] == "lorakeet-agent:cpu"
    (claim,) = default["volumeClaimTemplates"]
    assert (claim["metadata"]["name"], claim["spec"]["storageClassName"]) == ("store", "fast")
    mounts = {mount["mountPath"]: mount for mount in cpu_pod["containers"][0]["volumeMounts"]}
    assert {"/mnt/model", "/mnt/store", "/mnt/fast", "/mnt/weights"} < set(mounts)
    volumes = {volume.pop("name"): volume for volume in cpu_pod["volumes"]}
    assert volumes[mounts["/adapters"]["name"]] == EVERYTHING["adapterVolume"]["source"]
    assert mounts["/adapters"]["readOnly"] and "ephemeral" in volumes["fast"]
    assert volumes["store"] == {"emptyDir": {"sizeLimit": "51Gi"}}


def test_a_store_is_a_claim_that_fits_it_and_an_agent_that_asks_for_a_gpu_needs_one(render):
    mig = {"gpus": 0, "resources": {"limits": {"nvidia.com/mig-1g.10gb": 1}}}
    pools = {
        "default": {},
        "mig": {"model": "a", "adapters": {"diskSize": "1Ti"}} | mig,
        "cpu": {"model": "b", "adapters": {"diskSize": 10**9}, "gpus": 0},
        "vllm": {"model": "c", "engine": "vllm", "volumes": {"store": {"emptyDir": {}}}},
    }
    found = {}
    for name, pool in pools_of(render({"pools": pools})).items():
        claims = pool["spec"].get("volumeClaimTemplates", [])
        sizes = [claim["spec"]["resources"]["requests"]["storage"] for claim in claims]
        (agent,) = pool["spec"]["template"]["spec"]["containers"]
        found[name] = sizes, "--require-gpu" in agent["args"]
    assert found == {
        "default": (["25Gi"], True),
        "mig": (["1280Gi"], True),
        "cpu": (["25Gi"], False),
        "vllm": ([], False),
    }


@pytest.mark.parametrize(
    ("kv", "named", "on", "off"),
    [
        ({"ram": {"slots": 8}}, [], {}, {}),
        ({"fast": {"enabled": False, "path": "/a"}}, [], {}, {"fast": "fast"}),
        (None, ["cold"], {}, {"cold": "cold"}),
        ({"fast": {"enabled": True}}, ["cold"], {"fast": "fast"}, {"cold": "cold"}),
        (
            {"fast": {"enabled": True}, "cold": {"enabled": True}},
            [],
            {"fast": "fast", "cold": "cold"},
            {},
        ),
        (
            {"fast": {"path": "/mnt/store/kv"}, "cold": {"path": "/mnt/cold/x/"}},
            [],
            {"fast": "store", "cold": "cold"},
            {},
        ),
        (
            {"fast": {"path": "/kv"}, "cold": {"path": "/kv/"}},
            [],
            {"fast": "fast", "cold": "fast"},
            {},
        ),
        (
            {"fast": {"enabled": False, "path": "/kv"}, "cold": {"path": "/kv"}},
            [],
            {"cold": "cold"},
            {"fast": "cold"},
        ),
    ],
)
def test_each_kv_disk_that_is_on_or_could_be_lies_on_a_volume(render, kv, named, on, off):
    volumes = {name: {"emptyDir": {}} for name in named}
    text = render({"pools": {"default": {"kv": kv} if kv else {}}, "agent": {"volumes": volumes}})
    pod = pools_of(text)["default"]["spec"]["template"]["spec"]
    at = {m["mountPath"]: m["name"] for m in pod["containers"][0]["volumeMounts"]}
    assert len(at) == len(pod["containers"][0]["volumeMounts"])
    assert set(at.values()) == {"store", *(volume["name"] for volume in pod["volumes"])}
    of_agents, of_operator = (settings.pools["default"].kv for settings in settings_of(text))
    assert of_agents == of_operator and set(of_agents.disks) == set(on)
    assert on | off == {
        tier: next(name for path, name in at.items() if Path(disk.path).is_relative_to(path))
        for tier in ("fast", "cold")
        if (disk := getattr(of_agents, tier)).path
    }


def test_logs_and_tracing_become_variables_only_when_they_are_set(render):
    def variables(values):
        workloads = objects_of(render(values), "Deployment", "StatefulSet")
        return {
            container["name"]: {
                each["name"]: each["value"]
                for each in container["env"]
                if each["name"].startswith(("OTEL_", "LORAKEET_LOG_"))
            }
            for container in (w["spec"]["template"]["spec"]["containers"][0] for w in workloads)
        }

    assert not any(variables({}).values())
    logs = {"LORAKEET_LOG_FORMAT": "text", "LORAKEET_LOG_LEVEL": "debug"}
    tracing = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector:4318",
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0",
    }
    assert variables(
        {
            "logs": {"format": "text", "level": "debug"},
            "tracing": {"endpoint": "http://collector:4318", "sampleRatio": 0},
        }
    ) == {"router": logs | tracing, "agent": logs | tracing, "operator": logs, "redis": {}}


def test_a_change_restarts_only_the_pools_that_it_concerns(render):
    values = {"pools": {"second": {"model": "org/second"}}}
    before = pools_of(render(values))
    after = pools_of(render(values, "--set=pools.second.slots=4,tenants.a.maxPins=1"))
    assert after["default"] == before["default"] and after["second"] != before["second"]
    assert list(pools_of(render(values, "--set=pools.default=null"))) == ["second"]


def test_a_host_path_is_possible_and_is_all_that_breaks_the_restricted_level(plane, render):
    text = render({"agent": {"volumes": {"fast": {"hostPath": {"path": "/nvme"}}}}})
    plane.ensure_namespace("dry-run")
    strict = ["--dry-run=server", "--server-side", "--force-conflicts", "--warnings-as-errors"]
    (warning,) = re.findall("Warning: .*", plane.apply(text, *strict, fails=True))
    assert warning.endswith('(volume "fast" uses restricted volume type "hostPath")')


def test_the_crd_survives_helm_and_argo_cd(render):
    (crd,) = objects_of(render(), "CustomResourceDefinition")
    assert crd == yaml.safe_load((ROOT / "crds/adapters.yaml").read_text())
    assert crd["metadata"]["annotations"] == {
        "helm.sh/resource-policy": "keep",
        "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
    }
    assert not objects_of(render({"crd": {"install": False}}), "CustomResourceDefinition")


def allowed_calls(text):
    """Who may reach each pod's ports. `prometheus` is any peer in another namespace."""
    pods = {
        w["spec"]["template"]["spec"]["containers"][0]["name"]: w["spec"]["template"]["metadata"]
        for w in objects_of(text, "Deployment", "StatefulSet")
    }

    def selected(selector):
        if "namespaceSelector" in selector:
            return {"prometheus"}
        wanted = selector["podSelector"].get("matchLabels", {}).items()
        return {name for name, pod in pods.items() if wanted <= pod["labels"].items()}

    allowed = {}
    for policy in objects_of(text, "NetworkPolicy"):
        (target,) = selected(policy["spec"])
        allowed[target] = {
            rule["ports"][0]["port"]: set().union(*map(selected, rule.get("from", []))) or "anyone"
            for rule in policy["spec"].get("ingress", [])
        }
    return allowed


def test_network_policies_let_in_exactly_the_calls_that_are_made(render):
    assert allowed_calls(render()) == {
        "operator": {8080: {"router"}},
        "agent": {8100: {"operator", "router", "agent"}},
        "redis": {6379: {"operator", "router"}},
        "router": {8000: "anyone", 8001: {"operator", "router", "agent", "redis"}},
    }


def test_the_manuals_values_let_prometheus_reach_all_three_services_and_not_redis(render):
    text = render(yaml.safe_load(yaml_blocks("guides/monitoring.md")[0]))
    reached = {
        (pod, port)
        for pod, ports in allowed_calls(text).items()
        for port, callers in ports.items()
        if "prometheus" in callers
    }
    assert reached == {("router", 8001), ("agent", 8100), ("operator", 8080)}
    found = objects_of(text, "ServiceMonitor", "PrometheusRule")
    assert [each["metadata"]["labels"]["release"] for each in found] == [
        "kube-prometheus-stack"
    ] * 4


def dashboard_of(text):
    (config,) = (c for c in objects_of(text, "ConfigMap") if "dashboard" in c["metadata"]["name"])
    (dashboard,) = map(json.loads, config["data"].values())
    return config["metadata"], dashboard


def test_monitors_alerts_and_the_dashboard_agree_on_the_installation(render):
    assert not objects_of(render(), "ServiceMonitor", "PrometheusRule")
    grafana = {"enabled": True, "labels": {"board": "yes"}, "annotations": {"folder": "ML"}}
    text = render(
        {
            "serviceMonitor": {"enabled": True, "installation": "eu.1"},
            "prometheusRule": {"enabled": True, "without": ["LorakeetOverrideActive"]},
            "grafanaDashboard": grafana,
        }
    )
    endpoints = [m["spec"]["endpoints"][0] for m in objects_of(text, "ServiceMonitor")]
    assert [each["relabelings"][0]["replacement"] for each in endpoints] == ["eu.1"] * 3
    assert sum("authorization" in each for each in endpoints) == 1
    rules = objects_of(text, "PrometheusRule")[0]["spec"]["groups"][0]["rules"]
    assert len(rules) == 9 and "LorakeetOverrideActive" not in {rule["alert"] for rule in rules}
    for matchers in re.findall(r"lorakeet_\w+({[^}]*})?", " ".join(r["expr"] for r in rules)):
        assert 'installation="eu.1"' in matchers
    metadata, dashboard = dashboard_of(text)
    assert metadata["labels"]["board"] == "yes" and "grafana_dashboard" not in metadata["labels"]
    assert metadata["annotations"] == grafana["annotations"]
    assert dashboard["templating"]["list"][1]["current"]["value"] == "eu.1"
    metadata, other = dashboard_of(render({"grafanaDashboard": {"enabled": True}}))
    assert metadata["labels"]["grafana_dashboard"] == "1" and other["uid"] != dashboard["uid"]


def test_values_that_are_reused_from_the_first_chart_render_the_same(render, tmp_path):
    """`helm upgrade --reuse-values` takes the old chart's defaults in place of the new one's."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(Path(__file__).with_name("values-1b6cf5a.yaml"), chart / "values.yaml")
    switches = ("serviceMonitor", "prometheusRule", "grafanaDashboard")
    turned_on = {key: {"enabled": True} for key in switches}
    turned_on["tracing"] = {"endpoint": "http://collector:4318"}
    turned_on["pools"] = {"second": {"model": "org/second", "engine": "vllm"}}
    old_requests = (
        "--set=agent.resources.requests.memory=4Gi,agent.vllm.resources.requests.memory=8Gi,"
        "router.resources.requests.memory=512Mi"
    )
    for own in ({}, turned_on):
        assert render(own, chart=chart) == render(own, old_requests)


@pytest.mark.parametrize("auth", [None, {"requireKeys": None}])
def test_a_null_in_the_values_does_not_turn_keys_off(render, auth):
    assert render({"auth": auth}) == render()


def test_the_notes_say_how_to_open_the_dashboard(plane):
    own = "--set=auth.adminTokenSecret.name=mine,crd.install=false"
    text = plane.run("helm", "install", "notes", CHART, "--dry-run=client", own)
    notes = text.partition("\nNOTES:")[2]
    assert "http://127.0.0.1:8001/ui" in notes
    assert "port-forward service/lorakeet-notes-admin 8001" in notes
    assert "get secret mine -o go-template='{{index .data \"token\" | base64decode}}'" in notes


def test_routes_suit_long_streams_and_the_monitor_finds_the_admin_port(render):
    text = render(
        {
            "streamTimeoutSeconds": 900,
            "ingress": {"enabled": True},
            "httpRoute": {"enabled": True, "parentRefs": [{"name": "gateway"}]},
            "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
        }
    )
    (ingress,), (route,), (monitor, *_) = (
        objects_of(text, kind) for kind in ("Ingress", "HTTPRoute", "ServiceMonitor")
    )
    nginx = {key.split("/")[1]: value for key, value in ingress["metadata"]["annotations"].items()}
    assert (nginx["proxy-buffering"], nginx["proxy-read-timeout"]) == ("off", "900")
    assert route["spec"]["rules"][0]["timeouts"] == {"request": "900s"}
    published = ["/v1", "/tokenize", "/detokenize"]
    assert [path["path"] for path in ingress["spec"]["rules"][0]["http"]["paths"]] == published
    assert [match["path"]["value"] for match in route["spec"]["rules"][0]["matches"]] == published
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    (service,) = (
        s for s in objects_of(text, "Service") if wanted <= s["metadata"]["labels"].items()
    )
    assert [port["name"] for port in service["spec"]["ports"]] == [
        monitor["spec"]["endpoints"][0]["port"]
    ]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    token = monitor["spec"]["endpoints"][0]["authorization"]["credentials"]
    assert token == {
        "name": objects_of(text, "Secret")[0]["metadata"]["name"],
        "key": "read-token",
    }


@pytest.mark.parametrize(
    ("assignment", "complaint"),
    [
        ("pools.default.slot=4", "slot"),
        ("pools.default.slots=0", "slots"),
        ("pools.default.kv.device.size=2Gb", "size"),
        ("pools.default.kv.cold.path=kv", "kv.cold.path must be an absolute path"),
        ("pools.default.kv.fast.dailyBudget=1Ti", "dailyBudget"),
        ("pools.default.idleAfter=soon", "idleAfter"),
        ("pools.default.slots=8,pools.default.maxPinned=8", "maxPinned must be below slots (8)"),
        ("pools.default.kind=Deployment", "kind"),
        ("pools.default=null", "pools"),
        ("pools.big.slots=4", "model"),
        ("pools.Big.model=x", "Big"),
        ("pools.twin.model=HuggingFaceTB/SmolLM2-135M-Instruct", "different servedNames"),
        ("tenants.a.pools={big}", "names big, which is not a pool"),
        ("tenants.a.maxPriority=1001", "maxPriority"),
        ("sources.allowedPrefixes={/adapters}", "allowedPrefixes"),
        ("agent.volumes.store.claim.class=x", "not class"),
        ("tenants.a.tokensPerMinute=0", "tokensPerMinute"),
        ("tenants.a.maxWait=0s", "maxWait"),
        ("routing.policy=random", "policy"),
        ("operator.readSecrets=false", "auth.requireKeys=false"),
        ("routers.replicas=3", "routers"),
        ("logs.format=xml", "format"),
        ("tracing.endpoint=collector:4318", "endpoint"),
        ("tracing.sampleRatio=2", "sampleRatio"),
        ("serviceMonitor.installation=a b", "installation"),
        ("prometheusRule.enabled=true,prometheusRule.without={Pin}", "Pin, which is not an alert"),
        ("grafanaDashboard.folder=ML", "folder"),
        ("redis.url=host:6379", "url"),
        ("redis.url=redis://:password@host", "url"),
        ("redis.caSecret.name=ca", "rediss://"),
        ("httpRoute.enabled=true", "must name a Gateway"),
    ],
)
def test_a_bad_value_is_named_before_anything_is_installed(render, assignment, complaint):
    assert complaint in render({}, f"--set={assignment}", fails=True)


def test_the_chart_has_the_version_of_the_package():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert chart["version"] == chart["appVersion"] == version
