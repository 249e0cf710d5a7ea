"""Follows docs/tutorial.md with the page's own YAML and commands, and expects what it shows."""

import os
import re
import subprocess
from pathlib import Path

from support.cluster import LORAKEET, Cluster, eventually
from support.paths import ROOT

FENCED = r"(?s)```(\w+)\n(.*?)```"


def shows(output, excerpt):
    """Return whether the output has the excerpt's lines in order, however they are spaced."""
    lines = (r"\s+".join(map(re.escape, line.split())) for line in excerpt.splitlines())
    return re.search(".*".join(lines), output, re.DOTALL) is not None


class Terminal:
    """The reader's second terminal. It keeps shell functions, and calls the cluster's ports."""

    def __init__(self, cluster, folder):
        self._cluster = cluster
        self._folder = folder
        self._functions = ""

    def run(self, commands):
        script = self._functions + commands
        self._functions += "".join(re.findall(r"(?ms)^\w+\(\) {.*?^}\n", commands))
        script = script.replace("http://127.0.0.1:8000", self._cluster.url)
        script = script.replace(" status ", f" status --admin-port {self._cluster.admin_port} ")
        path = f"{Path(LORAKEET).parent}{os.pathsep}{os.environ['PATH']}"
        env = os.environ | {"PATH": path, "no_proxy": "*"}
        return subprocess.check_output(["sh", "-ec", script], cwd=self._folder, env=env, text=True)


def replace_spec(cluster, file, spec):
    """Edit the file, and wait until `lorakeet up` reports the change."""
    seen = len(cluster.output)
    file.write_text(file.read_text().partition("spec:")[0] + spec)
    report = "with canary" if "canary:" in spec else "and pinned"
    eventually(lambda: report in cluster.output[seen:])


def test_the_tutorial_does_what_it_says(smollm, tmp_path):
    blocks = re.findall(FENCED, (ROOT / "docs/tutorial.md").read_text())
    (_, manifest), (_, start), *steps = blocks
    (name,) = re.fullmatch(r"lorakeet up (\S+)\n", start).groups()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / name).write_text(manifest)
    assert [kind for kind, _ in steps] == ["sh", "text", *["yaml", "sh", "text"] * 4]
    with Cluster(name, cwd=tmp_path) as cluster:
        terminal = Terminal(cluster, tmp_path)
        output = ""
        for kind, text in steps:
            if kind == "yaml":
                replace_spec(cluster, tmp_path / name, text)
            elif kind == "sh":
                output = terminal.run(text)
            else:
                assert shows(output, text), output
