import pytest

from support.kube.control_plane import ControlPlane
from support.kube.kubelet import Kubelet
from support.kube.release import Release


@pytest.fixture(scope="package")
def plane(programs, tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as plane:
        yield plane


@pytest.fixture(scope="package")
def install(plane, tiny_model, tmp_path_factory):
    """Makes a release from layers of values. Each pod's log is in pytest's `pods` folder."""
    with Kubelet(plane, tmp_path_factory.mktemp("pods")) as kubelet:
        yield lambda *values: Release(
            kubelet, tmp_path_factory.mktemp("release"), tiny_model, *values
        )
