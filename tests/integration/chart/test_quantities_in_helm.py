"""The chart reads sizes and durations as the services do."""

import json
import shutil
import subprocess

import pytest
import yaml

from lorakeet_core.quantities import DURATION_UNITS, SIZE_UNITS, parse_duration, parse_size
from support.kube.release import CHART
from support.programs import find_programs

NUMBERS = ["1", "07 ", "1.1", ".5  ", "3."]
EACH_SPELLING = """
{{- $read := dict "sizes" list "durations" list }}
{{- range $kind, $template := dict "sizes" "lorakeet.bytes" "durations" "lorakeet.seconds" }}
{{- range get $.Values $kind }}
{{- $_ := set $read $kind (append (get $read $kind) (include $template .)) }}
{{- end }}
{{- end }}
{{ toYaml $read }}
"""


def helm(values, chart=CHART):
    command = [find_programs()["helm"], "template", "x", chart, "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def test_helm_agrees_with_python_on_every_spelling(tmp_path):
    (tmp_path / "templates").mkdir()
    for name in ("Chart.yaml", "templates/_settings.tpl", "templates/_quantities.tpl"):
        shutil.copy(CHART / name, tmp_path / name)
    (tmp_path / "templates/read.yaml").write_text(EACH_SPELLING)
    sizes = [number + unit for number in NUMBERS for unit in SIZE_UNITS]
    sizes += [0, 4 * 10**12, 1536.9, "1.25e+3 KiB", "2E3", "0.99999999999999999999GiB"]
    durations = [number + unit for number in NUMBERS for unit in [*DURATION_UNITS, ""]]
    durations += [0, 0.25, 10**7, "1h30m", "1 day 12 hours", "1m1ms", " 1w 2d "]
    result = helm({"sizes": sizes, "durations": durations}, tmp_path)
    assert not result.returncode, result.stderr
    read = yaml.safe_load(result.stdout)
    assert list(map(int, read["sizes"])) == list(map(parse_size, sizes))
    assert list(map(float, read["durations"])) == pytest.approx(
        list(map(parse_duration, durations)), rel=1e-12, abs=0
    )


def test_kubernetes_gets_only_what_it_can_read():
    def values(size, minute, limit):
        resources = {"requests": {"memory": size, "cpu": "500m"}, "limits": {"memory": limit}}
        pool = {"engine": "vllm", "resources": resources, "vllm": {"resources": resources}}
        pool["volumes"] = {"a": {"claim": {"size": size}}, "b": {"emptyDir": {"sizeLimit": size}}}
        grace = {"terminationGracePeriodSeconds": minute}
        return {
            "pools": {"default": pool},
            "agent": grace | {"startupSeconds": minute},
            "router": grace | {"resources": resources},
            "operator": {"resyncSeconds": minute},
            "serviceMonitor": {"enabled": True, "interval": str(minute)},
            "ingress": {"enabled": True},
            "httpRoute": {"enabled": True, "parentRefs": [{"name": "a"}]},
            "streamTimeoutSeconds": minute,
        }

    written = helm(values("20 GB", "1 min", "32212254720000m"))
    plain = helm(values(20 * 10**9, 60, 30 * 2**30))
    assert not written.stderr + plain.stderr
    assert written.stdout == plain.stdout
    for line in ('storage: "20000000000"', "cpu: 500m", 'interval: "60s"', "--drain-seconds=58"):
        assert line in written.stdout


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("pools.default.adapters.diskSize", "5m", "KEY: '5m' is not a size such as 512MiB"),
        ("sources.maxSize", "3Gb", "KEY: '3Gb' is not a size"),
        ("pools.default.kv.ram.size", -1, "KEY: '-1' is not a size"),
        ("pools.default.kv.cold.ttl", "1M", "KEY: '1M' is not a duration such as 30s"),
        ("tenants.a.maxWait", "0 days", "KEY of 0 would let no adapter load"),
        ("agent.startupSeconds", "9s", "KEY: '9s' should be whole seconds, at least 10"),
        ("router.terminationGracePeriodSeconds", 10.5, "KEY: '10.5' should be whole seconds"),
        ("streamTimeoutSeconds", "2d", "at least 1 and at most 99999"),
        ("router.resources.limits.memory", "512m", "memory: '512m' is not a size"),
        ("agent.volumes.fast.claim.size", "lots", "'lots' is not a size"),
    ],
)
def test_a_bad_one_is_named_in_plain_words(key, value, complaint):
    for part in reversed(key.split(".")):
        value = {part: value}
    said = helm(value).stderr
    assert complaint.replace("KEY", key) in said and "[0-9]" not in said
