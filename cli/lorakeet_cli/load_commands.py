"""The commands `lorakeet bench` and `lorakeet simulate`, which share their options for traffic."""

import math
import os
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from lorakeet_cli.options import (
    AsJson,
    Assignments,
    OptionalConfig,
    duration,
    number,
    read_settings,
)
from lorakeet_cli.traffic.traces import (
    MAX_IDS,
    MAX_RANK,
    MAX_REQUESTS,
    MAX_TOKENS,
    Trace,
    read_trace,
)
from lorakeet_cli.traffic.workloads import (
    DEFAULT_ZIPF,
    Shape,
    make_trace,
    with_activation,
    with_adapters,
    with_adapters_by_turn,
    with_ranks,
)
from lorakeet_core.errors import SetupError, quoted
from lorakeet_core.names import CLIENT_PORT, LOOPBACK, http_url
from lorakeet_core.protocol.block_keys import BLOCK_TOKENS
from lorakeet_core.runtime.gc import gc_paused

_SYNTHETIC = "Synthetic traffic"
_TRACE_HELP = "Requests in Mooncake's format, gzipped or not."
_SHAPES = "rate", "conversations", "turns", "context_tokens", "question_tokens", "reply_tokens"

Speedup = Annotated[float, number("Play the trace this many times as fast.", 1e-3, 4096)]
Skip = Annotated[int, typer.Option(min=0, help="Leave out the trace's first requests.")]
Zipf = Annotated[float, number("The n-th adapter is asked for 1 / n^ZIPF as often.", 0, 10)]
Seed = Annotated[int, typer.Option(help="For all that is drawn at random.")]
Workload = StrEnum("Workload", ["chat", "documents", "unique"])
Policy = StrEnum(
    "Policy", ["lorakeet", "round-robin", "least-loaded", "consistent-hash", "longest-prefix"]
)
SearchVariable = StrEnum("SearchVariable", ["agents", "slots", "kv.ram.size", "speedup"])


def _count(help: str, high: int = MAX_TOKENS) -> Any:
    return typer.Option(min=1, max=high, help=help, rich_help_panel=_SYNTHETIC)


def bench(
    context: typer.Context,
    url: Annotated[
        str, typer.Option(help="The endpoint. Its key is read from OPENAI_API_KEY.")
    ] = f"{http_url(LOOPBACK, CLIENT_PORT)}/v1",
    model: Annotated[
        list[str] | None,
        typer.Option(help="Repeat it, the most popular first.", show_default="its adapters"),
    ] = None,
    trace: Annotated[Path | None, typer.Option(help=_TRACE_HELP)] = None,
    requests: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_REQUESTS, show_default=f"{Shape.requests}, or the whole trace"),
    ] = None,
    skip: Skip = 0,
    speedup: Speedup = 1.0,
    zipf: Zipf = DEFAULT_ZIPF,
    seed: Seed = 0,
    workload: Annotated[Workload, typer.Option(rich_help_panel=_SYNTHETIC)] = Workload.chat,
    rate: Annotated[
        float, number("Requests a second.", 1e-3, 1e5, rich_help_panel=_SYNTHETIC)
    ] = Shape.rate,
    conversations: Annotated[int, _count("Open chats, or documents.", 10**5)] = Shape.conversations,
    turns: Annotated[int, _count("In a chat.", 1000)] = Shape.turns,
    context_tokens: Annotated[
        int, _count("A chat's opening, or a document.")
    ] = Shape.context_tokens,
    question_tokens: Annotated[int, _count("What each turn asks.")] = Shape.question_tokens,
    reply_tokens: Annotated[int, _count("Each reply.")] = Shape.reply_tokens,
    chat: Annotated[bool, typer.Option("--chat", help="Call /chat/completions.")] = False,
    timeout: Annotated[float, duration("For a whole request.", 1e-3)] = 600,
    ttft: Annotated[float, duration("Goodput's bound on the first token.", 1e-3)] = 2,
    tpot: Annotated[float, duration("Goodput's bound on a reply's mean gap.", 1e-3)] = 0.2,
    as_json: AsJson = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the run: .png, .svg or .pdf.")] = None,
    save_trace: Annotated[Path | None, typer.Option(help="For `lorakeet simulate`.")] = None,
) -> None:
    """Send load to any OpenAI endpoint, and time its replies."""
    with gc_paused():
        from lorakeet_cli.bench.report import Targets
        from lorakeet_cli.bench.run import BenchOptions, Traffic, run_bench

    if model and not all(model):
        raise SetupError("--model is empty")
    recorded = _read_part(trace, skip, requests).sped_up(speedup) if trace else None
    files = [os.path.realpath(path) for path in (trace, save_trace, plot) if path]
    if len(set(files)) < len(files):
        raise SetupError("--trace, --save-trace and --plot each need a file of their own")
    for name in ("workload", *_SHAPES) if trace else ():
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            raise SetupError(f"--{name.replace('_', '-')} is for synthetic traffic, not a --trace")
    count = skip + (requests or Shape.requests)
    turns_each = turns if workload == "chat" else 1
    longest = context_tokens + (question_tokens + reply_tokens) * turns_each
    if not trace and max(count, conversations) * longest > MAX_IDS * BLOCK_TOKENS:
        raise SetupError(f"that is over {MAX_IDS * BLOCK_TOKENS:,} tokens: ask for fewer requests")

    def trace_for(models: Sequence[str]) -> Trace:
        if recorded:
            return with_adapters(recorded, models, zipf, seed)
        lengths = context_tokens, question_tokens, reply_tokens
        shape = Shape(count, rate * speedup, models, zipf, conversations, turns, *lengths, seed)
        return make_trace(workload, shape).part(skip, None)

    traffic: Traffic = trace_for
    if recorded and recorded.adapters and not model:
        if not all(each.adapter for each in recorded.requests):
            raise SetupError("only some of the trace's requests name an adapter: give --model")
        traffic = recorded
    options = BenchOptions(url, model or (), chat, timeout, as_json, plot, save_trace)
    run_bench(traffic, Targets(ttft, tpot), options)


