import gc
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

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


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Or each full collection of garbage goes through all of torch and transformers."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture go to one worker. Slow ones go first, to leave no tail."""
    slow = (
        "kubernetes",
        "chart",
        "soak",
        "up",
        "clients",
        "dashboard",
        "vllm",
        "node_agent",
        "engine",
    )
    ranks = {folder: rank for rank, folder in enumerate(slow)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(slow)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))


def _group_of(item):
    folder = item.path.parent.name
    for fixture, group in {"plane": "cluster", "s3": "cluster", "stages": "images"}.items():
        if fixture in item.fixturenames:
            return group
    if folder == "chart":
        return "cluster"
    return folder if folder == "clients" else f"{folder}.{item.path.stem}"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import torch

    from support.models import make_tiny_model

    # The agents under test need the other cores.
    torch.set_num_threads(1)
    return make_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def tiny_adapters(tiny_model, tmp_path_factory):
    """They differ in rank, scale and modules. `a` and `b` have the same form."""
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
    """By adapter name, and None for the base model."""
    from support.reference import Reference

    adapters = {None: None} | tiny_adapters
    return {name: Reference(tiny_model, folder) for name, folder in adapters.items()}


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
def stages(tmp_path_factory):
    """A folder for the Dockerfile's stages."""
    yield (folder := tmp_path_factory.mktemp("stages"))
    shutil.rmtree(folder)  # torch is large.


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
    """It signs the certificates of the tests' web servers."""
    import trustme

    return trustme.CA()


@pytest.fixture(scope="session")
def plane(programs, tmp_path_factory):
    from support.kube.control_plane import ControlPlane

    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as plane:
        yield plane


@pytest.fixture(scope="session")
def install(plane, tiny_model, tmp_path_factory):
    """Makes a release from layers of values. Each pod's log is in pytest's `pods` folder."""
    from support.kube.kubelet import Kubelet
    from support.kube.release import Release

    with Kubelet(plane, tmp_path_factory.mktemp("pods")) as kubelet:
        yield lambda *values: Release(
            kubelet, tmp_path_factory.mktemp("release"), tiny_model, *values
        )
