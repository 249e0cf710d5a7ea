"""Each `lorakeet` command, with its start-up. The three services are measured within `up`.

A row's function takes the `Lab`, the `Inputs` and a size, and returns the command's arguments.
"""

import json
import shutil
from functools import partial

import yaml

from support.vllm import models
from sweep.case import Case
from sweep.cases.fleets import ADAPTERS, used_fleet


def _status(*options):
    def arguments(lab, draw, adapters):
        return ["status", *options, "--admin-port", used_fleet(lab, adapters).cluster.admin_port]

    return arguments


def _check(lab, draw, layers):
    model = shutil.copytree(lab.tiny, lab.new_folder() / "model")
    (model / "config.json").write_text(json.dumps(models.CONFIG | {"num_hidden_layers": layers}))
    adapter = models.make_adapter(model, lab.new_folder(), draw.randrange(2**32), r=16)
    return ["check", adapter, "--model", model]


def _simulate(lab, draw, requests, *options, blocks=8):
    return ["simulate", "--trace", lab.write("trace.jsonl", draw.trace(requests, blocks)), *options]


def _many_tenants(lab, draw, count):
    limits = {f"team-{n}": {"requestsPerMinute": draw.randint(1, 999)} for n in range(count)}
    return _simulate(lab, draw, 1, "--config", lab.write("a.yaml", yaml.dump({"tenants": limits})))


def _bench(lab, *options):
    lab.script("Yes.")
    url = f"{lab.scripted().cluster.url}/v1"
    return ["bench", "--url", url, "--model=base", "--rate=1000", *options]


ROWS = [
    # These two have no size, and show only how long a command takes to start.
    ("help", 1, lambda lab, d, n: ["--help"]),
    ("connector", 1, lambda lab, d, n: ["connector", lab.new_folder()]),
    ("status:adapters", ADAPTERS, _status()),
    ("status-json:adapters", ADAPTERS, _status("--json")),
    ("status-history:adapters", ADAPTERS, _status("--history")),
    ("status-requests:adapters", ADAPTERS, _status("--requests=recent")),
    ("check:layers", 12, _check),
    ("simulate:requests", 200, _simulate),
    ("simulate-prompts:blocks", 20, lambda lab, d, n: _simulate(lab, d, 100, blocks=n)),
    ("simulate-agents:agents", 8, lambda lab, d, n: _simulate(lab, d, 200, f"--agents={n}")),
    ("simulate-lora:adapters", 1000, lambda lab, d, n: _simulate(lab, d, 200, f"--adapters={n}")),
    ("simulate-config:tenants", 300, _many_tenants),
    ("bench:requests", 30, lambda lab, d, n: _bench(lab, f"--requests={n}")),
    (
        "bench-prompts:tokens",
        2000,
        lambda lab, d, n: _bench(lab, "--requests=20", "--chat", f"--context-tokens={n}"),
    ),
]


def _run(arguments, lab, draw, size):
    return lab.run(*arguments(lab, draw, size))


CASES = [
    Case(f"command/{name}", size, partial(_run, arguments), is_slow=True)
    for name, size, arguments in ROWS
]