def simulate(
    trace: Annotated[Path, typer.Option(help=_TRACE_HELP)],
    agents: Annotated[int, typer.Option(min=1, max=1024)] = 8,
    policy: Annotated[Policy | None, typer.Option(show_default="routing.policy")] = None,
    config: OptionalConfig = None,
    assignments: Assignments = None,
    profile: Annotated[
        Path | None,
        typer.Option(
            help="Rates, or the output of `lorakeet status --json`.",
            show_default="an estimate for an 8B model on an H100",
        ),
    ] = None,
    adapters: Annotated[
        int | None,
        typer.Option(min=0, max=10**5, help="Synthetic ones.", show_default="the trace's, if any"),
    ] = None,
    zipf: Zipf = DEFAULT_ZIPF,
    by_turn: Annotated[
        bool, typer.Option("--by-turn", help="Draw --adapters by request, not by conversation.")
    ] = False,
    ranks: Annotated[
        str | None,
        typer.Option(
            help="Each adapter draws one of these, such as 4,16,64.",
            show_default="the trace's, or the profile's",
        ),
    ] = None,
    activated: Annotated[
        int | None,
        typer.Option(min=1, help="Adapters come on only for this many last tokens of a prompt."),
    ] = None,
    pinned: Annotated[int, typer.Option(min=0, help="Pin the busiest adapters.")] = 0,
    requests: Annotated[int | None, typer.Option(min=1, show_default="all")] = None,
    skip: Skip = 0,
    speedup: Speedup = 1.0,
    state_delay: Annotated[float, duration("How late agents' news reaches the router.")] = 0.02,
    find: Annotated[
        SearchVariable | None, typer.Option(help="Search for what just meets --p90.")
    ] = None,
    p90: Annotated[float, duration("For --find: the bound on time to first token.", 1e-3)] = 2,
    tpot: Annotated[
        float | None, duration("For --find: a bound on the median reply's time a token.", 1e-3)
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Keep 16-token blocks, and not the trace's. It is slow.")
    ] = False,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Predict latency and hit rate for a trace, or find the cluster that it needs."""
    with gc_paused():
        from lorakeet_cli.simulator import run
        from lorakeet_cli.simulator.profile import Profile, read_profile
        from lorakeet_cli.simulator.scenario import Scenario

    if by_turn and adapters is None:
        raise SetupError("--by-turn needs --adapters")
    if tpot and not find:
        raise SetupError("--tpot needs --find")
    if policy:
        assignments = [*(assignments or ()), f"routing.policy={policy}"]
    settings = read_settings(config, assignments)
    rates = read_profile(profile) if profile else Profile()
    played = _read_part(trace, skip, requests)
    if adapters is not None:
        draw = with_adapters_by_turn if by_turn else with_adapters
        played = draw(played, [f"adapter-{n}" for n in range(adapters)], zipf, seed)
    if (ranks is not None or activated) and not played.adapters:
        raise SetupError("--ranks and --activated need adapters: give --adapters")
    if ranks is not None:
        played = with_ranks(played, _read_ranks(ranks), seed)
    if activated:
        played = with_activation(played, activated)
    block = BLOCK_TOKENS if exact else played.block_tokens
    pins = tuple(played.adapters[:pinned])
    trial = run.Trial(
        played, Scenario(settings, rates, agents, block, state_delay, pins, seed), speedup
    )
    if find:
        trial, outcome, value = run.find(find.value, run.Limits(p90, tpot or math.inf), trial)
        found = {"found": {"what": find.value, "p90": p90, "tpot": tpot, "value": value}}
    else:
        outcome = run.run_once(trial)
        found = {}
    name = f"from {profile}" if profile else "an estimate for Llama-3-8B on an H100"
    run.show(run.describe(trial, outcome) | found, name, as_json=as_json)


def _read_ranks(text: str) -> list[int]:
    try:
        ranks = [int(part) for part in text.split(",")]
    except ValueError:
        ranks = []
    if not ranks or not all(1 <= rank <= MAX_RANK for rank in ranks):
        raise SetupError(f"--ranks {quoted(text)} should be like 4,16,64, each up to {MAX_RANK}")
    return ranks


def _read_part(path: Path, skip: int, count: int | None) -> Trace:
    whole = read_trace(path)
    if skip >= len(whole.requests):
        raise SetupError(f"--skip leaves nothing of the trace's {len(whole.requests):,} requests")
    return whole.part(skip, skip + count if count else None)
