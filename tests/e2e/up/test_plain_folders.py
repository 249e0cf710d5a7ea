"""`lorakeet up` on a folder of adapters, with no YAML."""

from lorakeet_operator.local.manifests import read_manifests
from support.awkward import make_awkward_folders, run_import
from support.cluster import Cluster
from support.models import make_adapter, make_tiny_model, random_prompt

PROMPT = random_prompt(4)


def test_300_awkward_folders_answer_under_their_old_names(tiny_model, tiny_adapters, tmp_path):
    root = tmp_path / "loras"
    digests = make_awkward_folders(tiny_adapters["d"], root)
    make_adapter(tiny_model, root / "untrained", 0, strength=0)
    make_adapter(other := make_tiny_model(tmp_path / "other", hidden_size=32), root / "misfit", 0)
    # The agents' copies lie under PATH, and must not pass for more adapters.
    with Cluster(root, "--model", tiny_model, "--agents=1", "--state-dir", root / "state") as up:
        assert "every adapter in it is served" in up.output and "301 of 302 adapters" in up.output
        assert {name: up.complete(name, PROMPT, 1).revision for name in digests} == digests
        assert up.complete("untrained", PROMPT).text == up.complete("base:default", PROMPT).text
        served = {each["name"]: each for each in up.state()["adapters"]}
    assert served["default/untrained"]["reason"] == "NoEffect"
    names = f"names '{other}', and the pool runs '{tiny_model}'"
    assert names in served.pop("default/misfit")["message"]
    # An import gives the same names, so a team can move from the folder to its YAML.
    (tmp_path / "all.yaml").write_bytes(run_import(root, "--model", tiny_model).stdout_bytes)
    imported = {each.name: each.spec.aliases for each in read_manifests(tmp_path / "all.yaml")}
    assert imported == {name: each["aliases"] for name, each in served.items()}
