"""Settings from `--config` and `--set`."""

from collections.abc import Sequence
from pathlib import Path

from lorakeet_core.errors import SetupError
from lorakeet_core.names import DEFAULT_POOL
from lorakeet_core.settings import Settings
from lorakeet_core.settings_input import build_settings
from lorakeet_core.yaml_files import YamlError, load_document, read_text, split_documents


def read_settings(
    config: Path | None,
    assignments: Sequence[str],
    model: str | None,
    default_model: str,
    pool: str = DEFAULT_POOL,
) -> Settings:
    try:
        pieces = split_documents(read_text(config) if config else "")
        loaded = (load_document(text, line) for line, text in pieces)
        document, *others = [found for found in loaded if found is not None] or [None]
        if others:
            raise YamlError("it has several documents, and settings are one")
    except YamlError as error:
        raise SetupError(f"{config}: {error}") from None
    except OSError as error:
        raise SetupError(f"{config} cannot be read: {error.strerror}") from None
    return build_settings(
        document, assignments, model=model, default_model=default_model, pool=pool
    )
