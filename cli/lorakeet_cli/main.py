"""The `lorakeet` command. Each subcommand imports what it needs, so that `--help` is quick."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from lorakeet_cli import load_commands
from lorakeet_cli.options import (
    DEFAULT_MODEL,
    AsJson,
    Assignments,
    DrainSeconds,
    OptionalConfig,
    ResyncSeconds,
    duration,
    read_settings,
)
from lorakeet_core.errors import LorakeetError
from lorakeet_core.names import (
    ADMIN_PORT,
    AGENT_PORT,
    CLIENT_PORT,
    DEFAULT_POOL,
    LOOPBACK,
    OPERATOR_PORT,
)
from lorakeet_core.runtime.gc import gc_paused

SERVICES = "The services, as the Helm chart runs them"

Config = Annotated[Path, typer.Option(help="A YAML file of settings.")]
Model = Annotated[
    str | None,
    typer.Option(help="A Hugging Face model name, or a folder.", show_default=DEFAULT_MODEL),
]
Name = Annotated[str, typer.Option(help="Its pod's name.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535)]
USAGE_HELP = "A file to which each request adds a JSON line, or - for standard output."
Tokenizer = StrEnum("Tokenizer", ["adapter", "base"])
WhoseTokenizer = Annotated[Tokenizer, typer.Option(help="As in the Adapter's spec.")]
Pool = Annotated[str, typer.Option(help="Which pool of the settings it is for.")]
SecretFile = Annotated[
    Path | None, typer.Option(help="A Secret's YAML file.", show_default="your own credentials")
]
RequestFilter = StrEnum("RequestFilter", ["recent", "slowest", "failed"])
UsageOrder = StrEnum("UsageOrder", ["requests", "failed", "slowest", "tokens", "device", "unused"])

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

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
            help="Adapter YAML, or folders of it or of adapters, followed as they change.",
            show_default="the packaged examples",
        ),
    ] = None,
    model: Model = None,
    agents: Annotated[
        int | None,
        typer.Option(min=1, max=64, help="Agents in each pool.", show_default="2, or 1 on vLLM"),
    ] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The OpenAI API. 0 takes a free port.")
    ] = CLIENT_PORT,
    admin_port: Annotated[
        int, typer.Option(min=0, max=65535, help="Dashboard and metrics. 0 takes a free port.")
    ] = ADMIN_PORT,
    state_dir: Annotated[
        Path | None,
        typer.Option(help="Keeps revisions across runs.", show_default="a temporary folder"),
    ] = None,
    config: OptionalConfig = None,
    assignments: Assignments = None,
    usage_log: Annotated[Path | None, typer.Option(help=USAGE_HELP)] = None,
) -> None:
    """Run the whole system on this machine, on loopback."""
    with gc_paused():
        settings = read_settings(config, assignments, model)
        from lorakeet_cli.up.command import run_up

    run_up(settings, paths or [], agents, port, admin_port, state_dir, usage_log)


@app.command()
def check(
    source: Annotated[
        str, typer.Argument(help="A path, or an hf://, s3://, https:// or file:// uri.")
    ],
    model: Model = None,
    config: OptionalConfig = None,
    assignments: Assignments = None,
    pool: Pool = DEFAULT_POOL,
    tokenizer: WhoseTokenizer = Tokenizer.adapter,
    secret: SecretFile = None,
    as_json: AsJson = False,
) -> None:
    """Say whether an adapter can be served, and what it uses. Exits 1 if it is refused."""
    with gc_paused():
        from lorakeet_cli.check import run_check

    settings = read_settings(config, assignments, model, pool=pool)
    run_check(source, secret, settings, pool, own_tokenizer=tokenizer == "adapter", as_json=as_json)


@app.command("import")
def import_adapters(
    folder: Annotated[
        str | None,
        typer.Argument(metavar="DIR", help="A folder or an s3:// prefix, searched at any depth."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The base model: a Hugging Face name, or a folder.")
    ] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="The Adapters' namespace.")
    ] = None,
    uri: Annotated[
        str | None, typer.Option(help="Where agents will see DIR.", show_default="where it is")
    ] = None,
    vllm: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Your vLLM command line, or - for standard input."),
    ] = None,
    write_settings: Annotated[
        Path | None, typer.Option(help="A file for the settings, for `up --config` or `helm -f`.")
    ] = None,
    config: OptionalConfig = None,
    assignments: Assignments = None,
    pool: Pool = DEFAULT_POOL,
    tokenizer: WhoseTokenizer = Tokenizer.adapter,
    secret: SecretFile = None,
) -> None:
    """Check every adapter in a folder, and print their Adapter YAML. Exits 1 if any is refused."""
    with gc_paused():
        from lorakeet_cli.importing.command import run_import
        from lorakeet_cli.importing.pool_settings import plan_settings
        from lorakeet_cli.importing.resources import Destination

    plan = plan_settings(vllm, config, assignments or [], model, pool)
    run_import(folder, uri, plan, Destination(namespace, pool, tokenizer), secret, write_settings)


@app.command()
def status(
    adapter: Annotated[
        str | None, typer.Argument(help="Show one adapter, as NAME or NAMESPACE/NAME.")
    ] = None,
    request: Annotated[
        str | None, typer.Option(metavar="ID", help="Explain one request, by its x-request-id.")
    ] = None,
    requests: Annotated[RequestFilter | None, typer.Option(help="List requests.")] = None,
    usage: Annotated[
        UsageOrder | None, typer.Option(help="List every adapter's last hour, in this order.")
    ] = None,
    history: Annotated[
        bool, typer.Option("--history", help="List the revisions that `lorakeet up` keeps.")
    ] = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Look again every 2 s.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print what the router said.")] = False,
    admin_port: Annotated[
        int, typer.Option(min=1, max=65535, help="The admin port on this machine.")
    ] = ADMIN_PORT,
) -> None:
    """Show the adapters, agents and requests of a running Lorakeet."""
    with gc_paused():
        from lorakeet_cli.status.command import Subject, show_status

    subject = Subject(adapter, request, requests.value if requests else None, history, usage)
    show_status(admin_port, subject, as_json=as_json, watch=watch)


@app.command()
def purge(
    namespace: Annotated[str, typer.Argument(help="The tenant's namespace.")],
    status: Annotated[
        bool, typer.Option("--status", help="Report on its last purge, and begin none.")
    ] = False,
    wait_seconds: Annotated[float, duration("How long to wait for confirmations.")] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print what the router said.")] = False,
    admin_port: Annotated[
        int, typer.Option(min=1, max=65535, help="The admin port on this machine.")
    ] = ADMIN_PORT,
) -> None:
    """Erase a tenant's KV, cached prompts and deleted Adapters. Exits 3 unless all confirm."""
    with gc_paused():
        from lorakeet_cli.purge import run_purge

    code = run_purge(namespace, admin_port, wait_seconds, begins=not status, as_json=as_json)
    raise typer.Exit(code)


