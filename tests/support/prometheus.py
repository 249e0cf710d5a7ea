"""A real Prometheus, and promtool."""

import contextlib
import os
import re
import subprocess

import httpx
import pytest
import yaml

from support.cluster import eventually
from support.ports import free_port
from support.programs import MissingPrograms, find_monitoring_program


def _program(name):
    try:
        return find_monitoring_program(name)
    except MissingPrograms as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))


def promtool(*arguments, text=None):
    """Run promtool, assert that it finds no fault, and return its output."""
    command = [_program("promtool"), *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def metrics_in(page):
    """Return the type of each metric on a page by its name, even if it has no series yet."""
    return dict(re.findall(r"(?m)^# TYPE (\S+) (\S+)$", page))


class Prometheus:
    """A Prometheus server on loopback, which keeps its files in `folder`."""

    def __init__(self, folder, config):
        self._folder = folder
        self._config = config

    def __enter__(self):
        folder = self._folder
        address = f"127.0.0.1:{free_port()}"
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(self._config))
        command = [_program("prometheus"), "--config.file=prometheus.yaml"]
        command += [f"--web.listen-address={address}", "--storage.tsdb.path=data"]
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        self._http = httpx.Client(base_url=f"http://{address}", timeout=30, trust_env=False)
        with contextlib.ExitStack() as failed:
            failed.callback(self.__exit__)
            eventually(self._is_ready)
            failed.pop_all()
        return self

    def __exit__(self, *failure):
        self._http.close()
        self._process.kill()
        self._process.wait()

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return self._http.get("/-/ready").is_success

    def api(self, route, **parameters):
        body = self._http.get(f"/api/v1/{route}", params=parameters).json()
        assert body["status"] == "success", (parameters, body)
        return body["data"]

    def series(self, selector):
        """Return the labels of each series that matches."""
        return self.api("series", **{"match[]": selector})

    def values(self, query, by=None):
        """Return a query's values as a list, or with `by` as a dictionary keyed by that label."""
        found = self.api("query", query=query)["result"]
        if by:
            return {each["metric"].get(by, ""): float(each["value"][1]) for each in found}
        return [float(each["value"][1]) for each in found]

    def wait_for_scrapes(self, targets):
        """Wait until that many targets have each answered a scrape that began after this call."""
        now = self.api("query", query="time()")["result"][0]
        eventually(lambda: len(self.values(f"up == 1 and timestamp(up) > {now}")) == targets)
