"""`lorakeet import`, on folders and on S3."""

import json
import os

import pytest
import yaml

from lorakeet_cli.options import read_settings
from lorakeet_core.protocol.digests import revision_digest, short_digest
from lorakeet_operator.local.manifests import read_manifests
from support.awkward import copy_adapter, run_import
from support.cluster import secret_yaml
from support.models import make_adapter


@pytest.fixture
def root(tmp_path):
    return tmp_path / "loras"


@pytest.fixture
def put(root, tiny_adapters):
    def put(*names):
        return [copy_adapter(tiny_adapters["d"], root / n, i) for i, n in enumerate(names)]

    return put


@pytest.fixture
def run(root, tiny_model):
    return lambda *flags, **options: run_import(root, "--model", tiny_model, *flags, **options)


def specs(result):
    """Return each Adapter's spec by the first name that clients knew it under."""
    found = {}
    for each in yaml.safe_load_all(result.stdout):
        name = each["metadata"]["name"]
        found[each["spec"].get("aliases", [name])[0]] = each["spec"] | each["metadata"]
    return found


def test_it_goes_on_past_bad_adapters_and_lists_each(root, put, run, tiny_model):
    _, cut, bare, looping = put("good", "cut", "bare", "looping")
    os.truncate(cut / "adapter_model.safetensors", 100)
    (bare / "adapter_config.json").unlink()
    (looping / "chat_template.jinja").write_text("{% if %}")
    make_adapter(tiny_model, root / "untrained", 0, strength=0)
    result = run()
    assert result.exit_code == 1 and str(result.exception) == "imported 2, and refused 3"
    assert list(specs(result)) == ["good", "untrained"]
    for cause in (
        "Refused 'cut': adapter_model.safetensors",
        f"Refused 'bare': {bare} has no adapter_config.json",
        "Refused 'looping': its chat template",
        "Warning for 'untrained': its weights change nothing",
    ):
        assert cause in result.stderr
    assert specs(run("--tokenizer", "base"))["looping"]["tokenizer"] == "base"


def test_checkpoints_links_and_hidden_folders(root, put, run):
    put("sql", "sql/checkpoint-5", "sql/second", "run/checkpoint-7", ".git/a", "__MACOSX/sql")
    links = {"latest": "sql", "run/up": "..", "self": "self", "gone": "nowhere", "sql/in": "."}
    for name, target in links.items():
        (root / name).symlink_to(target)
    result = run()
    assert result.exit_code == 0
    assert list(specs(result)) == [
        "latest",
        "latest/second",
        "run/checkpoint-7",
        "sql",
        "sql/second",
    ]
    for note in (
        "run/up, which links back",
        "self, which is a broken",
        "gone, which",
        "2 checkpoint",
    ):
        assert f"Passed over {note}" in result.stderr


def test_names_that_no_alias_can_hold_are_imported_with_a_warning(root, put, run, tmp_path):
    folders = put("a\nb", os.fsdecode(b"caf\xe9"), f"{'a' * 200}/{'b' * 200}", "llama")
    result = run("--set", "servedNames=[llama]")
    assert result.exit_code == 0 and result.stderr.count("but not as") == 4
    (tmp_path / "out.yaml").write_bytes(result.stdout_bytes)
    uris = {each.spec.source.uri for each in read_manifests(tmp_path / "out.yaml")}
    assert uris == {folder.as_uri() for folder in folders}


def test_only_changed_files_change_the_yaml(root, put, run, tiny_adapters):
    put("My SQL", "other")
    before = specs(run())
    copy_adapter(tiny_adapters["a"], root / "other")
    copy_adapter(tiny_adapters["a"], root / "my sql")
    after = specs(run())
    assert (
        after["My SQL"] == before["My SQL"] and after["my sql"]["name"] != after["My SQL"]["name"]
    )
    assert after["other"]["source"]["version"] == short_digest(revision_digest(tiny_adapters["a"]))


@pytest.mark.parametrize(
    ("uri", "wanted"),
    [
        ("/adapters/team-a/", "file:///adapters/team-a/a%20b/50%25"),
        ("file:///my%20disk", "file:///my%20disk/a%20b/50%25"),
        ("s3://bucket/team-a/", "s3://bucket/team-a/a b/50%"),
        ("hf://org/repo@v1", "hf://org/repo@v1/a b/50%"),
    ],
)
def test_the_namespace_the_pool_and_where_agents_see_the_files(put, run, uri, wanted):
    put("a b/50%")
    (spec,) = specs(run("--uri", uri, "-n", "team-a", "--pool", "big")).values()
    assert (spec["source"]["uri"], spec["namespace"], spec["pool"]) == (wanted, "team-a", "big")


