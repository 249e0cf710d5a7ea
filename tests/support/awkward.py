"""Folders of adapters, named as teams name them, and `lorakeet import` in the test's process."""

import shutil

from typer.testing import CliRunner

from lorakeet_cli.main import app
from lorakeet_core.protocol.digests import revision_digest

NAMES = [
    *("sql", "SQL", "Sql", "sql v2", "sql_v2", "sql-v2", "sql.v2", "sql..v2", " sql", "sql "),
    *("Résumé", "Köln", "日本語", "中文", "🦜", "Straße", "a\u2028b", "x" * 255, "y" * 253),
    *("1.10", "007", "1e5", "0x1f", "0o7", "1_000", "12:30", "2026-01-01", "~", "null", "="),
    *("y", "n", "no", "on", "true", "Yes", "---", "-rf", "_", "*a", "&a", "!a", "<<", "@a"),
    *("a: b", "a #b", 'a"b', "a'b", "a\\b", "50%", "a%20b", "a?b=c", "a+b", "{a}", "[a]", "$HOME"),
    *("team/sql", "team/SQL", "team b/2026/sql", "run/checkpoint-5", "run/checkpoint-10"),
]
_FORMS = ("Customer {} (final)", "customer_{}", "customer-{}", "Clients/Ünïcode {}", "{}")


def copy_adapter(original, folder, mark=0):
    """Copy an adapter. Each `mark` gives it another digest."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    with (folder / "adapter_config.json").open("a") as config:
        config.write(" " * mark)
    return folder


def make_awkward_folders(original, root, count=300):
    """Return the digest of each folder, by its path under `root`."""
    more = (_FORMS[index % len(_FORMS)].format(index) for index in range(count - len(NAMES)))
    names = [*NAMES, *more]
    return {n: revision_digest(copy_adapter(original, root / n, i)) for i, n in enumerate(names)}


def run_import(*arguments, **options):
    result = CliRunner().invoke(app, ["import", *map(str, arguments)], **options)
    assert "hush" not in result.output
    return result
