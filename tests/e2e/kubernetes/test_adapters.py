"""Adapters as tenants meet them: the CRD, the roles, statuses, Events, and a pool at zero."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from lorakeet_core.protocol.codec import encode
from lorakeet_core.protocol.common import Stamp
from lorakeet_core.protocol.desired_state import DesiredState
from lorakeet_operator.planner.status import PENDING
from support.awkward import make_awkward_folders, run_import
from support.cluster import adapter_yaml, eventually, secret_yaml, sum_of_samples
from support.kube.release import API, NAMESPACE, SMALL_POOL, key_of, yaml_blocks
from support.models import random_prompt

AGENTS = "lorakeet-agent-default"
PROMPT = random_prompt(20)
VALUES = {
    # With two agents, there is room for two pins.
    "pools": {"default": SMALL_POOL | {"maxPinned": 1}},
    "tenants": {
        "team-b": {"maxPins": 1, "maxPriority": 50},
        "default": {"pools": []},
        "keyless": {},
    },
    "operator": {"replicas": 1, "resyncSeconds": 2},
    "router": {"replicas": 1},
}


@pytest.fixture(scope="module")
def installed(install):
    with install(VALUES) as release:
        yield release


@pytest.fixture
def release(installed):
    yield installed
    installed.delete_adapters()


def admin(release, path):
    headers = {"Authorization": f"Bearer {release.secret('admin-token')}"}
    return release.http.get(f"http://{release.routers()[0].ip}:8001{path}", headers=headers)


def scale(release, replicas):
    release.plane.kubectl("scale", "sts", AGENTS, "-n", NAMESPACE, f"--replicas={replicas}")


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"priority": 1001}, "must be from -1000 to 1000"),
        ({"priority": -1001}, "spec.priority"),
        ({"priority": "high"}, "spec.priority"),
        ({"replicas": 0}, "spec.replicas: Invalid value: 0"),
        ({"pinned": "yes"}, "spec.pinned"),
        ({"pool": "Big"}, "spec.pool"),
        ({"tokenizer": "own"}, "spec.tokenizer"),
        ({"pined": True}, 'unknown field "spec.pined"'),
        ({"source": None}, "spec.source: Required value"),
        ({"source": {}}, "spec.source.uri: Required value"),
        ({"source": {"uri": "./sql"}}, "must start with one of hf://, s3://, https://, file:///"),
        ({"source": {"uri": "http://example.com/a"}}, "spec.source.uri"),
        ({"source": {"uri": "file://adapters/a"}}, "spec.source.uri"),
        ({"source": {"uri": "file:///a\nb"}}, "spec.source.uri"),
        ({"source": {"uri": "file:///" + "a" * 5000}}, "spec.source.uri: Too long"),
        ({"source": {"uri": "file:///a", "version": 42}}, "spec.source.version"),
    ],
)
def test_the_api_server_names_the_malformed_field(installed, spec, complaint):
    manifest = yaml.safe_load(adapter_yaml("team-a/bad", "file:///a"))
    manifest["spec"] |= spec
    assert complaint in installed.plane.apply(json.dumps(manifest), fails=True)


def test_defaults_schemes_and_explain(installed):
    kubectl = installed.plane.kubectl
    for uri in ("hf://org/repo", "s3://bucket/a", "https://example.com/a.tar.gz", "file:///a"):
        made = installed.plane.apply(adapter_yaml("team-a/a", uri), "--dry-run=server", "-ojson")
        assert json.loads(made)["spec"] == {
            "source": {"uri": uri},
            "pool": "default",
            "pinned": False,
            "priority": 0,
            "replicas": 1,
            "tokenizer": "adapter",
        }
    assert "Higher wins a pin" in kubectl("explain", "adapter.spec.priority")
    for part in ("spec", "spec.source", "status", "status.conditions"):
        assert "<no description>" not in kubectl("explain", f"adapter.{part}")


def test_a_namespace_editor_manages_its_own_adapters_but_no_status(release, tiny_adapters):
    plane = release.plane
    editor = "--as=editor"
    for role in ("edit", "view"):
        binding = [role, f"--clusterrole={role}", f"--user={role}or"]
        plane.kubectl("create", "rolebinding", "-n", "team-a", *binding)
    manifest = adapter_yaml("team-a/mine", release.put_files("team-a/mine", tiny_adapters["a"]))
    assert "forbidden" in plane.apply(manifest, "--as=viewor", fails=True)
    assert "forbidden" in plane.apply(manifest.replace("team-a", "team-b"), editor, fails=True)
    plane.apply(manifest, editor)
    target = ["-n", "team-a", "adapter/mine"]
    plane.kubectl("scale", *target, "--replicas=2", editor)
    release.wait("team-a/mine")
    scale = plane.kubectl("get", *target, "--subresource=scale", "-ojson", "--as=viewor")
    assert json.loads(scale)["status"]["replicas"] == 2
    assert "must be from 1" in plane.kubectl("scale", *target, "--replicas=0", editor, fails=True)
    forgery = ["--subresource=status", "--type=merge", '--patch={"status": {"revision": "x"}}']
    assert "forbidden" in plane.kubectl("patch", *target, *forgery, editor, fails=True)
    plane.kubectl("delete", *target, editor)


@pytest.mark.parametrize(
    ("account", "action"),
    [
        ("operator", "update adapters"),
        ("operator", "update secret/another"),
        ("operator", "create secrets"),
        ("operator", "get secret/another"),
        ("operator", "delete pods"),
        ("operator", "list pods --all-namespaces"),
        ("router", "list adapters"),
        ("agent", "list pods"),
    ],
)
def test_the_services_may_do_no_more_than_they_need(installed, account, action):
    who = f"--as=system:serviceaccount:{NAMESPACE}:lorakeet-{account}"
    arguments = ["auth", "can-i", "-n", NAMESPACE, *action.split(), who]
    assert installed.plane.kubectl(*arguments, fails=True) == "no\n"


def test_a_higher_priority_takes_the_lowest_pin_until_room_returns(
    release, tiny_adapters, references
):
    release.apply("team-a/low", tiny_adapters["a"], pinned=True, priority=10)
    release.apply("team-a/mid", tiny_adapters["b"], pinned=True, priority=20)
    low_on, mid_on = (release.status(f"team-a/{name}")["pinnedAgents"] for name in ("low", "mid"))
    release.apply("team-a/high", tiny_adapters["c"], pinned=True, priority=30)
    loser = release.wait_reason("team-a/low", "Pinned", "Outranked")
    assert "lost to team-a/high." in loser["Pinned"]["message"]
    assert "A priority above 20 would win a pin" in loser["Pinned"]["message"]
    assert (loser["Ready"]["status"], loser["outrankedBy"]) == ("True", "team-a/high")
    pins = [release.pinned_on(f"team-a/{name}") for name in ("low", "mid", "high")]
    assert pins == [[], mid_on, low_on]
    assert release.complete("team-a/low", PROMPT).text == references["a"].text(PROMPT, 8)
    release.delete("team-a/high")
    release.wait("team-a/low", "Pinned")
    assert release.pinned_on("team-a/low") == low_on
    eventually(lambda: len(release.events("team-a/low")) >= 3)
    assert release.events("team-a/low") == [
        ("Pinned", f"pinned on {low_on[0]}"),
        ("Preempted", loser["Pinned"]["message"]),
        ("Pinned", f"pinned on {low_on[0]}"),
    ]
    assert len(release.events("team-a/mid")) == 1


def test_an_adapters_template_and_base_show_in_its_status(
    release, tiny_model, tiny_adapters, tmp_path
):
    def prompt_tokens():
        chat = [{"role": "user", "content": "the"}]
        with release.client() as client:
            reply = client.chat.completions.create(model="team-a/own", messages=chat, max_tokens=1)
        return reply.usage.prompt_tokens

    folder = shutil.copytree(tiny_adapters["a"], tmp_path / "own")
    config = shutil.copytree(folder, tmp_path / "other") / "adapter_config.json"
    config.write_text(config.read_text().replace(str(tiny_model), "someone/else"))
    release.apply("team-a/other", config.parent, wait=False)
    release.wait_reason("team-a/other", "Ready", "WrongBaseModel")
    (folder / "chat_template.jinja").write_text("{{ bos_token * 3 }}")
    release.apply("team-a/own", folder)
    assert release.status("team-a/own")["Ready"]["reason"] == "Ready"
    assert prompt_tokens() == 3
    (folder / "chat_template.jinja").write_text("{{ ''.__class__ }}")
    uri = release.put_files("team-a/own-2", folder)
    release.apply("team-a/own", uri=uri, wait=False)
    release.wait_reason("team-a/own", "Ready", "InvalidTemplate")
    assert prompt_tokens() == 3
    release.apply("team-a/own", uri=uri, tokenizer="base")
    source = release.status("team-a/own")["source"]
    assert (source["tokenizer"], source["tokenizerRefusal"]["reason"]) == (
        "base",
        "InvalidTemplate",
    )
    assert prompt_tokens() > 3


def test_a_namespaces_caps_and_pools_hold(release, tiny_adapters):
    release.apply("team-b/one", tiny_adapters["a"], pinned=True, priority=1000)
    release.apply("team-b/two", tiny_adapters["b"], pinned=True)
    one = release.status("team-b/one")
    two = release.status("team-b/two")
    assert (one["priority"], one["Ready"]["reason"]) == (50, "PriorityCapped")
    assert (one["Pinned"]["status"], two["Pinned"]["reason"]) == ("True", "NamespaceCap")
    release.apply("team-a/wide", tiny_adapters["c"], pinned=True, priority=51, replicas=2)
    release.wait_reason("team-b/one", "Pinned", "Outranked")
    release.apply("default/barred", tiny_adapters["a"], wait=False)
    release.wait_reason("default/barred", "Ready", "PoolNotAllowed")
    refusal = release.request("default/barred", PROMPT)
    assert refusal.status_code == 503 and "may not use pool default" in refusal.text


def test_each_bad_adapter_says_why_and_mends_and_none_delays_a_good_one(
    release, tiny_adapters, references
):
    theirs = release.put_files("team-b/private", tiny_adapters["b"])
    release.put_files("team-a/cut", tiny_adapters["a"])
    (release.adapters / "team-a/cut/adapter_model.safetensors").write_bytes(b"\0" * 10)
    (release.adapters / "team-a/link").symlink_to("../team-b/private")
    cases = {
        "missing": ({}, "SourceNotFound", "there is no folder"),
        "cut": ({}, "InvalidWeights", "adapter_model.safetensors"),
        "pool": ({"pool": "big"}, "UnknownPool", "there is no pool big; pools: default"),
        "remote": ({"uri": "s3://key:secret@bucket/a"}, "SourceNotAllowed", "adapters/team-a/"),
        "theirs": ({"uri": theirs}, "SourceNotAllowed", "adapters/team-a/"),
        "dots": ({"uri": theirs.replace("team-b", "team-a/%2e%2e/team-b")}, "SourceNotAllowed", ""),
        "link": ({}, "SourceNotAllowed", "links to a place"),
    }
    for name, (spec, _, _) in cases.items():
        release.apply(f"team-a/{name}", wait=False, **spec)
    release.apply("team-a/good", tiny_adapters["c"])
    assert release.complete("team-a/good", PROMPT).text == references["c"].text(PROMPT, 8)
    for name, (_, reason, words) in cases.items():
        status = release.wait_reason(f"team-a/{name}", "Ready", reason)
        message = status["Ready"]["message"]
        assert status["Ready"]["status"] == status["Serving"]["status"] == "False"
        assert words in message and "secret" not in message
        events = eventually(lambda name=name: release.events(f"team-a/{name}"))
        assert events == [("Refused", f"{reason}: {message}")]
    for name in ("missing", "cut"):
        release.put_files(f"team-a/{name}", tiny_adapters["a"])
    release.apply("team-a/pool", tiny_adapters["a"], wait=False)
    for name in ("missing", "cut", "pool"):
        release.wait(f"team-a/{name}")
        assert release.complete(f"team-a/{name}", PROMPT).text == references["a"].text(PROMPT, 8)


def test_a_bad_update_leaves_the_last_revision_serving(release, tiny_adapters):
    release.apply("team-a/a", tiny_adapters["a"])
    revision = release.status("team-a/a")["revision"]
    release.apply("team-a/a", uri=(release.adapters / "team-a/typo").as_uri(), wait=False)
    status = release.wait_reason("team-a/a", "Ready", "SourceNotFound")
    assert (status["observedGeneration"], status["Serving"]["status"]) == (2, "True")
    assert release.complete("team-a/a", PROMPT).revision == status["revision"] == revision


def test_nothing_is_written_while_idle_and_a_spoiled_status_is_mended(release, tiny_adapters):
    release.apply("team-a/pinned", tiny_adapters["a"], pinned=True)
    release.apply("team-a/refused", wait=False)
    release.wait_reason("team-a/refused", "Ready", "SourceNotFound")
    before = release.objects()
    release.complete("team-a/pinned", PROMPT)
    release.plane.wait_for_requests(3, "LIST", "adapters")  # Each one begins a resync.
    assert release.objects() == before
    for body in before:
        assert "finalizers" not in body["metadata"] and "kopf" not in json.dumps(body)
    wrong = '--patch={"status": {"pinnedReplicas": 9}}'
    arguments = ["adapter/pinned", "--subresource=status", "--type=merge", wrong]
    release.plane.kubectl("patch", "-n", "team-a", *arguments)
    eventually(lambda: release.object("team-a/pinned")["status"] == before[0]["status"])


def test_an_agent_refuses_a_call_without_the_token_and_a_former_leaders_state(release):
    agent = release.kubelet.pods("agent")[0]
    term = release.term()

    def put_desired(term, token):
        body = encode(DesiredState(Stamp(term, 10**6)))
        headers = {"Authorization": f"Bearer {token}"}
        return release.call(
            "PUT", agent, 8100, "/v1/desired", content=body, headers=headers
        ).status_code

    assert release.call("GET", agent, 8100, "/v1/state").status_code == httpx.codes.UNAUTHORIZED
    assert put_desired(term + 1, "guess") == httpx.codes.UNAUTHORIZED
    assert put_desired(term - 1, release.secret("token")) == httpx.codes.CONFLICT


def test_the_documented_argo_cd_health_check(release, tiny_adapters):
    """The script runs in the Lua of Redis, which is the same version as Argo CD's."""
    (script,) = yaml.safe_load(yaml_blocks("guides/install.md")[-1]).values()
    script = f"local function check(obj) {script} end return check(cjson.decode(ARGV[1])).status"
    release.apply("team-a/good", tiny_adapters["a"])
    release.apply("team-a/bad", wait=False)
    release.wait_reason("team-a/bad", "Ready", "SourceNotFound")
    good = release.object("team-a/good")
    bad = release.object("team-a/bad")
    edited = good | {"metadata": {"generation": 2}}
    new = {"metadata": {"generation": 1}}
    passing = [json.dumps(bad).replace("SourceNotFound", reason) for reason in PENDING]
    suspended = json.dumps(bad).replace("SourceNotFound", "Suspended")
    with release.redis() as lua:
        bodies = [suspended, *map(json.dumps, (good, bad, edited, new)), *passing]
        healths = [lua.eval(script, 0, body).decode() for body in bodies]
    assert healths == ["Suspended", "Healthy", "Degraded"] + ["Progressing"] * (2 + len(PENDING))


