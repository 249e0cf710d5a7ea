"""The workflows are linted, and the release's steps that need no registry are run."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from support.kube.release import CHART
from support.paths import ROOT

WORKFLOWS = ROOT / ".github/workflows"
RELEASE = yaml.safe_load((WORKFLOWS / "release.yaml").read_text())
JOBS = RELEASE["jobs"]
VERSION = yaml.safe_load((CHART / "Chart.yaml").read_text())["version"]


@pytest.fixture
def run_step(programs, tmp_path):
    """A function that runs a step as a runner does, in a copy of the chart."""
    shutil.copytree(CHART, tmp_path / "charts/lorakeet")

    def run_step(job, name, **variables):
        (script,) = (step["run"] for step in JOBS[job]["steps"] if step.get("name") == name)
        path = os.pathsep.join([str(Path(programs["helm"]).parent), os.defpath])
        environment = {"PATH": path, "HOME": str(tmp_path)} | variables
        command = ["bash", "-eo", "pipefail", "-c", script]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run_step


def test_actionlint_finds_nothing(programs):
    command = [programs["actionlint"], *WORKFLOWS.iterdir()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_only_jobs_that_attest_may_write_and_their_actions_are_pinned():
    assert RELEASE["permissions"] == {}
    for job in JOBS.values():
        actions = [step["uses"] for step in job.get("steps", []) if "uses" in step]
        assert all(re.search("@[0-9a-f]{40}$", action) for action in actions)
        writes = {scope for scope, level in job["permissions"].items() if level == "write"}
        attests = any(action.startswith("actions/attest@") for action in actions)
        assert writes == ({"packages", "id-token", "attestations"} if attests else set())


def test_a_tag_must_be_the_charts_version(run_step):
    assert run_step("version", "Check the tag", GITHUB_REF_NAME=f"v{VERSION}").returncode == 0
    refused = run_step("version", "Check the tag", GITHUB_REF_NAME="v99.0.0")
    assert refused.returncode == 1 and f"has the version {VERSION}" in refused.stdout


def test_the_packaged_chart_runs_the_images_that_are_pushed(run_step, programs, tmp_path):
    names = {"REGISTRY": "registry.example", "GITHUB_REPOSITORY_OWNER": "Some-One"}
    done = run_step("chart", "Package the chart", **names)
    assert done.returncode == 0, done.stderr
    command = [programs["helm"], "template", tmp_path / f"lorakeet-{VERSION}.tgz"]
    used = set(re.findall(r'image: "(.*lorakeet.*)"', subprocess.check_output(command, text=True)))
    built = JOBS["image"]["strategy"]["matrix"]["include"]
    assert used == {f"registry.example/some-one/{each['name']}:{VERSION}" for each in built}
    stages = re.findall(r"(?m)^FROM .* AS (\w+)$", (ROOT / "Dockerfile").read_text())
    assert {each["target"] for each in built} <= set(stages)
