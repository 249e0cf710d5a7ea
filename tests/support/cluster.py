"""Runs `lorakeet up` as a user does, and talks to it over HTTP."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families as parse_metrics

LORAKEET = str(Path(sys.executable).with_name("lorakeet"))
FREE_PORTS = ["--port", "0", "--admin-port", "0"]
# Waits are this many times as long, for an emulated machine.
PATIENCE = int(os.environ.get("LORAKEET_TEST_PATIENCE", 1))


def eventually(check, seconds=120, interval=0.03):
    """Call `check` until it returns a true value, and return that."""
    began = time.monotonic()
    while not (value := check()):
        waited = time.monotonic() - began
        assert waited < seconds * PATIENCE, f"still {value!r} after {seconds} s"
        # A long wait looks less often, since each look takes CPU time from what it waits for.
        time.sleep(max(interval, min(waited / 10, 0.15)))
    return value


def source(uri, version=None, digest=None, secret=None):
    """Return an Adapter's `spec.source`."""
    fields = {"version": version, "digest": digest, "secretRef": secret and {"name": secret}}
    return {"uri": str(uri)} | {key: value for key, value in fields.items() if value}


def secret_yaml(name, values, labels=None):
    namespace, _, name = name.rpartition("/")
    labels = {"lorakeet.dev/secret": "source"} if labels is None else labels
    metadata = {"name": name, "namespace": namespace or "default", "labels": labels}
    return yaml.safe_dump(
        {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": values}
    )


def key_yaml(name, **keys):
    """Return a Secret of API keys."""
    return secret_yaml(name, keys, {"lorakeet.dev/secret": "api-key"})


def adapter_yaml(name, uri, version=None, digest=None, secret=None, **spec):
    namespace, _, name = name.rpartition("/")
    return yaml.safe_dump(
        {
            "apiVersion": "lorakeet.dev/v1alpha1",
            "kind": "Adapter",
            "metadata": {"name": name} | ({"namespace": namespace} if namespace else {}),
            "spec": {"source": source(uri, version, digest, secret)} | spec,
        }
    )


def failure(*arguments, env=None, command=LORAKEET):
    """Run a command that must fail, and return the one line that it prints."""
    result = subprocess.run(
        [command, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=120,
        env=os.environ | (env or {}),
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def sum_of_samples(page, name, **labels):
    """Return the sum of a metric's samples on a /metrics page that have these labels."""
    return sum(
        sample.value
        for family in parse_metrics(page)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def suspended(processes):
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


@contextlib.contextmanager
def steady_load(send, clients=3):
    """Call `send` from several threads until the block ends, and yield the list of its results.

    The block begins after the first result. An error in any call fails the test.
    """
    stop = threading.Event()
    results = []

    def send_until_stopped():
        while not stop.is_set():
            results.append(send())

    with ThreadPoolExecutor(clients) as threads:
        senders = [threads.submit(send_until_stopped) for _ in range(clients)]
        try:
            eventually(lambda: results or any(sender.done() for sender in senders))
            yield results
        finally:
            stop.set()
        for sender in senders:
            sender.result()


class Cluster:
    """One `lorakeet up`. Entering waits until it is ready, and leaving fails on a traceback."""

    def __init__(self, *arguments, command=LORAKEET, cwd=None, env=None):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            [
                *(command if isinstance(command, list) else [command]),
                "up",
                *FREE_PORTS,
                *map(str, arguments),
            ],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            cwd=cwd,
            env=os.environ | (env or {}),
        )
        self.http = httpx.Client(timeout=120, trust_env=False)
        self._admin = {"Authorization": f"Bearer {(env or {}).get('LORAKEET_ADMIN_TOKEN', 'none')}"}

    def __enter__(self):
        try:
            eventually(
                lambda: "Ctrl-C stops" in self.output or self.process.poll() is not None, 280
            )
            assert self.process.poll() is None
        except BaseException as error:
            error.add_note(self.output)
            self.stop()
            raise
        self.url = re.search(r"ready at (\S+)/v1", self.output)[1]
        self.admin_port = re.search(r"--admin-port (\d+)", self.output)[1]
        self.admin_url = f"http://127.0.0.1:{self.admin_port}"
        if token := re.search(r"/ui#token=(.+)", self.output):
            self._admin = {"Authorization": f"Bearer {token[1]}"}
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="any", max_retries=0)
        return self

    def __exit__(self, *failure):
        self.stop()
        self.client.close()
        assert "Traceback" not in self.output, self.output

    def stop(self, how=signal.SIGTERM):
        self.http.close()
        self.process.send_signal(how)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def change_settings(self, changes, pool="default"):
        """Override live settings, and return the HTTP response."""
        url = f"{self.admin_url}/admin/settings/{pool}"
        return self.http.patch(url, json=changes, headers=self._admin)

    def state(self):
        return self.http.get(f"{self.admin_url}/admin/state", headers=self._admin).json()

    def agents(self):
        return {agent["name"]: agent for agent in self.state()["agents"]}

    def adapter(self, name):
        name = name if "/" in name else f"default/{name}"
        return next((a for a in self.state()["adapters"] if a["name"] == name), {})

    def wait_ready(self, name, *, after=None):
        """Wait until the adapter is ready at a revision other than `after`, and return it."""

        def ready():
            adapter = self.adapter(name)
            return adapter.get("ready") and adapter["revision"] != after and adapter

        return eventually(ready)

    def wait_refused(self, name, cause):
        """Wait until the adapter is not ready and its message has `cause`, and return it."""

        def refused():
            adapter = self.adapter(name)
            return adapter and not adapter["ready"] and cause in adapter["message"] and adapter

        return eventually(refused)

    def metrics(self):
        return self.http.get(f"{self.admin_url}/metrics", headers=self._admin).text

    def metric(self, name):
        """Return one sample of the router's. `name` includes its labels, if it has any."""
        return float(re.search(rf"(?m)^lorakeet_{re.escape(name)} (\S+)$", self.metrics())[1])

    def agents_metric(self, name, **labels):
        """Return the sum, over all agents, of the samples that have these labels."""
        groups = self.http.get(f"{self.admin_url}/admin/targets", headers=self._admin).json()
        addresses = [address for group in groups for address in group["targets"]]
        pages = [self.http.get(f"http://{address}/metrics").text for address in addresses]
        return sum(sum_of_samples(page, f"lorakeet_agent_{name}", **labels) for page in pages)

    def predicted_hits(self, reply):
        """Return the cached tokens that the router expected on the agent that it chose."""
        url = f"{self.admin_url}/admin/requests/{reply.id}"
        return self.http.get(url, headers=self._admin).json()["predicted"]["hitTokens"]

    def is_idle(self):
        in_flight = re.findall(r"(?m)^lorakeet_requests_in_flight\S+ (\S+)$", self.metrics())
        busy = [agent["running"] + agent["waiting"] for agent in self.agents().values()]
        return set(in_flight) == {"0.0"} and not any(busy)

    def complete(self, model, prompt, count=8, headers=None, **options):
        """Return a greedy reply of exactly `count` tokens."""
        body = {"model": model, "prompt": prompt, "max_tokens": count, "temperature": 0}
        response = self.http.post(
            f"{self.url}/v1/completions",
            json=body | {"ignore_eos": True} | options,
            headers=headers,
        )
        assert response.status_code == 200, response.text
        return Reply(response)

    @contextlib.contextmanager
    def stream(self, model, prompt, count):
        """Yield an iterator over the text of each event, and the response's headers."""
        with self.client.completions.create(
            model=model,
            prompt=prompt,
            max_tokens=count,
            temperature=0,
            stream=True,
            extra_body={"ignore_eos": True},
        ) as events:
            yield (event.choices[0].text for event in events), events.response.headers


class Reply:
    """The parts of a completion that tests compare."""

    def __init__(self, response):
        body = response.json()
        self.text = body["choices"][0]["text"]
        self.finish = body["choices"][0]["finish_reason"]
        self.logprobs = body["choices"][0].get("logprobs")
        self.usage = body["usage"]
        self.cached = body["usage"]["prompt_tokens_details"]["cached_tokens"]
        self.id = response.headers["x-request-id"]
        self.agent = response.headers["x-lorakeet-agent"]
        self.revision = response.headers["x-lorakeet-revision"]
        self.side = response.headers.get("x-lorakeet-side")