def test_a_status_that_cannot_be_written_delays_no_other(release, tiny_adapters):
    rule = {"apiGroups": ["lorakeet.dev"], "apiVersions": ["*"], "operations": ["UPDATE"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule | {"resources": ["adapters/status"]}]},
        "validations": [{"expression": "!object.metadata.name.startsWith('vetoed')"}],
    }
    binding = {"policyName": "veto", "validationActions": ["Deny"]}
    plane = release.plane
    api = "/apis/admissionregistration.k8s.io/v1"
    for plural, spec in [("policies", policy), ("policybindings", binding)]:
        plane.post(
            f"{api}/validatingadmission{plural}", {"metadata": {"name": "veto"}, "spec": spec}
        )
    release.apply("team-a/vetoed", tiny_adapters["a"], wait=False)
    probe = f"{API}/namespaces/team-a/adapters/vetoed/status?dryRun=All"
    eventually(lambda: "denied" in plane.http.put(probe, json=release.object("team-a/vetoed")).text)
    uri = release.object("team-a/vetoed")["spec"]["source"]["uri"]
    plane.apply("---\n".join(adapter_yaml(f"team-a/vetoed-{n}", uri) for n in range(20)))
    release.apply("team-a/good", tiny_adapters["b"])
    assert "status" not in release.object("team-a/vetoed-0")
    plane.kubectl("delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", "veto")
    release.wait("team-a/vetoed-0")


