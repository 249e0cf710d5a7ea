import re
from pathlib import Path

import pytest

from lorakeet_core.config.layers import build_settings
from lorakeet_core.config.settings import PoolSettings
from lorakeet_core.config.yaml_files import load_document
from lorakeet_core.errors import SetupError
from lorakeet_core.quantities import parse_duration, parse_size
from lorakeet_core.source_uris import absolute_uri, is_under, public_uri

VLLM = "pools: {default: {engine: vllm}}"
ATTACHED = "pools: {default: {engine: vllm, vllm: {url: 'http://127.0.0.1:8000/v1/'}}}"


def build(document="", *assignments, model=None):
    return build_settings(load_document(document), assignments, model=model, default_model="usual")


def test_defaults():
    pool = build().pools["default"]
    assert (pool.model, pool.base_names, pool.slots) == ("usual", ("usual",), "auto")


def test_flags_override_the_file_and_a_bare_key_means_the_default_pool():
    settings = build(
        "pools: {default: &p {model: a, slots: 2, maxRank: 8}, big: *p}",
        *("slots=5", "kv.device.size=1.5Gi", "idleAfter=1h30m", "pools.big.servedNames=[x, y]"),
        model="b",
    )
    default = settings.pools["default"]
    big = settings.pools["big"]
    assert (default.model, default.slots, default.max_rank) == ("b", 5, 8)
    assert (default.kv.device.size, default.idle_after) == (3 * 2**29, 5400)
    assert (big.model, big.slots, big.base_names) == ("a", 2, ("x", "y"))
    assert PoolSettings.model_validate(default.model_dump(by_alias=True)) == default


def test_named_pools_bring_no_default_pool():
    assert list(build("pools: {big: {model: a}}").pools) == ["big"]


@pytest.mark.parametrize(
    ("document", "assignment", "cause"),
    [
        ("", "slot=4", r"unknown key 'slot' \(did you mean 'slots'\?\)"),
        ("", "max_rank=4", "did you mean 'maxRank'"),
        ("", "kv.device.sise=1Gi", "pools.default.kv.device: .*did you mean 'size'"),
        ("pool: {}", "slots=1", "did you mean 'pools'"),
        ("", "slots=0", "pools.default.slots: should be auto, or a whole number from 1 to 4096"),
        ("", "slots=true", "pools.default.slots"),
        (
            "pools: {default: {slots: 8}}",
            "maxPinned=8",
            r"maxPinned \(8\) must be below slots \(8\)",
        ),
        ("", "kv.device.size=2Gb", "ambiguous"),
        ("", "kv.device.size=-1", "not a size"),
        ("", "maxSeqs=many", "maxSeqs: should be auto, or a whole number"),
        ("", "adapters.deviceSize=0", "deviceSize: a size of 0 would let no adapter load"),
        ("", "idleAfter=soon", "not a duration"),
        ("", "engine=sglang", "pools.default.engine"),
        ("", "vllm.tensorParallelSize=2", "vllm.tensorParallelSize is refused: it needs engine"),
        (VLLM, "kernels=torch", "vLLM has no such setting"),
        (VLLM, "kv=3", "kv: should be a mapping"),
        (VLLM, "maxRank=513", "at most 512"),
        (VLLM, "vllm.url=localhost:8000", "should be like http://"),
        (VLLM, "vllm.eventsUrl=tcp://127.0.0.1:5557", "it needs vllm.url"),
        (VLLM, "vllm.extraArgs=[--chat-template, a]", "'--chat-template' is refused.*chatTemplate"),
        (VLLM, "vllm.extraArgs=[--tool_call_parser=hermes]", "would have no effect"),
        (VLLM, "vllm.extraArgs=[--no-enable-prefix-caching]", "the agent depends on"),
        (VLLM, "vllm.extraArgs=[--kv-events-config.topic, a]", "the agent depends on"),
        (VLLM, "vllm.extraArgs=[-tp, '2']", "set vllm.tensorParallelSize"),
        (ATTACHED, "dtype=float16", "dtype is refused: the vLLM at vllm.url is running already"),
        (ATTACHED, "kv.device.size=1Gi", "running already"),
        (ATTACHED, "vllm.extraArgs=[--enforce-eager]", "running already"),
        ("", "chatTemplate=./chat.jinja", "not a Jinja template's text"),
        ("", "chatTemplate={{ messages }", "chatTemplate: it is not valid Jinja"),
        ("", "acceptedBaseModels=one", "acceptedBaseModels: should be a list"),
        ("", "slots", "KEY=VALUE"),
        ("", "slots=[", "--set 'slots=\\['"),
        ("pools: 3", "slots=1", "pools is not a mapping"),
        ("[1]", "slots=1", "should be a mapping"),
        ("pools: {Big: {model: a}}", "slots=1", "not a valid name"),
        ("", "tenants.a.maxPin=1", "did you mean 'maxPins'"),
        ("", "tenants.Team.maxPins=1", "not a valid name"),
        ("", "tenants.*.pools=[big]", "names big, which is not a pool"),
        ("", "sources.allowedPrefixes=['https://h/get?path={namespace}/']", "no query"),
        ("", "sources.allowedPrefixes=[/adapters]", "should start with one of"),
        ("", "sources.allowedPrefixes=['file:///{team}']", "no placeholder but {namespace}"),
        ("pools: {big: {model: usual}}", "slots=1", "both answer to 'usual'"),
    ],
)
def test_a_bad_setting_is_named(document, assignment, cause):
    with pytest.raises(SetupError, match=cause):
        build(document, assignment)


