"""The `lorakeet` command. Each subcommand imports what it needs, so that `--help` is quick."""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from lorakeet_core.errors import LorakeetError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENT_PORT, ADMIN_PORT = 8000, 8001

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"lorakeet {version('lorakeet')}")
        raise typer.Exit


@app.callback()
def lorakeet(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve many LoRA adapters behind one OpenAI-compatible endpoint."""


@app.command()
def up(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[PATH]...",
            help="Adapter YAML files, or folders of them, followed as they change.",
            show_default="the packaged examples",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="A Hugging Face model name, or a folder.", show_default=DEFAULT_MODEL),
    ] = None,
    agents: Annotated[int, typer.Option(min=1, max=64, help="Agents in each pool.")] = 2,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The OpenAI API. 0 takes a free port.")
    ] = CLIENT_PORT,
    admin_port: Annotated[
        int, typer.Option(min=0, max=65535, help="State and metrics. 0 takes a free port.")
    ] = ADMIN_PORT,
    state_dir: Annotated[
        Path | None,
        typer.Option(help="Keeps revisions across runs.", show_default="a temporary folder"),
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="One setting, such as slots=16."),
    ] = None,
) -> None:
    """Run the whole system on this machine, on loopback."""
    from lorakeet_cli.up import read_settings, run_up

    settings = read_settings(config, assignments or [], model, DEFAULT_MODEL)
    run_up(settings, paths or [], agents, port, admin_port, state_dir)


@app.command()
def status(
    admin_port: Annotated[
        int, typer.Option(min=1, max=65535, help="The admin port on this machine.")
    ] = ADMIN_PORT,
    as_json: Annotated[bool, typer.Option("--json", help="Print /admin/state.")] = False,
) -> None:
    """Show the adapters and agents of a running Lorakeet."""
    from lorakeet_cli.status import show_status

    show_status(admin_port, as_json=as_json)


def main() -> None:
    try:
        app()
    except LorakeetError as error:
        from lorakeet_cli.terminal import one_line

        sys.exit(f"lorakeet: {one_line(str(error))}")