def test_300_imported_folders_answer_under_their_old_names(
    release, tiny_model, tiny_adapters, tmp_path
):
    digests = make_awkward_folders(tiny_adapters["d"], tmp_path)
    uri = release.put_files("team-c/imported", tmp_path)
    result = run_import(tmp_path, "--model", tiny_model, "--namespace", "team-c", "--uri", uri)
    release.plane.apply(result.stdout)

    def all_are_ready():
        conditions = [each.get("status", {}).get("conditions", []) for each in release.objects()]
        ready = [c["status"] for each in conditions for c in each if c["type"] == "Ready"]
        return ready == ["True"] * 300

    eventually(all_are_ready, interval=1)
    key = key_of("team-c")
    assert {n: release.complete(n, PROMPT, 1, key=key).revision for n in digests} == digests


def test_suspend_and_resume_across_a_change_of_leader(release, tiny_adapters, references):
    release.apply("team-a/first", tiny_adapters["a"], pinned=True, priority=9, replicas=2)
    release.apply("team-a/next", tiny_adapters["b"], pinned=True)
    before = release.status("team-a/first")
    shutil.rmtree(release.adapters / "team-a/first")
    release.apply("team-a/first", pinned=True, priority=9, replicas=2, suspend=True, wait=False)
    release.wait("team-a/first", "Serving=false")
    assert release.request("team-a/first", PROMPT).status_code == 403
    assert "Suspended" in release.plane.kubectl("get", "adapter", "-n", "team-a", "first")
    release.wait("team-a/next", "Pinned")
    eventually(lambda: release.events("team-a/first")[-1][0] == "Suspended")
    release.leader().kill()
    release.delete("team-a/next")
    eventually(lambda: release.request("team-a/next", PROMPT).status_code == 404)
    assert release.request("team-a/first", PROMPT).status_code == 403
    release.apply("team-a/first", pinned=True, priority=9, replicas=2, suspend=False)
    assert release.complete("team-a/first", PROMPT).text == references["a"].text(PROMPT, 8)
    after = release.status("team-a/first")
    assert (after["history"], after["pinnedReplicas"]) == (before["history"], 2)
    eventually(lambda: len(release.events("team-a/first")) == 4)
    reasons = [reason for reason, _ in release.events("team-a/first")]
    assert reasons == ["Pinned", "Suspended", "Resumed", "Pinned"]


