"""`lorakeet check`, on a base model's folder that has no weights."""

import json
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from lorakeet_cli.main import app
from lorakeet_core.protocol.digests import revision_digest
from support.cluster import LORAKEET, failure, secret_yaml
from support.models import add_tools_template, make_activated_adapter, make_adapter, tiny_tokenizer
from support.sites import Hub, Site, tar_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    weights = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(tiny_model, tmp_path_factory.mktemp("check") / "model", ignore=weights)


@pytest.fixture
def adapter(tiny_model, tmp_path):
    options = {"use_dora": True, "rank_pattern": {"v_proj": 8}, "vocab_size": 386}
    folder = make_adapter(
        tiny_model, tmp_path / "my adapter", 0, target_modules=["v_proj"], **options
    )
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    return folder


def check(*arguments):
    result = CliRunner().invoke(app, ["check", *map(str, arguments), "--json"])
    report = json.loads(result.stdout)
    assert report["ok"] == (result.exit_code == 0)
    return report


def test_the_report(model, tiny_model, adapter):
    size = sum(path.stat().st_size for path in adapter.iterdir() if path.name != "README.md")
    assert check(adapter.as_uri(), "--model", model, "--set", f"servedNames=[{tiny_model}]") == {
        "ok": True,
        "digest": revision_digest(adapter),
        "size": size,
        "baseModel": str(tiny_model),
        "rank": 8,
        "alpha": 8,
        "modules": ["v_proj"],
        "uses": ["use_dora", "rank_pattern", "saved embeddings", "resized vocabulary"],
        "invocation": [],
        "vocabSize": 386,
        "tokenizerDiffers": False,
        "templateDiffers": True,
        "differences": ["chat template"],
        "samplingDefaults": {},
        "warnings": [],
        "refusal": None,
    }


def test_it_tells_of_sampling_defaults_and_of_those_it_cannot_use(model, adapter):
    (adapter / "generation_config.json").write_text('{"top_k": 5, "temperature": "warm"}')
    report = check(adapter, "--model", model)
    assert report["ok"] and report["samplingDefaults"] == {"top_k": 5}
    assert report["differences"] == ["chat template"]
    shown = CliRunner().invoke(app, ["check", str(adapter), "--model", str(model)]).stdout
    assert "Defaults       top_k 5" in shown
    assert "Warning        temperature in generation_config.json is not applied" in shown


def test_it_tries_the_template_for_tools(model, adapter):
    report = check(add_tools_template(adapter, "\n{% if tools %}"), "--model", model)
    assert report["digest"] == revision_digest(adapter)
    assert "tool_use.jinja is not valid Jinja (line 2" in report["refusal"]["message"]


def test_it_tells_of_an_activated_adapters_invocation(model, tiny_model, tmp_path):
    tokens = tiny_tokenizer().encode("<|start|>judge\n")
    folder = make_activated_adapter(tiny_model, tmp_path, 0, tokens)
    assert check(folder, "--model", model)["invocation"] == tokens
    shown = CliRunner().invoke(app, ["check", str(folder), "--model", str(model)]).stdout
    assert f'Comes on at    the prompt\'s last "<|start|>judge\\n", tokens {tokens}' in shown


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("maxRank=4", "RankTooHigh"),
        ("acceptedBaseModels=[other]", "WrongBaseModel"),
        ("adapters.diskSize=1Ki", "StoreFull"),
    ],
)
def test_it_takes_the_pools_settings(model, adapter, setting, reason):
    assert check(adapter, "--model", model, "--set", setting)["refusal"]["reason"] == reason


def test_a_pool_from_a_file_and_its_template(model, adapter, tmp_path):
    pools = {"pools": {"big": {"model": str(model), "chatTemplate": "{{ messages }}"}}}
    (config := tmp_path / "pools.yaml").write_text(f"\ufeff---\r\n{json.dumps(pools)}\r\n---\r\n")
    report = check(adapter, "--config", config, "--pool", "big")
    assert report["ok"] and not report["templateDiffers"]
    assert [warning["reason"] for warning in report["warnings"]] == ["OtherBaseModel"]
    assert not check(adapter, "--config", config, "--pool", "big", "--set", "maxRank=1")["ok"]
    typo = ["check", adapter, "--config", config, "--pool", "bug", "--model", model]
    assert "there is no pool 'bug'" in failure(*typo)


def test_a_broken_link_is_not_taken_for_a_missing_file(model, adapter):
    (adapter / "tokenizer.json").symlink_to("../../blobs/gone")
    assert (
        "tokenizer.json is a broken link" in check(adapter, "--model", model)["refusal"]["message"]
    )


def test_a_folder_of_checkpoints_names_one(model, adapter):
    message = check(adapter.parent, "--model", model)["refusal"]["message"]
    assert "has no adapter_config.json" in message and "such as 'my adapter'" in message


def test_the_command_exits_1_with_the_cause_and_0_with_the_cure(model, adapter):
    (adapter / "added_tokens.json").write_text('{"a1": 384, "a2": 385, "\\u001b[2J": 386}')
    command = [LORAKEET, "check", adapter.name, "--model", model]
    refused, cured = (
        subprocess.run([*command, *flags], capture_output=True, text=True, cwd=adapter.parent)
        for flags in ([], ["--tokenizer", "base"])
    )
    assert refused.returncode == 1 and "\x1b" not in refused.stderr
    assert refused.stderr.startswith(
        "lorakeet: refused (NoEmbeddingRow): its tokenizer has token 386"
    )
    assert cured.returncode == 0 and revision_digest(adapter) in cured.stdout
    assert "its own added tokens, not used" in cured.stdout


def test_every_kind_of_source(model, tiny_adapters, s3, authority, tmp_path, monkeypatch):
    folder = tiny_adapters["a"]
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    (secret := tmp_path / "secret.yaml").write_text(
        secret_yaml("s", s3.secret() | {"token": "hush"})
    )
    with Site(authority) as site, Site() as storage, Hub(storage) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        site.authorization = "Bearer hush"
        hub.authorization = "Bearer hush"
        hub.push("org/a", {"": folder})
        for uri in ("hf://org/a", s3.upload("checked", folder)):
            assert check(uri, "--model", model, "--secret", secret)["digest"] == revision_digest(
                folder
            )
        assert check("hf://org/a", "--model", model)["refusal"]["reason"] == "SourceDenied"
        monkeypatch.setenv("HF_TOKEN", "hush")
        assert check("hf://org/a", "--model", model)["ok"]
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        command = [LORAKEET, "check", site.put("/a?b", tar_of(folder)), "--model", model]
        output = subprocess.check_output([*command, "--secret", secret], text=True)
        assert revision_digest(folder) in output


@pytest.mark.parametrize("engine", ["torch", "vllm"])
def test_a_pickle_passes_unless_it_holds_a_whole_model(
    model, tiny_model, tiny_adapters, tmp_path, engine
):
    shutil.copy(tiny_adapters["a"] / "adapter_config.json", tmp_path)
    arguments = tmp_path, "--model", model, "--set", f"engine={engine}"
    pickled = tmp_path / "adapter_model.bin"
    torch.save(load_file(tiny_adapters["a"] / "adapter_model.safetensors"), pickled)
    assert check(*arguments)["ok"]
    torch.save(load_file(tiny_model / "model.safetensors"), pickled)
    assert "holds a whole model" in check(*arguments)["refusal"]["message"]
