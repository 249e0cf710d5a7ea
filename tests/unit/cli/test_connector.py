"""`lorakeet connector`, and the folder that it makes."""

import json
import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import lorakeet_connector
from lorakeet_core.errors import SetupError
from lorakeet_node_agent.engines.vllm.connector_folder import install_connector

PACKAGE = Path(lorakeet_connector.__file__).parent


def modules_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.py")}


@pytest.fixture
def folder():
    """Its path is short enough for sockets, which pytest's may not be."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name).resolve()


def test_a_shell_takes_what_is_printed_and_no_engine_is_imported(folder):
    command = [sys.executable, "-X", "importtime", "-c", "import lorakeet_cli.main as m; m.main()"]
    run = subprocess.run(
        [*command, "connector", "it's"], cwd=folder, capture_output=True, text=True, check=True
    )
    imported = {line.split()[-1] for line in run.stderr.splitlines()}
    assert "typer" in imported and not {"torch", "vllm"} & imported
    variable, flag = (line for line in run.stdout.splitlines() if line.startswith(" "))
    script = f'{variable}; printf "%s\\n" "$PYTHONPATH" {flag}'
    output = subprocess.check_output(
        ["/bin/sh", "-c", script], env={"PYTHONPATH": "/own"}, text=True
    )
    path, argument = output.splitlines()
    assert path == f"{folder}/it's:/own"
    config = json.loads(argument.removeprefix("--kv-transfer-config="))
    assert config["kv_connector_extra_config"] == {"sockets": f"{folder}/it's/sockets"}
    assert modules_in(folder / "it's/lorakeet_connector") == modules_in(PACKAGE) != {}


def test_a_second_copy_drops_old_modules_and_makes_the_sockets_private_again(folder):
    sockets = install_connector(folder)
    (folder / "lorakeet_connector/old.py").touch()
    (sockets / "kv-0").touch()
    sockets.chmod(0o777)
    assert install_connector(folder) == sockets
    assert modules_in(folder / "lorakeet_connector") == modules_in(PACKAGE)
    assert stat.S_IMODE(sockets.stat().st_mode) == 0o700 and (sockets / "kv-0").exists()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("x" * 90, "too long a path for Unix sockets"),
        ("a:b", "cannot be on PYTHONPATH"),
        ("file", "cannot write .*file: File exists"),
        ("linked", "sockets is a link"),
        ("own", "is Lorakeet's own copy"),
    ],
)
def test_an_unfit_folder_is_named(folder, monkeypatch, name, cause):
    (folder / "file").touch()
    (folder / "linked").mkdir()
    (folder / "linked/sockets").symlink_to(folder)
    (folder / "own/lorakeet_connector").mkdir(parents=True)
    monkeypatch.setattr(lorakeet_connector, "__file__", f"{folder}/own/lorakeet_connector/a.py")
    with pytest.raises(SetupError, match=cause):
        install_connector(folder / name)


def test_sockets_of_another_user_are_refused(folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.raises(SetupError, match="another user's"):
        install_connector(folder)
