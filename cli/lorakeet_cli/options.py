"""The options that several commands share, and the settings that `--config` and `--set` give."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lorakeet_core.names import DEFAULT_POOL
from lorakeet_core.quantities import parse_duration

if TYPE_CHECKING:
    from lorakeet_core.config.settings import Settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

OptionalConfig = Annotated[Path | None, typer.Option(help="A YAML file of settings.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One setting, such as slots=16."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def number(help: str, low: float, high: float, **more: Any) -> Any:
    """Return an option for a number in a range. Typer's own ranges let NaN through."""
    return typer.Option(parser=_within(float, low, high), metavar="NUMBER", help=help, **more)


def duration(help: str, low: float = 0.0, high: float = 86_400) -> Any:
    parser = _within(parse_duration, low, high, " s")
    return typer.Option(parser=parser, metavar="DURATION", help=help)


def _within(
    parse: Callable[[str], float], low: float, high: float, unit: str = ""
) -> Callable[[str], float]:
    def checked(text: str) -> float:
        try:
            value = parse(text)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None
        if not low <= value <= high:
            limits = f"from {low:g} to {high:g}" if high < math.inf else f"at least {low:g}"
            raise typer.BadParameter(f"it should be {limits}{unit}")
        return value

    return checked


DrainSeconds = Annotated[float, duration("How long it may go on after SIGTERM.", high=math.inf)]
ResyncSeconds = Annotated[
    float, duration("How often to list everything, in case a watch missed it.", 1, math.inf)
]


def read_settings(
    config: Path | None,
    assignments: Sequence[str] | None = None,
    model: str | None = None,
    default_model: str = DEFAULT_MODEL,
    pool: str = DEFAULT_POOL,
) -> "Settings":
    from lorakeet_core.config.layers import build_settings, read_config_file

    document = read_config_file(config) if config else None
    return build_settings(
        document, assignments or (), model=model, default_model=default_model, pool=pool
    )
