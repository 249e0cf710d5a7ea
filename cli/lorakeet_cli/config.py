"""Settings from `--config` and `--set`."""

from collections.abc import Sequence
from pathlib import Path

from lorakeet_core.errors import SetupError
from lorakeet_core.names import DEFAULT_POOL
from lorakeet_core.settings import Settings, build_settings
from lorakeet_core.yaml_files import YamlError, load_document, read_text


def read_settings(
    config: Path | None,
    assignments: Sequence[str],
    model: str | None,
    default_model: str,
    pool: str = DEFAULT_POOL,
) -> Settings:
    try:
        document = load_document(read_text(config)) if config else None
    except YamlError as error:
        raise SetupError(f"{config}: {error}") from None
    except OSError as error:
        raise SetupError(f"{config} cannot be read: {error.strerror}") from None
    return build_settings(
        document, assignments, model=model, default_model=default_model, pool=pool
    )