def test_a_secret_with_a_near_miss_of_the_label_is_named(release):
    def secret(name, labels):
        return secret_yaml(name, {"ci": f"hush {name}"}, labels)

    def problems():
        listed = admin(release, "/admin/state").json()["problems"]
        return {each["where"].removeprefix("the Secret "): each["message"] for each in listed}

    right = {"lorakeet.dev/secret": "api-key"}
    wrong = {
        "team-a/value": secret("team-a/value", {"lorakeet.dev/secret": "apikey"}),
        "team-a/key": secret("team-a/key", {"lorakeet.io/secret": "api-key"}),
        "keyless/api-keys": secret("keyless/api-keys", right).replace("labels", "annotations"),
    }
    # One is not named for keys, and the other's namespace has a key that works.
    unrelated = secret("keyless/database", {}), secret("team-a/api-keys", {})
    release.plane.ensure_namespace("keyless")
    release.plane.apply("---\n".join([*unrelated, *wrong.values()]))
    eventually(lambda: problems().keys() >= wrong.keys())
    found = problems()
    assert all("lorakeet.dev/secret=api-key" in found[name] for name in wrong)
    assert not found.keys() & {"keyless/database", "team-a/api-keys"}
    assert "hush" not in str(found) + release.logs()
    release.plane.kubectl("delete", "secret", "-n", "team-a", "value", "key", "api-keys")
    release.plane.kubectl("delete", "secret", "-n", "keyless", "--all")
    eventually(lambda: not problems().keys() & wrong.keys())


