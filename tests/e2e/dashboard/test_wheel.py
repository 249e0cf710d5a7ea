"""The dashboard is static files, so no failed import would show that the wheel lacks one."""

from zipfile import ZipFile

from lorakeet_router.admin.app import FOLDER
from support.images import build_stage


def test_the_wheel_has_every_file_of_the_dashboard(stages):
    (wheel,) = (build_stage("wheel", stages) / "wheels").glob("lorakeet-*.whl")
    with ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.startswith("lorakeet_router/ui/")}
    assert "lorakeet_router/ui/index.html" in packed
    assert packed == {f"lorakeet_router/ui/{file.name}" for file in FOLDER.iterdir()}
