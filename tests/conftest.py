"""The order of the tests, and the fixtures that all folders share. README.md has the layout."""

import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

TESTS = Path(__file__).parent
# Quick tests run last, where they fill the gaps, so that the workers end together.
SLOWEST_FIRST = (
    "e2e/kubernetes",
    "e2e/soak",
    "e2e",
    "integration/vllm",
    "integration/node_agent",
    "integration",
)

# `make test-kubelet` sets this, and pods then run on a real kubelet and not as local processes.
ON_KUBELET = bool(os.environ.get("LORAKEET_TEST_KUBELET"))
collect_ignore = [] if ON_KUBELET else ["e2e/kubelet"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")
# No test may find real AWS credentials, or ask a metadata service for some.
for variable in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[variable]
os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Idle OpenMP threads spin by default, on cores that the other test processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Helm and the control plane spend less CPU time if Go collects garbage less often.
os.environ.setdefault("GOGC", "400")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Freeze what collection imports, or each full garbage collection would walk all of torch."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=_rank_of)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))


def _is_in(item, folder):
    return item.path.is_relative_to(TESTS / folder)


def _rank_of(item):
    ranks = (rank for rank, folder in enumerate(SLOWEST_FIRST) if _is_in(item, folder))
    return next(ranks, len(SLOWEST_FIRST))


def _group_of(item):
    """Name the tests that one xdist worker runs together, so that a costly fixture starts once."""
    uses = set(item.fixturenames)
    # One worker with every test of the control plane would end long after the others.
    if _is_in(item, "e2e") and "plane" in uses and "s3" not in uses:
        return "kubernetes"
    if uses & {"plane", "s3"}:
        return "plane-and-s3"
    if _is_in(item, "e2e/clients"):
        return "clients"
    return ".".join(item.path.relative_to(TESTS).with_suffix("").parts)


@pytest.fixture
def caplog(caplog):
    """Collect earlier tests' garbage first, since asyncio logs what it finds unfinished there."""
    gc.collect()
    return caplog


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import torch

    from support.models import make_tiny_model

    # The agents under test need the other cores.
    torch.set_num_threads(1)
    return make_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def tiny_adapters(tiny_model, tmp_path_factory):
    """The folders of four adapters. They differ in rank, scale and modules, but for `a` and `b`."""
    from support.models import make_adapter

    folder = tmp_path_factory.mktemp("adapters")
    forms = {
        "a": {},
        "b": {},
        "c": {"rank": 16, "use_rslora": True, "target_modules": "all-linear", "strength": 0.02},
        "d": {"rank": 1, "target_modules": ["v_proj", "layers.1.mlp.up_proj"], "strength": 0.5},
    }
    return {
        name: make_adapter(tiny_model, folder / name, seed, **form)
        for seed, (name, form) in enumerate(forms.items())
    }


@pytest.fixture(scope="session")
def references(tiny_model, tiny_adapters):
    """The reference of each tiny adapter by its name, and of the base model under None."""
    from support.reference import Reference

    adapters = {None: None} | tiny_adapters
    return {name: Reference(tiny_model, folder) for name, folder in adapters.items()}


@pytest.fixture(scope="session")
def brake(tmp_path_factory):
    """A brake for a `Cluster` that is started with its `env`."""
    from support.brake import Brake

    return Brake(tmp_path_factory.mktemp("brake") / "applied")


@pytest.fixture(scope="session")
def smollm():
    from lorakeet_cli.models import find_model
    from support.models import SMOLLM

    return find_model(SMOLLM)


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    from support.tokenizers import make_sentencepiece

    return make_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    from support.tokenizers import make_sentencepiece

    return make_sentencepiece(tmp_path_factory.mktemp("mistral"), "mistral")


@pytest.fixture(scope="session")
def qwen(tiny_model, tmp_path_factory):
    from support.tokenizers import make_qwen

    return make_qwen(tmp_path_factory.mktemp("qwen"), tiny_model)


@pytest.fixture(scope="session")
def programs():
    from support.programs import MissingPrograms, find_programs

    try:
        return find_programs()
    except MissingPrograms as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))


@pytest.fixture(scope="session")
def s3(programs, tmp_path_factory):
    from support.s3 import S3Server

    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def authority():
    """The certificate authority of the tests' web servers."""
    import trustme

    return trustme.CA()


@pytest.fixture(scope="session")
def plane(programs, tmp_path_factory):
    from support.guest.cluster import GuestPlane
    from support.kube.control_plane import ControlPlane

    with (GuestPlane if ON_KUBELET else ControlPlane)(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


@pytest.fixture(scope="session")
def install(plane, tiny_model, tmp_path_factory):
    """A function that makes a Release from layers of values. Logs are in pytest's `pods` folder."""
    from support.guest.cluster import GuestKubelet
    from support.kube.kubelet import Kubelet
    from support.kube.release import Release

    folder = tmp_path_factory.mktemp("pods")
    with (GuestKubelet if ON_KUBELET else Kubelet)(plane, folder) as kubelet:

        def install(*values, model=tiny_model):
            return Release(kubelet, tmp_path_factory.mktemp("release"), model, *values)

        yield install