def test_a_request_to_a_pool_at_zero_is_answered_once_its_model_loads(
    release, tiny_adapters, references
):
    """This comes last, since it leaves the pool with one agent."""
    release.apply("team-a/cold", tiny_adapters["c"])
    agents = release.kubelet.pods("agent")
    # If they drained, each would wait in vain for the other to take its files.
    for agent in agents:
        agent.kill(hold_down=True)
    scale(release, 0)
    eventually(lambda: all(agent.is_gone for agent in agents))
    release.wait_reason("team-a/cold", "Serving", "NoAgents")
    # The new agent must fetch the adapter, and the new router has never had a tokenizer.
    for agent in agents:
        shutil.rmtree(agent.store)
    (router,) = release.routers()
    router.kill()
    eventually(lambda: router.restarts and router.ready)
    tokenizer = release.folder / "models/tiny/tokenizer.json"
    aside = tokenizer.rename(tokenizer.with_name("aside"))

    def waiting():
        return sum_of_samples(admin(release, "/metrics").text, "lorakeet_requests_awaiting_agent")

    with ThreadPoolExecutor() as threads:
        models = {"c": "team-a/cold", None: "base:default"}
        replies = {key: threads.submit(release.complete, m, PROMPT) for key, m in models.items()}
        eventually(lambda: waiting() == 2)
        scale(release, 1)
        cause = "it has no tokenizer.json"
        eventually(lambda: cause in release.status("team-a/cold")["Ready"]["message"])
        aside.rename(tokenizer)
        for key, reply in replies.items():
            assert reply.result().text == references[key].text(PROMPT, 8)
    release.wait("team-a/cold")
