"""API keys and aliases, from YAML to the catalog."""

import base64

import pytest
import yaml

from lorakeet_core.catalog.api_keys import MAX_KEYS_EACH, gather_keys, hash_key, read_keys
from lorakeet_core.catalog.store import CatalogUnpacker, pack
from lorakeet_core.config.settings import Settings
from lorakeet_core.protocol.adapter import AdapterSpec
from lorakeet_core.protocol.catalog import Access, ApiKey, Catalog, TenantLimits
from lorakeet_operator.kube.leader import Installation, Leader
from lorakeet_operator.local.watched_files import FolderInput
from lorakeet_operator.planner.catalog import make_access
from lorakeet_operator.planner.model import Record
from lorakeet_operator.planner.policy import grant_aliases
from support.cluster import key_yaml


def settings(**more):
    return Settings.model_validate({"pools": {"default": {"model": "m"}}} | more)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_is_what_a_client_would_send_however_its_file_was_saved(encoding):
    data = {"ci": base64.b64encode("sk-é 1/+=\r\n".encode(encoding)).decode()}
    assert read_keys({"data": data}) == {"ci": hash_key("sk-é 1/+=".encode())}


@pytest.mark.parametrize("value", ["", " \n", "hush\nhush", 12345, "hush" * 3000, "hush\ud800"])
def test_a_value_that_cannot_be_a_key_is_named_and_not_shown(value):
    keys, (problem,) = gather_keys({"a/s": read_keys({"stringData": {"bad": value, "ok": "k"}})})
    assert list(keys.values()) == [ApiKey("a", "s/ok")]
    assert "'bad'" in problem.message and "hush" not in repr(problem)


def test_a_key_that_two_namespaces_have_works_in_neither():
    secrets = {"a/s": {"x": "1", "y": "2"}, "a/t": {"x": "2"}, "b/s": {"z": "1"}}
    keys, problems = gather_keys(secrets)
    assert keys == {"2": ApiKey("a", "s/y")}
    assert [problem.where for problem in problems] == ["the Secret a/s", "the Secret b/s"]


def test_a_namespace_has_only_so_many_keys():
    many = {str(n): str(n) for n in range(MAX_KEYS_EACH + 5)}
    keys, (problem,) = gather_keys({"a/s": many, "b/s": {"x": "b"}})
    assert len(keys) == MAX_KEYS_EACH + 1 and "over 1000" in problem.message


@pytest.mark.parametrize(
    ("setting", "expected"), [(None, [False, True, True]), (True, [True] * 3), (False, [False] * 3)]
)
def test_revoking_the_last_key_lets_nobody_in(setting, expected):
    access = Access()
    found = []
    for secrets in ({}, {"a/s": {"x": "1"}}, {}):
        access, _ = make_access(settings(auth={"requireKeys": setting}), secrets, access)
        found.append(access.requires_keys)
    assert found == expected


async def test_limits_fall_back_on_the_star_and_reach_a_router():
    tenants = {"*": {"maxRequests": 5, "maxWait": "1m"}, "a": {"maxRequests": 9, "pools": []}}
    access, _ = make_access(settings(tenants=tenants), {"a/s": {"x": "1"}}, Access())
    assert access.limits["a"] == TenantLimits((), None, None, 9, 60)
    assert (await CatalogUnpacker().unpack(pack(Catalog(access=access)))).access == access


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text + "  bad: [hush\n",
        lambda text: text.replace("name: s", "name: S"),
        lambda text: text.replace("api-key", "apiKeys"),
    ],
)
def test_a_file_of_keys_that_cannot_be_read_still_asks_for_keys(tmp_path, spoil):
    (tmp_path / "keys.yaml").write_text(spoil(key_yaml("a/s", x="hush")))
    folder = FolderInput([tmp_path], {}, {}).read(0)
    (problem,) = folder.problems
    access, _ = make_access(settings(), folder.keys, Access())
    assert (access.requires_keys, access.keys) == (True, {})
    assert "Secret at line 1" in problem.message and "hush" not in problem.message


@pytest.mark.parametrize(("setting", "expected"), [(None, True), (False, False)])
def test_a_new_leader_that_finds_no_key_lets_nobody_in(setting, expected):
    where = Installation("pod", "home", "", "lease", None, 60, reads_secrets=True)
    leader = Leader(settings(auth={"requireKeys": setting}), where, 1, None, None, None, 0)
    access, _ = make_access(leader.reconciler.settings, {}, Access())
    assert access.requires_keys == expected


def test_an_alias_gives_way_to_a_base_model_a_name_and_an_older_adapter():
    def record(created, aliases):
        text = f"{{source: {{uri: x}}, aliases: {aliases}}}"
        return Record(created, AdapterSpec.model_validate(yaml.safe_load(text)))

    records = {
        "a/new": record(2, "[Bot, base, old, a/old, b/x, new, Own, Own]"),
        "a/old": record(1, "[Bot]"),
        "b/x": record(3, "[Bot]"),
    }
    granted, refused = grant_aliases(records, {"base"})
    assert granted == {"a/old": ["Bot"], "b/x": ["Bot"], "a/new": ["b/x", "new", "Own"]}
    assert [failure.message for failure in refused.pop("a/new")] == [
        "'Bot' means a/old",
        "'base' means a base model",
        "'old' means a/old",
        "'a/old' means a/old",
    ]
    assert not refused


def test_a_secret_gives_what_its_label_says_and_no_longer_what_an_earlier_label_did():
    where = Installation("pod", "home", "", "lease", None, 60, reads_secrets=True)
    leader = Leader(settings(), where, 1, None, None, None, 0)
    inputs = leader.reconciler.inputs

    def update(version, use, deleted=False):
        metadata = {"namespace": "a", "name": "s", "resourceVersion": str(version)}
        labels = {"labels": {"lorakeet.dev/secret": use}}
        body = {"metadata": metadata | labels, "stringData": {"token": "hush"}}
        leader._secrets.update(body, deleted=deleted)
        return inputs.secrets, inputs.keys

    assert update(1, "api-key") == ({}, {"a/s": {"token": hash_key(b"hush")}})
    assert update(2, "source") == ({"a/s": {"token": "hush"}}, {})
    assert update(3, "source", deleted=True) == ({}, {})
