"""Requests, sizes and the limits of emptyDirs follow from each other."""

import json
import subprocess
from dataclasses import dataclass

import pytest
import yaml

from lorakeet_connector.messages import HOST_MEMORY
from lorakeet_core.config.overrides import validate_overrides
from lorakeet_core.config.settings import GIB, PoolSettings, Settings
from lorakeet_core.quantities import parse_size
from lorakeet_node_agent.kv.options import DEFAULT_DEVICE_BYTES
from support.kube.release import CHART

MIB = 1024**2
CPU = {"gpus": 0}
VLLM = {"engine": "vllm"}
EMPTY = {"emptyDir": {}}


def limited(memory):
    return {"resources": {"requests": {"cpu": 1}, "limits": {"memory": memory}}}


LIMITS = ["800Mi", "1000M", "2Gi", "11Gi"]
POOLS = {
    "default": {},
    "cpu": CPU,
    "vllm": VLLM,
    "vllm-cpu": VLLM | CPU,
    "large": {"kv": {"ram": {"size": "128Gi"}, "fast": {"enabled": True, "size": "900Gi"}}},
    "weights": CPU | {"modelSize": "16Gi"},
    "widened": CPU | {"modelSize": "16Gi", "kernels": "torch"},
    "split": VLLM | {"adapters": {"deviceSize": "10Gi"}, "vllm": {"tensorParallelSize": 4}},
    "roomy": CPU | limited("64Gi"),
    "guaranteed": {"resources": {"limits": {"cpu": 4, "memory": "64Gi"}}},
    "partly-set": CPU | limited("4Gi") | {"modelSize": "1Gi", "kv": {"ram": {"size": "2Gi"}}},
    "vllm-limited": VLLM | CPU | limited("2Gi") | {"vllm": limited("4Gi")},
    "requested": CPU | {"resources": {"requests": {"memory": "1Gi"}}},
    "shared": {
        "kind": "DaemonSet",
        "kv": {"fast": {"path": "/mnt/store/kv"}, "cold": {"path": "/tmp", "maxSize": "1Ti"}},
    },
    "named": {
        "kv": {"fast": {"enabled": True}},
        "volumes": {
            "model": {"emptyDir": {"sizeLimit": "3Gi"}},
            "fast": {"claim": {"size": "1Ti"}},
            "cold": {},
            "other": EMPTY,
        },
    },
} | {f"limit-{n}": CPU | limited(limit) for n, limit in enumerate(LIMITS)}


@dataclass
class Pool:
    settings: PoolSettings
    pod: dict

    def container(self, name):
        containers = self.pod["containers"] + self.pod.get("initContainers", [])
        return next(each for each in containers if each["name"] == name)

    def request(self, container="agent", resource="memory"):
        return parse_size(self.container(container)["resources"]["requests"][resource])

    def limit(self, volume):
        (found,) = (each for each in self.pod["volumes"] if each["name"] == volume)
        return parse_size(found["emptyDir"]["sizeLimit"])

    def caches(self, *, on_cpu):
        """Return what the sizes let the agent's own container hold."""
        kv = self.settings.kv
        adapters = self.settings.adapters
        size = kv.ram.size + kv.ram.free_floor + adapters.ram_size
        if on_cpu:
            size += kv.device.size or DEFAULT_DEVICE_BYTES
            size += adapters.device_size or adapters.ram_size
        return size


@pytest.fixture(scope="module")
def helm(programs):
    def helm(values, *verb):
        command = [programs["helm"], *(verb or ["template"]), "a", CHART, "--values=-"]
        text = json.dumps(values | {"crd": {"install": False}})
        return subprocess.run(command, input=text, text=True, capture_output=True)

    return helm


@pytest.fixture(scope="module")
def objects(helm):
    done = helm({"pools": {name: {"model": name} | pool for name, pool in POOLS.items()}})
    assert not done.returncode, done.stderr
    return [body for body in yaml.load_all(done.stdout, yaml.CSafeLoader) if body]


@pytest.fixture(scope="module")
def pools(objects):
    def find(suffix, *kinds):
        named = (body for body in objects if body["metadata"]["name"].endswith(suffix))
        return next(body for body in named if body["kind"] in kinds)

    def settings(suffix):
        text = find(suffix, "ConfigMap")["data"]["settings.yaml"]
        return Settings.model_validate(yaml.safe_load(text))

    of_operator = settings("-operator")
    pools = {}
    for name in POOLS:
        assert settings(f"-agent-{name}").pool(name) == of_operator.pool(name)
        workload = find(f"-agent-{name}", "StatefulSet", "DaemonSet")
        pools[name] = Pool(of_operator.pool(name), workload["spec"]["template"]["spec"])
    return pools


def test_a_default_pod_requests_more_than_its_sizes_and_as_the_manual_says(pools):
    for name, gibibytes in {"default": 9, "cpu": 12, "vllm": 8, "vllm-cpu": 8}.items():
        pool = pools[name]
        assert pool.settings == PoolSettings(model=name, engine=pool.settings.engine)
        assert pool.request() == gibibytes * GIB >= pool.caches(on_cpu=name == "cpu") + 2 * GIB
    assert [pools[name].request("vllm") for name in ("vllm", "vllm-cpu")] == [16 * GIB, 12 * GIB]