def test_one_adapters_own_folder(put, tiny_model):
    (folder,) = put("My SQL")
    assert list(specs(run_import(folder, "--model", tiny_model))) == ["My SQL"]


def test_mistakes_name_their_cause(root, put, run, tmp_path):
    assert "cannot be read: No such file" in str(run().exception)
    root.mkdir()
    assert "has an adapter_config.json" in str(run().exception)
    put("a?b")
    for result, cause in [
        (run_import(root), "base model with --model"),
        (run_import("--model", "m"), "give DIR"),
        (run("-n", "Team A"), "--namespace: 'Team A' is not a valid name"),
        (run("--uri", "https://me:hush@example.com/a"), "--uri is a path or an s3:// or hf://"),
        (run("--uri", "s3://bucket"), "refused 1"),
        (run("--write-settings", root), "cannot be written"),
        (run("--vllm", "vllm serve m", "--config", tmp_path), "drop one"),
    ]:
        assert result.exit_code == 1 and cause in str(result.exception) and not result.stdout


def test_a_vllm_command_line_gives_settings_and_old_names(root, put, run, tiny_model, tmp_path):
    sql_v2, sql, _, checkpoint = put("sql-v2", "sql", "Chat", "Chat/checkpoint-5")
    chat = json.dumps({"name": "org/Chat", "path": "/mnt/Chat/checkpoint-5/"})
    command = (
        "vllm serve org/base --api-key hush --max-lora-rank 8 \\\r\n"
        f"  --lora-modules sql={sql_v2} 'SQL 2={sql_v2}' '{chat}' lost=/mnt/lost\r\n"
    )
    file = tmp_path / "settings.yaml"
    result = run("--vllm", "-", "--write-settings", file, input=command.encode("utf-16"))
    uris = {
        old: spec["source"]["uri"]
        for spec in specs(result).values()
        for old in (spec["name"], *spec.get("aliases", []))
    }
    assert uris["sql"] == uris["sql-v2"] == uris["SQL 2"] == sql_v2.as_uri()
    assert uris["org/Chat"] == checkpoint.as_uri() and sql.as_uri() in uris.values()
    assert "but not as 'sql': that means sql" in result.stderr
    assert "Refused 'lost': there is no folder /mnt/lost" in result.stderr
    assert "Not carried over: --api-key" in result.stderr
    pool = read_settings(file).pool("default")
    assert (pool.model, pool.served_names) == (str(tiny_model), ["org/base"])
    assert (pool.engine, pool.max_rank) == ("vllm", 8)


def test_a_command_line_needs_no_dir_and_is_checked_for_vllm(root, put, tiny_model):
    (plain,) = put("plain")
    dora = make_adapter(tiny_model, root / "dora", 0, use_dora=True)
    result = run_import("--vllm", f"vllm serve {tiny_model} --lora-modules a={plain} b={dora}")
    assert list(specs(result)) == ["a"] and "Refused 'b': it uses use_dora" in result.stderr
    assert "#     engine: vllm\n" in result.stdout


def test_paths_that_only_end_alike_are_not_guessed_at(put, run):
    put("sql")
    result = run("--vllm", "vllm serve m --lora-modules a=/one/sql b=/two/sql")
    assert result.stderr.count("ends in the same folder") == 2 and not specs(result)


def test_an_s3_prefix(root, put, s3, tiny_model, tmp_path):
    names = ["50% #1", "Résumé 日本", "a%20b+c", "team/sql"]
    folders = put(*names, "team/sql/checkpoint-5", "cut")
    os.truncate(folders[-1] / "adapter_model.safetensors", 100)
    uri = s3.upload("import me", root)
    (secret := tmp_path / "secret.yaml").write_text(secret_yaml("keys", s3.secret()))
    result = run_import(f"{uri}/", "--model", tiny_model, "--secret", secret)
    assert str(result.exception) == "imported 4, and refused 1", result.stderr
    assert {name: spec["source"] for name, spec in specs(result).items()} == {
        name: {
            "uri": f"{uri}/{name}",
            "version": short_digest(revision_digest(root / name)),
            "secretRef": {"name": "keys"},
        }
        for name in names
    }
    secret.write_text(secret_yaml("keys", s3.secret("nobody")))
    denied = run_import(uri, "--model", tiny_model, "--secret", secret)
    assert "check the credentials" in str(denied.exception)
