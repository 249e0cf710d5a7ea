"""A pool on vLLM, as the chart renders it. Its commands run here, but its pod does not."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError

from lorakeet_core.config.settings import PoolSettings, Settings
from lorakeet_core.validation import explain
from lorakeet_node_agent.engines.vllm.arguments import (
    ENVIRONMENT,
    connector_argument,
    server_arguments,
)
from lorakeet_node_agent.engines.vllm.sizes import sizing_environment
from support.kube.release import CHART, yaml_blocks
from support.vllm.sidecar import Sidecar

GPU = "nvidia.com/gpu"
NO_RAM = {"ram": {"enabled": False, "size": "8Gi"}}
BIG_SLOTS = {"gpus": 0, "adapters": {"deviceSize": "8Gi"}}
SMALL = {"resources": {"limits": {"memory": "8Gi"}}}
SEGMENTS = [{"name": "PYTORCH_CUDA_ALLOC_CONF", "value": "a:1,expandable_segments:True"}]
TEXTS = ["--x=$(POD_IP)", "$$(HOME) $", '{"a": "<b> # c"}', "two\nlines\n", "", "no", "1e3", "é🦜"]
SIZES = ["1.5Gi", "10G", 4 * 10**9, 1536.9, "0.1Gi", "010Mi", ".5k", "7.", "1.25e+3Ki", "2E3"]
SIZES += ["0.99999999999999999999Gi", "6.9Ei", "1E"]
POOLS = {
    "default": {},
    "cpu": {"gpus": 0, "maxRank": 1, "kv": {"device": {"size": 0}, "ram": {"enabled": True}}},
    "half": {"gpus": 0, "dtype": "float16", "vllm": {"tensorParallelSize": 2}},
    "mig": {"gpus": 0, "vllm": {"resources": {"limits": {"nvidia.com/mig-3g.40gb": 1}}}},
    "disk": {"kv": NO_RAM, "resources": {"limits": {"memory": "4Gi"}}},
    "cumem": {"env": SEGMENTS, "vllm": {"extraArgs": ["--enable_cumem_allocator"]}},
    "split": {
        "slots": 3,
        "maxRank": 257,
        "maxSeqs": 4096,
        "maxModelLen": 2**21,
        "kv": {"ram": {"enabled": True, "size": 0}},
        "vllm": {"tensorParallelSize": 4},
    },
    "pinned": {"slots": "auto", "maxSeqs": "auto", "maxPinned": 40},
    "budget": {"maxSeqs": 7, "adapters": {"deviceSize": "20.5Gi"}},
    "piped": {"gpus": 4, "maxRank": 512, "vllm": {"tensorParallelSize": 2, "extraArgs": ["-pp=2"]}},
    "texts": {"model": "/mnt/weights/$(POD_NAME): #", "vllm": {"extraArgs": [*TEXTS, "port"]}},
    "neutral": {
        "kernels": "auto",
        "kv": {
            "restore": "auto",
            "ram": {"slots": 4096, "size": "4Gi", "freeFloor": "1024Mi"},
            "fast": {"enabled": False, "path": "/kv"},
            "cold": {"size": "20Gi"},
        },
    },
    "own": {
        "kind": "DaemonSet",
        "startupSeconds": 61,
        "resources": {"limits": {"cpu": 1, GPU: 1}},
        "vllm": {
            "image": {"tag": "mine"},
            "resources": {"limits": {"memory": "9Gi"}},
            "env": [{"name": "HF_TOKEN", "value": "own"}, {"name": "HOME", "value": "/mnt/model"}],
        },
    },
} | {
    f"size-{n}": {"kv": {"device": {"size": size}, "ram": {"enabled": True, "size": size}}}
    for n, size in enumerate(SIZES)
}
POOLS = {name: {"model": f"org/{name}", "engine": "vllm"} | pool for name, pool in POOLS.items()}
VALUES = {
    "pools": POOLS | {"torch": {"model": "org/torch"}},
    "adapterVolume": {"source": {"persistentVolumeClaim": {"claimName": "adapters"}}},
    "agent": {
        "env": [{"name": "HF_TOKEN", "value": "common"}, {"name": "VLLM_HOST_IP", "value": "::"}],
        "volumes": {"weights": {"persistentVolumeClaim": {"claimName": "w"}}, "fast": {}},
        "vllm": {"image": {"repository": "mirror/vllm"}, "env": [{"name": "A", "value": "1"}]},
    },
}
TELLING_VLLM = """
import json, os, sys, lorakeet_connector
print(json.dumps([sys.argv[1:], os.environ["PYTHONPATH"].split(":"), lorakeet_connector.__file__]))
"""


@pytest.fixture(scope="module")
def render(plane):
    def render(values, *options, chart=CHART, fails=False):
        arguments = ["vllm", chart, "--namespace=dry-run", "--values=-", "--set=crd.install=false"]
        text = json.dumps(values, ensure_ascii=False)
        return plane.run("helm", "template", *arguments, *options, text=text, fails=fails)

    return render


@pytest.fixture(scope="module")
def objects(render):
    return parse(render(VALUES))


def parse(text):
    return [body for body in yaml.load_all(text, yaml.CSafeLoader) if body]


def named(entries):
    assert len({entry["name"] for entry in entries}) == len(entries)
    return {entry["name"]: entry for entry in entries}


def workload_of(objects, pool):
    workloads = (body for body in objects if body["kind"] in ("StatefulSet", "DaemonSet"))
    return next(body for body in workloads if body["metadata"]["name"].endswith(f"-agent-{pool}"))


def pod_of(objects, pool):
    """Its spec, its vLLM and its agent."""
    pod = workload_of(objects, pool)["spec"]["template"]["spec"]
    _, vllm = pod["initContainers"]
    (agent,) = pod["containers"]
    return pod, vllm, agent


def settings_of(objects, suffix):
    configs = (body for body in objects if body["kind"] == "ConfigMap")
    (config,) = (body for body in configs if body["metadata"]["name"].endswith(suffix))
    return Settings.model_validate(yaml.safe_load(config["data"]["settings.yaml"]))


def own_programs(folder=None):
    return {"PATH": f"{folder or Path(sys.executable).parent}:{os.defpath}"}


def expanded(argument):
    """As the kubelet would, if every variable were set."""
    return re.sub(r"\$(\$|\([^)]*\))", lambda found: "$" if found[1] == "$" else "?", argument)


def test_vllm_gets_the_arguments_that_python_would_give_it(objects):
    of_operator = settings_of(objects, "-operator")
    for name, values in POOLS.items():
        pool = settings_of(objects, f"-agent-{name}").pool(name)
        assert pool == of_operator.pool(name) and pool.model == values["model"]
        assert pool.vllm.extra_args == values.get("vllm", {}).get("extraArgs", [])
        on_cpu = name in ("cpu", "half")
        wanted = server_arguments(pool, 8200, Path("/run/lorakeet/sockets"), on_cpu=on_cpu)
        _, vllm, agent = pod_of(objects, name)
        assert [expanded(each) for each in vllm["args"]] == [pool.model, *wanted], name
        variables = {each["name"]: each.get("value") for each in vllm["env"]}
        assert variables.items() >= sizing_environment(pool).items(), name
        assert "--vllm-url=http://127.0.0.1:8200" in agent["args"]


def test_a_pool_with_no_lower_tier_gets_no_connector_and_any_allocator(render, objects):
    pool = {"engine": "vllm", "kv": NO_RAM, "env": SEGMENTS}
    _, without, _ = pod_of(parse(render({"pools": {"default": pool}})), "default")
    _, with_a_disk, _ = pod_of(objects, "disk")
    added = set(with_a_disk["args"][1:]) - set(without["args"])
    assert added == {connector_argument("/run/lorakeet/sockets")}


def test_vllm_gets_the_pools_variables_and_no_token(objects):
    def variables(container):
        return {name: each.get("value") for name, each in named(container["env"]).items()}

    common = ENVIRONMENT | dict.fromkeys(["POD_NAME", "POD_IP", "NODE_NAME"])
    common |= {"LORAKEET_SLOT_MEMORY": "auto", "LORAKEET_MORE_SEQS": "224"}
    common |= {"HOME": "/tmp", "USER": "lorakeet", "HF_HOME": "/mnt/model", "HF_TOKEN": "common"}
    host = "LORAKEET_HOST_MEMORY"
    assert variables(pod_of(objects, "default")[1]) == common | {"A": "1", host: str(16 * 2**30)}
    pod, vllm, agent = pod_of(objects, "own")
    assert variables(vllm) == common | {
        "HF_TOKEN": "own",
        "HOME": "/mnt/model",
        host: str(9 * 2**30),
    }
    assert variables(agent)["HF_TOKEN"] == "common" and "HOME" not in variables(agent)
    accounts = {b["metadata"]["name"]: b for b in objects if b["kind"] == "ServiceAccount"}
    assert accounts[pod["serviceAccountName"]]["automountServiceAccountToken"] is False
    annotations = workload_of(objects, "own")["spec"]["template"]["metadata"]["annotations"]
    assert annotations["eks.amazonaws.com/skip-containers"] == vllm["name"]


def test_the_gpus_go_to_vllm_alone(objects):
    for name, count in {
        "default": 1,
        "cpu": 0,
        "half": 0,
        "split": 4,
        "piped": 4,
        "own": 1,
    }.items():
        pod, vllm, agent = pod_of(objects, name)
        assert vllm["resources"].get("limits", {}).get(GPU, 0) == count, name
        assert GPU not in json.dumps(agent)
        assert [each["key"] for each in pod.get("tolerations", [])] == [GPU] * bool(count)


def test_a_pools_own_keys_replace_the_common_ones(objects):
    _, common, _ = pod_of(objects, "default")
    _, own, agent = pod_of(objects, "own")
    assert (common["image"], own["image"]) == ("mirror/vllm:v0.32.0", "mirror/vllm:mine")
    assert common["resources"]["requests"] == {"cpu": "2", "memory": "16Gi"}
    assert own["resources"] == {"limits": {"memory": "9Gi", GPU: 1}}
    assert agent["image"].startswith("lorakeet-agent:")
    assert (
        agent["resources"]["limits"] == {"cpu": 1} and "cpu" not in agent["resources"]["requests"]
    )
    assert own["startupProbe"]["periodSeconds"] * own["startupProbe"]["failureThreshold"] == 65


def test_the_containers_share_only_the_volumes_and_the_sockets(objects):
    pod, vllm, agent = pod_of(objects, "default")
    assert vllm["restartPolicy"] == "Always" and "ports" not in vllm
    assert vllm["securityContext"] == agent["securityContext"]
    of_vllm, of_agent = (
        {mount["mountPath"]: mount["name"] for mount in each["volumeMounts"]}
        for each in (vllm, agent)
    )
    shared = {"/run/lorakeet", "/mnt/model", "/mnt/store", "/mnt/weights", "/mnt/fast"}
    assert {path for path, _ in of_vllm.items() & of_agent.items()} == shared
    assert set(of_vllm) == shared | {"/tmp", "/dev/shm"} and "/adapters" in of_agent
    assert [m["mountPath"] for m in vllm["volumeMounts"] if m.get("readOnly")] == ["/mnt/store"]
    volumes = named(pod["volumes"])
    assert {"store", *volumes} == {*of_vllm.values(), *of_agent.values()}
    assert volumes[of_vllm["/dev/shm"]]["emptyDir"]["medium"] == "Memory"
    assert "medium" not in volumes[of_vllm["/tmp"]]["emptyDir"]
    assert "medium" not in volumes[of_vllm["/run/lorakeet"]]["emptyDir"]


def test_a_common_kv_volume_is_a_kv_disk_on_both_engines(objects):
    pools = settings_of(objects, "-operator").pools
    assert pools["own"].kv == pools["torch"].kv
    assert pools["own"].kv.fast.path == "/mnt/fast" and pools["own"].kv.ram.enabled
    assert "--kv-folder=own-$(NODE_NAME)" in pod_of(objects, "own")[2]["args"]
    torch = workload_of(objects, "torch")["spec"]["template"]
    assert not re.search("initContainers|vllm-url|sockets|skip-containers", json.dumps(torch))


@pytest.fixture
def sidecar(objects):
    with Sidecar(pod_of(objects, "own")[0]) as sidecar:
        yield sidecar


@pytest.fixture
def health():
    class Health(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            self.send_response_only(server.status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Health) as server:
        server.paths = []
        server.status = 200
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("own_path", [{}, {"PYTHONPATH": "/own"}])
def test_a_new_vllm_finds_the_connector_and_no_mark_of_a_hang(objects, sidecar, tmp_path, own_path):
    pod, vllm, agent = pod_of(objects, "own")
    first = pod["initContainers"][0]
    assert first["image"] == agent["image"] and "restartPolicy" not in first
    assert first["volumeMounts"][0] in vllm["volumeMounts"]
    subprocess.run(sidecar.localised(first["command"]), env=os.environ | own_programs(), check=True)
    sidecar.hang_file.touch()
    (tmp_path / "vllm").write_text(f"#!{sys.executable} -S\n{TELLING_VLLM}")
    (tmp_path / "vllm").chmod(0o755)
    command = sidecar.localised(map(expanded, vllm["command"] + vllm["args"]))
    told = subprocess.check_output(command, env=own_programs(tmp_path) | own_path)
    arguments, paths, module = json.loads(told)
    assert arguments == ["serve", *command[len(vllm["command"]) :]]
    assert paths == [str(sidecar.shared), *own_path.values()]
    assert Path(module).is_relative_to(sidecar.shared)
    (events,) = (each for each in arguments if each.startswith("--kv-events-config"))
    assert Path(re.search('ipc://(.+?)"', events)[1]).parent.is_dir()
    assert not sidecar.hang_file.exists()


@pytest.mark.parametrize("probe", ["startupProbe", "livenessProbe"])
def test_the_probes_follow_vllms_health_and_ignore_proxies(sidecar, health, probe):
    # Asked as a proxy, it would see a whole URL.
    assert sidecar.passes(probe, health.url, http_proxy=health.url)
    health.status = 503
    assert not sidecar.passes(probe, health.url)
    assert health.paths == ["/health"] * 2


def test_the_agents_mark_restarts_a_healthy_vllm_unless_it_is_compiling(sidecar, health):
    (kernel := sidecar.tmp / "cache/kernel.o").parent.mkdir()
    kernel.touch()
    sidecar.make_quiet()
    assert sidecar.passes("livenessProbe", health.url)
    sidecar.hang_file.touch()
    assert not sidecar.passes("livenessProbe", health.url)
    assert sidecar.passes("startupProbe", health.url)
    # These times lie ahead, so that a slow machine cannot outlast them.
    for path in (kernel, sidecar.hang_file):
        os.utime(path, (0, time.time() + 3600))
    assert sidecar.passes("livenessProbe", health.url)
    os.utime(sidecar.hang_file, (0, time.time() - POOLS["own"]["startupSeconds"]))
    assert not sidecar.passes("livenessProbe", health.url)


def test_the_api_server_takes_them_at_the_restricted_level(plane, render, objects):
    (example,) = (block for block in yaml_blocks("guides/install.md") if "engine: vllm" in block)
    of_manual = parse(render(yaml.safe_load(example)))
    assert settings_of(of_manual, "-operator").pool("default").engine == "vllm"
    items = [workload_of(objects, name) for name in ("cpu", "texts", "own")]
    items.append(workload_of(of_manual, "default"))
    plane.ensure_namespace("dry-run")
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    plane.apply(text, "--dry-run=server", "--server-side", "--warnings-as-errors")


@pytest.mark.parametrize(
    "pool",
    [
        {"kernels": "torch"},
        {"maxRank": 513},
        {"engine": "torch", "vllm": {"tensorParallelSize": 2}},
        {"vllm": {"extraArgs": ["--seed=1", "--max_loras=2"]}},
        {"vllm": {"extraArgs": ["--no-enable-prefix-caching"]}},
        {"vllm": {"extraArgs": ["--kv-events-config.topic", "a"]}},
        {"vllm": {"extraArgs": ["-tp 2"]}},
        {"vllm": {"extraArgs": ["--watermark=0.1", "-sc.method=ngram", "--chat-templ=a"]}},
        {"vllm": {"extraArgs": ["--kv_events_conf.topic", "a"]}},
    ],
    ids=json.dumps,
)
def test_helm_refuses_what_the_services_would_and_in_their_words(render, pool):
    pool = {"model": "org/a", "engine": "vllm"} | pool
    with pytest.raises(ValidationError) as refusal:
        PoolSettings.model_validate(pool)
    complaint = re.sub(r"extraArgs\.\d+", "extraArgs", explain(refusal.value))
    assert f"pools.a.{complaint}" in render({"pools": {"a": pool}}, fails=True)


@pytest.mark.parametrize(
    ("pool", "complaint"),
    [
        ({"kv": {"fast": {"path": "kv"}}}, "kv.fast.path must be an absolute path"),
        ({"vllm": {"url": "http://127.0.0.1:8000"}}, "vllm.url is refused: the chart runs"),
        ({"vllm": {"eventsUrl": "ipc://a"}}, "vllm.eventsUrl is refused: the chart runs"),
        ({"vllm": {"replayUrl": "ipc://a"}}, "vllm.replayUrl is refused: the chart runs"),
        ({"vllm": {"python": "python3"}}, "vllm.python is refused: the chart runs"),
        ({"vllm": {"env": [{"name": "VLLM_HOST_IP"}]}}, "VLLM_HOST_IP is refused"),
        ({"vllm": {"image": {"tag": ""}}}, "vllm.image needs a tag"),
        ({"gpus": 2, "vllm": {"tensorParallelSize": 4}}, "vllm.tensorParallelSize needs 4"),
        ({"kv": {"device": {"size": "8Ei"}}}, "8Ei is too large"),
        ({"dtype": "float32"}, "pools.default.dtype float32 is refused: on a GPU"),
        (POOLS["mig"] | {"dtype": "float32"}, "dtype float32 is refused"),
        ({"env": SEGMENTS}, "vLLM takes no KV connector with expandable_segments:True"),
        ({"vllm": {"extraArgs": ["--use_replayssm"]}}, "no KV connector with --use-replayssm"),
        (
            POOLS["disk"] | {"kv": {"ram": {"size": "4Gi"}}},
            ": resources.limits.memory is 4Gi",
        ),
        (BIG_SLOTS | {"vllm": SMALL}, "vllm.resources.limits.memory is 8Gi, and must hold"),
        (BIG_SLOTS | SMALL | {"engine": "torch"}, "8Gi for adapters.deviceSize"),
        ({"slots": "many"}, "slots"),
        ({"engine": "torch", "gpus": 2}, "gpus: 2, but an agent on torch uses one"),
        ({"engine": "torch", "vllm": {"image": {"tag": "a"}}}, "vllm.image is refused: it needs"),
    ],
)
def test_helm_refuses_what_makes_no_sense_in_a_pod(render, pool, complaint):
    assert complaint in render({"pools": {"default": {"engine": "vllm"} | pool}}, fails=True)
