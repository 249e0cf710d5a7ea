"""The operator, router and agent commands: how they fail to start."""

import pytest

from support.cluster import failure

CREDENTIALS = {"LORAKEET_TOKEN": "token", "LORAKEET_REDIS_URL": "redis://127.0.0.1:1"}
OPERATOR = ["operator", "--name=me", "--namespace=here", "--selector=a=b", "--port=0"]


@pytest.fixture
def config(tmp_path):
    (tmp_path / "settings.yaml").write_text("pools: {default: {model: any}}")
    return f"--config={tmp_path / 'settings.yaml'}"


@pytest.mark.parametrize(
    ("service", "changes", "cause"),
    [
        ("router", {"LORAKEET_TOKEN": " "}, "LORAKEET_TOKEN is not set"),
        ("router", {"LORAKEET_TOKEN": "two\nlines"}, "LORAKEET_TOKEN should be one line"),
        ("router", {"LORAKEET_REDIS_URL": "localhost"}, "the Redis URL should be"),
        ("router", {"LORAKEET_REDIS_CA_FILE": "ca.crt"}, "needs a rediss:// URL"),
        ("operator", {"KUBECONFIG": "settings.yaml"}, "no credentials for Kubernetes"),
        ("agent", {}, "there is no pool 'big'; pools: default"),
    ],
)
def test_a_service_that_cannot_start_says_why(
    config, tmp_path, monkeypatch, service, changes, cause
):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.chdir(tmp_path)
    arguments = {
        "router": ["router", "--name=me", "--port=0", "--admin-port=0"],
        "operator": [*OPERATOR, config],
        "agent": ["agent", config, "--name=me", "--pool=big", f"--state-dir={tmp_path}"],
    }
    assert cause in failure(*arguments[service], env=CREDENTIALS | changes)


def test_a_hang_file_that_could_not_be_made_is_refused_at_start(tmp_path):
    (config := tmp_path / "settings.yaml").write_text("pools: {default: {model: a, engine: vllm}}")
    agent = ["agent", f"--config={config}", "--name=me", f"--state-dir={tmp_path}"]
    agent.append(f"--vllm-hang-file={tmp_path}/missing/hung")
    assert "needs --vllm-url" in failure(*agent, env=CREDENTIALS)
    assert "cannot write to" in failure(*agent, "--vllm-url=http://127.0.0.1:1", env=CREDENTIALS)
