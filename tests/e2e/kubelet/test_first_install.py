"""What a new user meets, and what the images hold."""

import json
import re
import subprocess

import pytest
import yaml

from lorakeet_router.admin.app import FOLDER
from support.kube.release import QUESTION, SMALL_POOL, answer
from support.paths import ROOT

pytestmark = pytest.mark.kubelet
# A probe fails while its pod starts, and a pod waits a moment for its claim.
PASSING_WARNINGS = {"Unhealthy", "FailedScheduling"}


@pytest.fixture(scope="module")
def release(install):
    kind = yaml.safe_load((ROOT / "charts/lorakeet/values-kind.yaml").read_text())
    with install(kind, {"pools": {"default": SMALL_POOL | {"kernels": "auto"}}}) as release:
        yield release


def test_the_install_is_quiet(release):
    events = [event for pod in release.kubelet.pods() for event in pod.events]
    assert "Pulled" in {each["reason"] for each in events}
    warnings = [each for each in events if each["type"] == "Warning"]
    assert [each["message"] for each in warnings if each["reason"] not in PASSING_WARNINGS] == []
    assert not any(pod.restarts for pod in release.kubelet.pods())


def test_the_commands_that_helm_prints_work(release, tiny_adapters, references, tmp_path):
    release.put_files("default/my-adapter", tiny_adapters["a"])
    commands = "\n".join(re.findall(r"(?m)^  +\S.*", release.notes.partition("--watch")[2]))
    request = {"model": "my-adapter", "messages": QUESTION, "temperature": 0, "max_tokens": 12}
    script = f"""
        cd {tmp_path}
        trap 'kill $(jobs -p)' EXIT
        exec >printed
        {commands}
        curl --fail http://127.0.0.1:8000/v1/chat/completions --json "$REQUEST" -o chat \\
          -H "Authorization: Bearer $KEY"
        curl --fail --retry 9 --retry-connrefused http://127.0.0.1:8001/admin/state -o state \\
          -H "Authorization: Bearer $TOKEN"
    """
    token = release.secret("admin-token")
    release.plane.shell(script, REQUEST=json.dumps(request), TOKEN=token)
    printed = (tmp_path / "printed").read_text()
    assert '"object":"chat.completion"' in printed and token in printed
    (choice,) = json.loads((tmp_path / "chat").read_text())["choices"]
    assert choice["message"]["content"] == answer(references["a"])
    (adapter,) = json.loads((tmp_path / "state").read_text())["adapters"]
    assert (adapter["name"], adapter["ready"]) == ("default/my-adapter", True)


def test_a_router_has_every_file_of_the_dashboard(release):
    for file in FOLDER.iterdir():
        served = release.http.get(f"http://{release.routers()[0].ip}:8001/ui/{file.name}")
        assert served.content == file.read_bytes()


def test_the_slim_image_has_the_connector_and_no_torch(release):
    router = release.routers()[0]
    script = "lorakeet agent --config=/dev/null --name=me --state-dir=/tmp 2>&1 || true"
    assert "torch is missing" in router.run("sh", "-c", script)
    copied = router.run("sh", "-c", "lorakeet connector /tmp/c && ls /tmp/c/lorakeet_connector")
    assert "connector.py" in copied


def test_the_agent_image_compiles_its_kernels_and_has_the_example(release):
    agent = release.kubelet.pods("agent")[0]
    assert "kernels: " in agent.output and "plain torch" not in agent.output
    adapter = yaml.safe_load((ROOT / "examples/kubernetes/adapter.yaml").read_text())
    folder = adapter["spec"]["source"]["uri"].removeprefix("file://")
    pirate = ROOT / "examples/lorakeet_examples/pirate"
    expected = subprocess.check_output("sha256sum *", shell=True, cwd=pirate, text=True)
    assert agent.run("sh", "-c", f"cd {folder} && sha256sum *") == expected
