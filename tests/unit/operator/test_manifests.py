from lorakeet_operator.local.manifests import read_manifests
from support.cluster import adapter_yaml


def test_only_changed_documents_are_parsed_again_and_a_problem_follows_its_line(tmp_path):
    path = tmp_path / "adapters.yaml"
    parsed = {}

    def read(*documents):
        path.write_text("".join(f"---\n{document}" for document in documents))
        manifests = read_manifests(path, parsed)
        assert manifests == read_manifests(path)
        return manifests

    same, old, new = (adapter_yaml(f"team/{name}", f"s3://bucket/{name}") for name in "abc")
    broken = adapter_yaml("team/d", "s3://bucket/d", replicas=0)
    first = read(broken, same, old)
    second = read(new, same, same, broken)
    assert second[1] is first[1] and second[3].problem != first[0].problem
    assert len(parsed) == 2