def test_the_lower_tiers_are_the_same_on_every_engine_and_survive_the_trip_to_an_agent():
    tiers = ["kv.ram.minTokens=1", "kv.fast.path=/kv", "kv.cold.size=1Gi", "kv.restore=always"]
    pools = [build(document, *tiers).pools["default"] for document in ["", VLLM, ATTACHED]]
    assert pools[0].kv == pools[1].kv == pools[2].kv
    assert pools[1].kv.ram.enabled and list(pools[1].kv.disks) == ["fast"]
    assert [PoolSettings.model_validate(p.model_dump(by_alias=True)) for p in pools] == pools
    assert pools[2].vllm.url == "http://127.0.0.1:8000"


def test_a_tenant_takes_from_the_star_only_what_it_does_not_set():
    settings = build("tenants: {'*': {maxPins: 2, maxPriority: 5}, a: {maxPins: 0}}")
    caps = [(t.max_pins, t.max_priority, t.pools) for t in map(settings.tenant, "ab")]
    assert caps == [(0, 5, None), (2, 5, None)]


@pytest.mark.parametrize(
    ("uri", "allowed"),
    [
        ("file:///adapters/a", True),
        ("file:///adapters/a/sql/", True),
        ("file://localhost/adapters//a/./x/../my%20sql", True),
        ("s3://bucket/a/sql", True),
        ("file:///adapters/ab/sql", False),
        ("file:///adapters/a/../b", False),
        ("file:///adapters/a/%2E%2E%2Fb", False),
        ("file:////adapters/a/../../etc", False),
        ("file://adapters/a/sql", False),
        ("file:///adapters/a/%00", False),
        ("s3://bucket/ab", False),
        ("s3://bucket/a/%2e%2e/b", False),
    ],
)
def test_a_prefix_covers_whole_folders_and_nothing_above_them(uri, allowed):
    assert is_under(uri, ("file:///adapters/a", "s3://bucket/a/")) == allowed


@pytest.mark.parametrize(
    ("prefix", "inside", "outside"),
    [
        ("hf://", ["hf://org/a@v1/x"], ["hf://org/a/../b", "https://org/a"]),
        ("hf://Org/", ["hf://org/a", "hf://models/ORG/a@v1"], ["hf://org2/a", "hf://x/org"]),
        ("hf://org/a/x", ["hf://org/a@v1/x/y"], ["hf://org/a@x", "hf://org/a/xy", "hf://org/ab/x"]),
        ("hf://org/a@v1", ["hf://org/a@v1/x"], ["hf://org/a@v10", "hf://org/a"]),
        ("s3://b/a", ["s3://b/a/x#y"], ["s3://b/a#/x", "s3://B/a", "s3://k@b/a"]),
        (
            "https://h.example",
            ["https://H.example:443/a?next=../b#c"],
            ["https://h.example.org/a", "https://h.example:1/", "https://h.example@x/a"],
        ),
        (
            "https://h/a/",
            ["https://h/a/..x/b.tgz"],
            ["https://h/a/..\\b", "https://h/a/%252e%252e/b", "https://h/b?/a/", "https://h/a/.."],
        ),
    ],
)
def test_remote_prefixes(prefix, inside, outside):
    assert [uri for uri in (*inside, *outside) if is_under(uri, (prefix,))] == inside


def test_a_public_uri_hides_a_query_and_a_password_but_tells_them_apart():
    private = ["https://h/a?k=hush", "https://h/a?k=hush2#x", "https://me:hush@h/a"]
    public = set(map(public_uri, private))
    assert len(public) == 3 and public == set(map(public_uri, public))
    assert all(re.fullmatch(r"https://h/a\?hidden-\w{32}", uri) for uri in public)
    mistyped = ["s3://id:hu/sh+x@b/a", "https://me:hu#sh@h:1/a", "https://me:hus@h@h/a"]
    mistyped += [f"{start}h/a?sig=hush" for start in (" https://", "https:/", "")]
    for uri in mistyped:
        shown = public_uri(absolute_uri(uri, Path("/")))
        assert re.fullmatch(r"[^@]*/a\?hidden-\w{32}", shown) and "hu" not in shown
        assert public_uri(shown) == shown
    # What follows this `@` may be the rest of a query, so it is hidden too.
    shown = public_uri("https://me:hu?s@h@h/a")
    assert re.fullmatch(r"https://\?hidden-\w{32}", shown) and public_uri(shown) == shown
    for uri in (
        "https://h:8443/a@1",
        "https://[::1]/a@1",
        "https://h/a@1#x",
        "hf://org/a@v1",
        "file:///a?b",
    ):
        assert public_uri(uri) == uri


def test_quantities():
    sizes = {"1Ki": 1024, "2G": 2 * 10**9, ".5Mi": 2**19, "1e3": 1000, 7: 7, "1k": 1000}
    assert {text: parse_size(text) for text in sizes} == sizes
    durations = {"250ms": 0.25, "5m": 300, "1h1s": 3601, 2: 2}
    assert {text: parse_duration(text) for text in durations} == durations