def test_a_request_grows_with_the_sizes(pools):
    # The disk's queue takes a further 1Gi.
    assert pools["large"].request() - pools["default"].request() == (128 - 4 + 1) * GIB
    assert pools["weights"].request() - pools["cpu"].request() == (16 - 1) * GIB
    assert pools["widened"].request() - pools["weights"].request() == 16 * GIB
    split = pools["split"]
    assert split.request("vllm") == 4 * (8 + 10) * GIB == split.limit("lorakeet-vllm-shm")
    variable = {"name": HOST_MEMORY, "value": str(split.request("vllm"))}
    assert variable in split.container("vllm")["env"]


def test_sizes_that_are_not_set_shrink_to_fit_a_limit(pools):
    caches = []
    for n, limit in enumerate(map(parse_size, LIMITS)):
        pool = pools[f"limit-{n}"]
        caches.append(pool.caches(on_cpu=True))
        assert limit / 4 < caches[-1] <= limit - 512 * MIB
        assert limit - MIB < pool.request() <= limit
    assert caches == sorted(set(caches))
    partly = pools["partly-set"]
    assert partly.settings.kv.ram.size == 2 * GIB
    assert partly.caches(on_cpu=True) <= 4 * GIB - 1 * GIB - 512 * MIB
    on_vllm = pools["vllm-limited"]
    assert on_vllm.caches(on_cpu=False) <= 2 * GIB - 512 * MIB
    assert on_vllm.settings.kv.device.size < 1 * GIB
    assert on_vllm.settings.adapters.device_size is None


def test_a_roomy_limit_changes_no_size_and_limits_alone_stay_the_requests(pools):
    assert pools["roomy"].settings == PoolSettings(model="roomy")
    assert pools["roomy"].request() == pools["cpu"].request()
    assert set(pools["guaranteed"].container("agent")["resources"]["requests"]) == {
        "ephemeral-storage"
    }


def test_a_small_request_shrinks_only_the_ram_tier_and_is_warned_of(pools, helm):
    pool = pools["requested"]
    assert pool.request() == 1 * GIB
    assert pool.settings == PoolSettings(model="requested", kv={"ram": {"size": "32Mi"}})
    values = {"pools": {"tight": {"model": "a"} | POOLS["requested"]}}
    notes = helm(values, "install", "--dry-run=client").stdout.partition("\nNOTES:")[2]
    assert "pools.tight: resources.requests.memory is 1Gi, and must hold at least" in notes
    assert "pools.default" not in notes


@pytest.mark.parametrize(
    ("pool", "complaint"),
    [
        (
            limited("4Gi") | {"kv": {"ram": {"size": "4Gi"}}},
            "pools.default: resources.limits.memory is 4Gi, and must hold at least 4768Mi: 512Mi "
            "for the agent itself, 32Mi for adapters.ramSize, 4Gi for kv.ram.size, 128Mi for "
            "kv.ram.freeFloor. Raise the limit, or lower a size",
        ),
        (CPU | limited("8Gi") | {"modelSize": "16Gi"}, "16Gi for the weights (modelSize)"),
        (
            VLLM | {"adapters": {"deviceSize": "8Gi"}, "gpus": 2, "vllm": limited("16Gi")},
            "vllm.resources.limits.memory is 16Gi, and must hold at least 17Gi: on each of 2 ranks",
        ),
    ],
)
def test_sizes_that_cannot_fit_a_limit_are_refused_with_their_sum(helm, pool, complaint):
    assert complaint in helm({"pools": {"default": pool}}).stderr


def test_every_empty_dir_has_a_limit(objects):
    pods = [
        body["spec"]["template"]["spec"] for body in objects if "template" in body.get("spec", {})
    ]
    volumes = [volume for pod in pods for volume in pod.get("volumes", []) if "emptyDir" in volume]
    assert {"tmp", "model", "store", "lorakeet-vllm-shm"} < {volume["name"] for volume in volumes}
    assert all(parse_size(volume["emptyDir"]["sizeLimit"]) for volume in volumes)


def test_a_limit_holds_all_that_shares_the_volume_and_any_model(pools):
    assert pools["default"].limit("model") > 1024 * GIB
    assert pools["split"].limit("model") > 4096 * GIB
    assert 32 * GIB < pools["weights"].limit("model") < 48 * GIB
    shared = pools["shared"]
    kv = shared.settings.kv
    assert shared.limit("store") > 2 * shared.settings.adapters.disk_size + kv.fast.max_size
    assert shared.limit("lorakeet-tmp") > kv.cold.max_size == 1024 * GIB
    assert pools["named"].limit("model") == 3 * GIB


def test_no_live_change_takes_a_disk_past_its_empty_dir(pools):
    large = pools["large"]
    assert large.limit("fast") > 1800 * GIB
    assert validate_overrides(large.settings, {"kv.fast.size": "1800Gi"})[1] == {}
    _, refusals = validate_overrides(large.settings, {"kv.fast.size": "1801Gi"})
    assert "over its maxSize" in refusals["kv.fast.size"]
    # Its `fast` is a claim, and its `cold` an emptyDir that can be switched on live.
    sizes = {"kv.fast.size": "1Ti", "kv.cold.size": "1Ti"}
    assert list(validate_overrides(pools["named"].settings, sizes)[1]) == ["kv.cold.size"]


def test_sizes_that_are_set_and_lie_on_an_empty_dir_are_requested_as_storage(pools):
    wanted = {"default": 1, "large": 901, "weights": 17, "shared": 1, "named": 1}
    assert {
        name: pools[name].request("agent", "ephemeral-storage") / GIB for name in wanted
    } == wanted