@app.command()
def connector(
    folder: Annotated[Path, typer.Argument(help="Where to put it, and its sockets.")],
) -> None:
    """Copy out the KV connector for a vLLM that you run, and print how to start vLLM with it."""
    with gc_paused():
        from lorakeet_cli.connector import run_connector

    run_connector(folder)


app.command()(load_commands.bench)
app.command()(load_commands.simulate)


@app.command(rich_help_panel=SERVICES)
def operator(
    config: Config,
    name: Name,
    namespace: Annotated[str, typer.Option(help="Where agents, routers and the Lease are.")],
    selector: Annotated[str, typer.Option(help="The labels of this installation's pods.")],
    lease: Annotated[str, typer.Option(help="The Lease that elects the leader.")] = "lorakeet",
    secret: Annotated[
        str | None,
        typer.Option(
            help="A Secret in which to generate the credentials that the environment lacks."
        ),
    ] = None,
    resync_seconds: ResyncSeconds = 60,
    read_secrets: Annotated[
        bool,
        typer.Option("--read-secrets", help="Follow the Secrets that are labelled for Lorakeet."),
    ] = False,
    overrides: Annotated[
        str | None, typer.Option(help="A ConfigMap in which to keep live changes of settings.")
    ] = None,
    host: Host = LOOPBACK,
    port: Port = OPERATOR_PORT,
) -> None:
    """Place the cluster's Adapters on agents, and report their status."""
    with gc_paused():
        from lorakeet_cli.services.operator import run_operator
        from lorakeet_operator.kube.leader import Installation

    installation = Installation(
        name, namespace, selector, lease, secret, resync_seconds, read_secrets, overrides
    )
    run_operator(read_settings(config), installation, host, port)


@app.command(rich_help_panel=SERVICES)
def router(
    name: Name,
    hosts: Annotated[
        list[str] | None,
        typer.Option("--host", help="An address to listen on.", show_default=LOOPBACK),
    ] = None,
    port: Port = CLIENT_PORT,
    admin_port: Port = ADMIN_PORT,
    drain_seconds: DrainSeconds = 110,
    usage_log: Annotated[Path, typer.Option(help=USAGE_HELP)] = Path("-"),
) -> None:
    """Serve the OpenAI API from the catalog in Redis."""
    with gc_paused():
        from lorakeet_cli.services.router import run_router

    run_router(name, hosts or [LOOPBACK], port, admin_port, drain_seconds, usage_log)


@app.command(rich_help_panel=SERVICES)
def agent(
    config: Config,
    name: Name,
    state_dir: Annotated[Path, typer.Option(help="Keeps its adapter files and last orders.")],
    pool: Annotated[str, typer.Option(help="Which pool of the settings it is in.")] = DEFAULT_POOL,
    host: Host = LOOPBACK,
    port: Port = AGENT_PORT,
    threads: Annotated[int, typer.Option(min=0, help="For the model. 0 takes every core.")] = 0,
    drain_seconds: DrainSeconds = 110,
    kv_folder: Annotated[
        str, typer.Option(help="Its own folder under each KV disk's path.", show_default="its name")
    ] = "",
    vllm_url: Annotated[
        str, typer.Option(help="Its pod's vLLM, started with the pool's settings. It waits for it.")
    ] = "",
    vllm_hang_file: Annotated[
        str, typer.Option(help="A file to create when that vLLM hangs, for its liveness probe.")
    ] = "",
    require_gpu: Annotated[
        bool, typer.Option("--require-gpu", help="Exit if there is no usable GPU.")
    ] = False,
) -> None:
    """Run one pool's base model and its adapters."""
    with gc_paused():
        from lorakeet_cli.services.agent import run_agent

    run_agent(
        read_settings(config),
        pool,
        name,
        state_dir,
        host,
        port,
        threads,
        drain_seconds,
        kv_folder,
        vllm_url,
        vllm_hang_file,
        require_gpu=require_gpu,
    )


def main() -> None:
    try:
        app()
    except* LorakeetError as errors:  # A task group wraps what its tasks raise.
        failure: BaseException = errors
    else:
        return
    from lorakeet_cli.services.environment import exit_with

    while isinstance(failure, BaseExceptionGroup):
        failure = failure.exceptions[0]
    exit_with(failure)
