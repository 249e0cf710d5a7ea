"""Explanations, live settings and `lorakeet status`, under `lorakeet up`."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess

import pytest

from support.cluster import LORAKEET, Cluster, adapter_yaml, eventually, failure, source
from support.models import BLOCK_BYTES, make_adapter, random_prompt

CACHED = 1024
PROMPTS = [random_prompt(CACHED + 4, seed) for seed in range(3)]


@pytest.fixture(scope="module")
def up(tiny_model, tiny_adapters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("status")
    canary = {"source": source(tiny_adapters["b"]), "percent": 10}
    documents = [
        adapter_yaml("a", tiny_adapters["a"], pinned=True, priority=1, canary=canary),
        adapter_yaml("team/c", tiny_adapters["c"], pinned=True),
        adapter_yaml("team/large", make_adapter(tiny_model, folder / "large", 0, 64), pinned=True),
    ]
    (folder / "adapters.yaml").write_text("---\n".join(documents))
    settings = ["maxPinned=1", "adapters.deviceSize=600Ki"]
    settings += [f"kv.device.size={70 * BLOCK_BYTES}", "kv.restore=always"]
    settings += [f"kv.fast.path={folder / 'kv'}"]
    common = ["--model", tiny_model, "--agents=1", *(f"--set={each}" for each in settings)]
    return lambda *more: Cluster(folder / "adapters.yaml", *common, *more)


@pytest.fixture(scope="module")
def cluster(up):
    with up() as cluster:
        yield cluster


def status(cluster, *arguments):
    command = [LORAKEET, "status", "--admin-port", cluster.admin_port, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def admin(cluster, route, **options):
    return cluster.http.get(f"{cluster.admin_url}/admin/{route}", **options)


def tiers(cluster):
    return cluster.agents()["default-0"]["tiers"]


def test_a_shrunk_tier_demotes_and_the_explanation_names_the_disk(cluster, references):
    stable = {"x-lorakeet-side": "stable"}
    for prompt in PROMPTS:
        cluster.complete("a", prompt, headers=stable)
    eventually(lambda: tiers(cluster)["ram"]["bytes"])
    assert not tiers(cluster)["fast"]["bytes"]
    with cluster.stream("base:default", [1], 64) as (texts, _):
        (pool,) = cluster.change_settings({"kv.ram.size": 10 * BLOCK_BYTES}).json()["pools"]
        assert "".join(texts) == references[None].text([1], 64)
    assert pool["values"].startswith("pools:\n  default:\n    kv:\n      ram:\n        size: ")
    eventually(
        lambda: tiers(cluster)["ram"]["bytes"] <= tiers(cluster)["ram"]["size"] == 10 * BLOCK_BYTES
    )
    eventually(lambda: tiers(cluster)["fast"]["writtenBytes"] >= 64 * BLOCK_BYTES)
    eventually(lambda: admin(cluster, "settings").json()["pools"][0]["agents"][0]["applied"])

    reply = cluster.complete("a", PROMPTS[0], headers=stable)
    assert (reply.text, reply.cached) == (references["a"].text(PROMPTS[0], 8), CACHED)
    request_id = status(cluster, "a", "--requests=recent").split("\n")[3].split()[0]
    explanation = json.loads(status(cluster, "--request", request_id, "--json"))
    assert explanation["actual"]["hitsByTier"]["fast"] and explanation["actual"]["restore"] > 0
    assert explanation["predicted"]["hitTokens"] == explanation["actual"]["hitTokens"] == CACHED
    shown = status(cluster, "--request", request_id)
    assert explanation["verdict"] in shown and re.search(r"default-0\* +1024", shown)
    shown = status(cluster)
    assert re.search(r"\n fast .* GiB +[\d,]+ ", shown) and re.search(r"\n all +5 +0 +25% ", shown)
    assert re.search(r"kv\.ram\.size is overridden to \d+Ki, from 4Gi", shown)
    cluster.change_settings({"kv.ram.size": None})
    eventually(lambda: tiers(cluster)["ram"]["size"] == 4 * 1024**3)


def test_a_bad_change_is_refused_by_field_and_changes_nothing(cluster):
    changes = {"kv.ram.size": "1Gi", "kv.ram.slots": [2], "kv.fast.ttl": 0, "kv.device.size": "1Ti"}
    response = cluster.change_settings(changes)
    assert response.status_code == 400
    assert response.json()["error"]["fields"].keys() == changes.keys() - {"kv.ram.size"}
    assert (
        "to hold one context of 1,120 tokens"
        in cluster.change_settings({"kv.device.size": "1Ki"}).text
    )
    assert cluster.change_settings({}, "other").status_code == 404
    assert admin(cluster, "fleet").json()["overrides"] == 0


def test_one_adapter_says_why_it_is_not_pinned_and_how_its_canary_does(cluster):
    assert re.search(r"Pinned +False +\w+ +.*slots", status(cluster, "team/c"))
    for _ in range(2):
        cluster.complete("a", [1, 2], headers={"x-lorakeet-side": "canary"})
    shown = status(cluster, "a")
    assert re.search(r"canary +10% +\w+ +2 +0 ", shown)
    assert re.search(r"stable +slot +pinned", shown)
    listed = admin(cluster, "adapters")
    assert [each["pin"] for each in listed.json()["adapters"]] == ["pinned", "unmet", "unmet"]

    def is_unchanged():
        known = {"If-None-Match": admin(cluster, "adapters").headers["etag"]}
        return admin(cluster, "adapters", headers=known).status_code == 304

    eventually(is_unchanged)


def test_an_adapter_too_large_to_pin_says_so_and_is_still_served(cluster):
    shown = status(cluster, "team/large")
    assert re.search(r"TooLargeToPin .*takes \d+ KiB.* may take 300 KiB.*deviceSize", shown)
    assert cluster.complete("team/large", [1, 2]).text
    size = cluster.adapter("team/large")["deviceBytes"]
    eventually(lambda: size in cluster.agents()["default-0"]["residentBytes"])
    assert re.search(r"default-0 .* \d in \d+ KiB of 600 KiB", status(cluster))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["team/cc"], "no adapter 'team/cc' (did you mean 'team/c'?)"),
        (["--requests=recent", "cc"], "no adapter 'default/cc' (did you mean 'team/c'?)"),
        (["--request", "../state"], "no router remembers a request '../state'"),
        (["a", "--request=1"], "--request goes with no ADAPTER"),
    ],
)
def test_a_mistake_is_named(cluster, arguments, cause):
    assert cause in failure("status", "--admin-port", cluster.admin_port, "--watch", *arguments)


def test_watching_in_a_terminal_shows_a_change_and_ends_at_ctrl_c(cluster):
    ours, theirs = pty.openpty()
    command = [LORAKEET, "status", "--admin-port", cluster.admin_port, "--watch"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "50"}
    screen = bytearray()

    def shows(text):
        screen.extend(os.read(ours, 65536))
        return text.encode() in screen

    # A shell's background job ignores Ctrl-C, and so would its children.
    command = ["env", "--default-signal=INT", *command]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env) as watching:
        try:
            eventually(lambda: shows("3 of 3 adapters are ready"))
            cluster.change_settings({"kv.ram.slots": 7})
            eventually(lambda: shows("kv.ram.slots is overridden to 7"))
        finally:
            watching.send_signal(signal.SIGINT)
            cluster.change_settings({"kv.ram.slots": None})
        assert watching.wait(60) == 0 and b"\x1b[?1049h" in screen
    os.close(ours)
    os.close(theirs)


def test_overrides_outlive_a_restart_until_their_flags_make_them_permanent(up, tmp_path):
    changes = {"kv.ram.size": "3Mi", "kv.fast.enabled": False, "kv.cold.ttl": "1h"}
    with up("--state-dir", tmp_path, f"--set=kv.fast.path={tmp_path / 'kv'}") as cluster:
        flags = shlex.split(cluster.change_settings(changes).json()["pools"][0]["flags"])
    assert flags[-1] == "pools.default.kv.cold.ttl=1h"
    with up("--state-dir", tmp_path, *flags[2:]) as cluster:
        eventually(lambda: [tiers(cluster)[t]["size"] for t in ("ram", "fast")] == [3 * 1024**2, 0])
        eventually(lambda: admin(cluster, "fleet").json()["overrides"] == 1)
        saved = tmp_path / "overrides.json"
        kept = {"default": {"kv.ram.size": "3Mi"}}
        eventually(lambda: json.loads(saved.read_text())["state"]["pools"] == kept)
