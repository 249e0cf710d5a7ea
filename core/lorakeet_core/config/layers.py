"""Combines a config file and `--set` flags into settings."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lorakeet_core.config.settings import Settings
from lorakeet_core.config.yaml_files import YamlError, load_document, read_text, split_documents
from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.names import DEFAULT_POOL
from lorakeet_core.text.chat_template import is_jinja
from lorakeet_core.validation import explain


def read_config_file(path: Path) -> object:
    """Return the one YAML document in a config file, or None if it has none."""
    try:
        loaded = (load_document(text, line) for line, text in split_documents(read_text(path)))
        documents = [document for document in loaded if document is not None]
    except YamlError as error:
        raise SetupError(f"{path}: {error}") from None
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from None
    if len(documents) > 1:
        raise SetupError(f"{path}: it has several documents, and settings are one")
    return documents[0] if documents else None


def build_settings(
    document: object,
    assignments: Iterable[str],
    *,
    model: str | None,
    default_model: str,
    pool: str = DEFAULT_POOL,
) -> Settings:
    """Build settings from a config file's content, then `KEY=VALUE` flags, then `model`.

    `model`, and any key that is not a top-level one, apply to `pool`.
    """
    if document is not None and not isinstance(document, dict):
        raise SetupError("the config file should be a mapping, with a key such as `pools`")
    tree: dict[str, Any] = dict(document or {})
    if pool != DEFAULT_POOL and not (isinstance(tree.get("pools"), dict) and pool in tree["pools"]):
        raise SetupError(f"there is no pool {quoted(pool)} in the config file")
    for assignment in assignments:
        _assign(tree, *_parse_assignment(assignment, pool))
    if model is not None:
        _assign(tree, ["pools", pool, "model"], model)
    pools = tree.get("pools") or {DEFAULT_POOL: None}
    if isinstance(pools, dict) and DEFAULT_POOL in pools:
        default = pools[DEFAULT_POOL] or {}
        if isinstance(default, dict) and "model" not in default:
            _assign(tree, ["pools", DEFAULT_POOL, "model"], default_model)
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        raise SetupError(f"bad settings: {explain(error)}") from None


def _parse_assignment(assignment: str, pool: str) -> tuple[list[str], object]:
    key, equals, text = assignment.partition("=")
    if not key or not equals:
        raise SetupError(f"--set takes KEY=VALUE, not {quoted(assignment)}")
    path = key.strip().split(".")
    if path[0] not in Settings.model_fields:
        path = ["pools", pool, *path]
    if path[-1] == "chatTemplate" and is_jinja(text):
        return path, text  # YAML would read its braces as a mapping.
    try:
        return path, load_document(text)
    except YamlError as error:
        raise SetupError(f"--set {quoted(assignment)}: {error}") from None


def _assign(tree: dict[str, Any], path: list[str], value: object) -> None:
    for key in path[:-1]:
        branch = tree.get(key) or {}
        if not isinstance(branch, dict):
            raise SetupError(f"cannot set {quoted('.'.join(path))}: {key} is not a mapping")
        # The branch is copied, since a YAML anchor may share it with another pool.
        tree[key] = dict(branch)
        tree = tree[key]
    tree[path[-1]] = value
