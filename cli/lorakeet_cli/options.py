"""Options that several commands have."""
# MERGED Settings from `--config` and `--set`.

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from lorakeet_core.config.layers import build_settings
from lorakeet_core.config.settings import Settings
from lorakeet_core.config.yaml_files import YamlError, load_document, read_text, split_documents
from lorakeet_core.errors import SetupError
from lorakeet_core.names import DEFAULT_POOL
from lorakeet_core.quantities import parse_duration

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

OptionalConfig = Annotated[Path | None, typer.Option(help="A YAML file of settings.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One setting, such as slots=16."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def number(help: str, low: float, high: float, **more: Any) -> Any:
    """Typer's own ranges let NaN through."""
    return typer.Option(parser=_within(float, low, high), metavar="NUMBER", help=help, **more)


def duration(help: str, low: float = 0.0, **more: Any) -> Any:
    parser = _within(parse_duration, low, 86_400)
    return typer.Option(parser=parser, metavar="DURATION", help=help, **more)


def _within(parse: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def checked(text: str) -> float:
        try:
            value = parse(text)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None
        if not low <= value <= high:
            raise typer.BadParameter(f"it should be from {low:g} to {high:g}")
        return value

    return checked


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
